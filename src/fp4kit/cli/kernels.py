"""`fp4kit check` and `fp4kit compile`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from .. import check, targets
from ..arguments import check_name
from ..bench import (
    machine,
)
from ..dispatch import selftest
from ..runtime import files
from ..runtime.device import ARCHITECTURES, GpuFacts
from .common import (
    BackendName,
    DeviceName,
    blaming,
    choose_device,
    fail,
    new_console,
    print_header,
    with_progress,
)


def check_command(
    context: typer.Context, device_name: DeviceName = None, backend: BackendName = None
) -> None:
    """Run every op against the reference, and name the kernel that each one uses."""
    device, console = choose_device(context, device_name, backend), new_console()
    print_header(console, machine.describe(device))
    outcomes = [check.run(case, device) for case in with_progress("checking", check.cases())]
    console.print("", check.table(outcomes), "")
    console.print("error: the worst element's, as a share of the numerical contract's bound.")
    failed = [outcome for outcome in outcomes if outcome.failure is not None]
    for outcome in failed:
        console.print(f"{outcome.case}: {outcome.failure}", style="red")
    refused = selftest.failures(device)
    for failure in refused:
        console.print(f"Failed its self-test, and was not used: {failure}", style="red")
    console.print(f"{len(outcomes) - len(failed)} passed, {len(failed) + len(refused)} failed.", style="bold")
    if request := check.request(device):
        console.print("", request, sep="\n")
    if failed or refused:
        raise typer.Exit(1)


def compile_command(
    architecture: Annotated[str, typer.Option("--arch", metavar="ARCH", help=f"{', '.join(ARCHITECTURES)}.")],
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each kernel's .ptx or .amdgcn file here.")
    ] = None,
    every_variant: Annotated[
        bool, typer.Option("--all", help="Add the CUDA products for shuffled and misaligned weights.")
    ] = False,
) -> None:
    """Compile an architecture's kernels into the caches. It needs no GPU."""
    with blaming("--arch"):
        check_name("the architecture", architecture, ARCHITECTURES)
    gpu, console = GpuFacts.typical(architecture), new_console()
    try:
        kernels = targets.kernels(gpu, every_variant)
    except ImportError as error:
        fail(str(error))
    if dump is not None:
        with blaming("--dump"):
            files.make_folder(dump)

    compiled = Counter[str]()
    progress = with_progress("compiling", [kernel.name for kernel in kernels])
    for _, build in zip(progress, targets.build_all(kernels, gpu), strict=True):
        if build.failure is not None:
            console.print(f"{build.kernel}: {build.failure}", style="red")
            continue
        compiled[f"{targets.language(build.kernel)} {build.kernel.name}"] += 1
        if dump is not None:
            try:
                files.write_whole(dump / build.file_name, build.assembly)
            except OSError as error:
                fail(f"cannot write {dump / build.file_name}: {error.strerror}")
    for name, count in sorted(compiled.items()):
        console.print(f"{count:5} {name}")
    failed = len(kernels) - compiled.total()
    console.print(f"{compiled.total()} compiled for {architecture}, not run; {failed} failed.", style="bold")
    if failed:
        raise typer.Exit(1)
