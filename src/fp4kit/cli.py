"""The `fp4kit` command."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from . import check
from .bench import floor, humming_rival, machine, report, rivals, runner, suites
from .bench.suites import Suite

app = typer.Typer(
    help="Check and time fp4kit's NVFP4 and MXFP4 ops on this machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

_Item = TypeVar("_Item")
_DeviceName = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
]
_MAX_TOKENS = 16384  # the float64 check of more would not fit a GPU's memory


def main() -> None:
    app(prog_name="fp4kit")


@app.command("check")
def check_command(device_name: _DeviceName = None) -> None:
    """Run every op against the reference, and name the kernel that each one uses."""
    device, console = _device(device_name), _console()
    _print_header(console, machine.describe(device))
    outcomes = [check.run(case, device) for case in _with_progress("checking", check.cases())]
    console.print("", check.table(outcomes), "")
    console.print("error: the worst element's, as a share of the numerical contract's bound.")
    failed = [outcome for outcome in outcomes if outcome.failure is not None]
    for outcome in failed:
        console.print(f"{outcome.case}: {outcome.failure}", style="red")
    console.print(f"{len(outcomes) - len(failed)} passed, {len(failed)} failed.", style="bold")
    if failed:
        raise typer.Exit(1)


@app.command("bench")
def bench_command(
    suite: Annotated[
        list[Suite] | None,
        typer.Option(metavar="NAME", help=f"{', '.join(Suite)}. Repeat for several.", show_default="all"),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=_MAX_TOKENS,
            metavar="M",
            help="Token count in the Llama suites. Repeat for several.",
            show_default=", ".join(map(str, suites.LLAMA_TOKENS)),
        ),
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results here.")] = None,
    device_name: _DeviceName = None,
    with_rivals: Annotated[bool, typer.Option("--rivals/--no-rivals", help="Time the rivals too.")] = True,
    humming: Annotated[bool, typer.Option(help="Count Humming among them, if it is installed.")] = True,
) -> None:
    """Check and time the ops beside cuBLAS bf16, Humming and this GPU's floor."""
    chosen = suite or list(Suite)
    if tokens and not suites.LLAMA_FORMATS.keys() & chosen:
        raise typer.BadParameter("it applies only to the suites llama and llama-mxfp4", param_hint="--tokens")
    if json is not None:
        try:
            report.check_writable(json)
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--json") from None
    device, console = _device(device_name), _console(report.WIDTH)

    on_kernels = machine.has_kernels(device)
    cases = suites.cases(chosen, tokens or suites.LLAMA_TOKENS)
    if not on_kernels:
        cases = [case.shrunk() for case in cases]
    setting = _describe_bench(console, device)
    contenders: dict[str, runner.Rival] = {}
    if with_rivals:
        contenders["cublas" if device.type == "cuda" else "torch"] = rivals.time_dense
    if with_rivals and humming and on_kernels:
        if humming_rival.is_installed():
            setting["humming"] = machine.version("humming-kernels")
            console.print(f"Compiling the kernels of Humming {setting['humming']}.")
            humming_rival.precompile(cases, device)
            contenders["humming"] = humming_rival.time_humming
        else:
            console.print(f"To time Humming too, run in fp4kit's folder: {humming_rival.INSTALL_COMMAND}")

    results: list[runner.Result] = []
    for name, members in groupby(cases, lambda case: case.suite):
        measured = [runner.measure(case, device, contenders) for case in _with_progress(name, list(members))]
        console.print("", report.title(name), report.table(measured), sep="\n")
        for result in measured:
            for contender, failure in result.failures.items():
                console.print(f"{contender} failed on {result.case}: {failure}", style="red")
        results += measured

    if json is not None:
        try:
            report.write_json(json, report.document(results, setting))
        except OSError as error:
            typer.echo(f"Error: cannot write {json}: {error.strerror}", err=True)
            raise typer.Exit(1) from None
        console.print(f"\nWrote {json}", soft_wrap=True)
    if any(runner.OURS in result.failures for result in results):
        raise typer.Exit(1)


def _describe_bench(console: Console, device: torch.device) -> dict[str, Any]:
    """Print where and how the cases are timed, and return the same for the JSON file."""
    description = machine.describe(device)
    _print_header(console, description)
    if not machine.has_kernels(device):
        console.print(
            "fp4kit has no kernels for this device, so its slow PyTorch reference runs.\n"
            f"N and K are cut to about 1/{suites.SHRINK_FACTOR}. "
            "Times are wall-clock microseconds a call, with warm caches.\n"
            "The rival is torch's matmul on weights dequantized beforehand."
        )
        return {**description, "method": "wall-clock"}
    tflops = floor.matmul_tflops(device)
    console.print(
        "Microseconds a whole call, replayed from a CUDA graph with a cold L2. Results are checked first.\n"
        "host: the CPU's time for an eager call. cublas: bf16, on weights dequantized beforehand.\n"
        f"floor: only reading the bytes, or only the arithmetic at the {tflops:.0f} TFLOP/s measured here."
    )
    return {**description, "method": "cuda-graph", "bf16_tflops": tflops}


def _device(name: str | None) -> torch.device:
    try:
        return machine.choose_device(name)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None


def _console(min_width: int = 0) -> Console:
    """Paths and error messages are printed as they are, never read as markup."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = max(console.width, min_width)  # a table squeezed into less would lose digits
    return console


def _print_header(console: Console, description: dict[str, str]) -> None:
    console.print("fp4kit {fp4kit}, torch {torch}, Python {python}".format_map(description))
    console.print(description["device"], style="bold")


def _with_progress(label: str, items: Sequence[_Item]) -> Iterator[_Item]:
    console = Console(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # A thread that redrew the bar would show up in the host times.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(label, total=len(items))
        for done, item in enumerate(items):
            progress.update(task, completed=done, description=f"{label} {item}", refresh=True)
            yield item
