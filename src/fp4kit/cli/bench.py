"""`fp4kit bench` and `fp4kit chart`."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from ..bench import (
    chart,
    cliffs,
    curves,
    floor,
    humming_rival,
    machine,
    precompile,
    report,
    rivals,
    runner,
    suites,
    torchao_rival,
    whole_model,
)
from ..bench.suites import Case, Suite, TokenDtype
from ..dispatch import routing
from ..runtime import files
from .common import (
    INTERRUPTED,
    BackendName,
    DeviceName,
    blaming,
    choose_device,
    fail,
    new_console,
    print_header,
    reporting_errors,
    with_progress,
)


def bench_command(
    context: typer.Context,
    suite: Annotated[
        list[Suite] | None,
        typer.Option(
            metavar="NAME",
            help=f"{', '.join(Suite)}. Repeat for several.",
            show_default="a GPU's but sweep and model, or on a CPU its two",
        ),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=suites.MAX_TOKENS,
            metavar="M",
            help="Token count in the Llama suites, moe, sweep and cpu. Repeat for several.",
            show_default="each suite's own",
        ),
    ] = None,
    dtype: Annotated[
        TokenDtype | None,
        typer.Option(
            metavar="NAME",
            help="bfloat16 or float16: our tokens in llama, llama-mxfp4, moe, sweep and cpu.",
            show_default="bfloat16",
        ),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the results here, after every case.")
    ] = None,
    image: Annotated[
        Path | None,
        typer.Option("--chart", metavar="FILE", help="Draw the Llama suites' speed-ups, as .svg or .png."),
    ] = None,
    device_name: DeviceName = None,
    backend: BackendName = None,
    with_rivals: Annotated[bool, typer.Option("--rivals/--no-rivals", help="Time the rivals too.")] = True,
    cublas: Annotated[bool, typer.Option(help="Count cuBLAS among them, or on a CPU torch's matmul.")] = True,
    humming: Annotated[bool, typer.Option(help="Count Humming among them, if it is installed.")] = True,
) -> None:
    """Check and time the ops beside cuBLAS bf16, Humming and a GPU's floor, or on a CPU beside torch."""
    device, console = choose_device(context, device_name, backend), new_console(report.WIDTH)
    on_kernels, cublas, humming = (
        machine.has_gpu_kernels(device),
        with_rivals and cublas,
        with_rivals and humming,
    )
    if on_kernels or device.type != "cpu":
        chosen = suite or suites.DEFAULT_SUITES
    else:
        chosen = suite or [*suites.CPU_SUITES, *(suites.LLAMA_FORMATS if image else ())]
    if device.type != "cpu" and any(name in suites.CPU_SUITES for name in chosen):
        raise typer.BadParameter(f"{' and '.join(suites.CPU_SUITES)} need --device cpu", param_hint="--suite")
    _check_applies("--tokens", tokens, suites.LAYER_TOKENS, chosen)
    _check_applies("--dtype", dtype, suites.DTYPE_SUITES, chosen)
    _check_applies("--chart", image, suites.LLAMA_FORMATS, chosen)
    if json is not None:
        with blaming("--json"):
            files.check_writable(json)
    if image is not None:
        with blaming("--chart"):
            _check_chart(image, json)
            if not (cublas or machine.has_floor(device)):
                raise ValueError("this device has no floor, so a chart needs torch's matmul as a rival")

    if Suite.MODEL in chosen:
        if len(set(chosen)) > 1:
            raise typer.BadParameter(f"{Suite.MODEL} measures memory, so it runs alone", param_hint="--suite")
        return _bench_model(console, device, json)

    cases = suites.cases(chosen, tokens or (), dtype or TokenDtype.BFLOAT16)
    if not on_kernels:
        cases = [case if case.suite in suites.CPU_SUITES else case.shrunk() for case in cases]
    setting = _describe_bench(console, device, chosen)
    contenders: dict[str, rivals.RivalMaker] = {}
    if cublas:
        contenders["cublas" if device.type == "cuda" else "torch"] = rivals.dense
    if humming and on_kernels:
        if humming_rival.is_installed():
            setting["humming"] = machine.version("humming-kernels")
            contenders["humming"] = humming_rival.humming
        else:
            console.print(f"To time Humming too, run in fp4kit's folder: {humming_rival.INSTALL_COMMAND}")
    quantizers: dict[str, runner.Quantizer] = {}
    if with_rivals and Suite.CPU_QUANTIZE in chosen:
        if torchao_rival.is_installed():
            setting["torchao"], quantizers["torchao"] = machine.version("torchao"), torchao_rival.time
        else:
            console.print(f"To time torchao's quantizer too, run: {torchao_rival.INSTALL_COMMAND}")
    if on_kernels:
        _compile(console, cases, device, setting.get("humming"))

    results: list[runner.Result] = []

    def document() -> dict[str, Any]:
        return report.document(results, setting | {"complete": len(results) == len(cases)})

    try:
        for result in _measure(console, cases, runner.Runner(device, contenders, quantizers)):
            results.append(result)
            # Saved as we go: a handler of signals could not run while a kernel hangs, nor on SIGKILL.
            if json is not None:
                with contextlib.suppress(OSError):  # the last write reports it
                    report.write_json(json, document())
    except KeyboardInterrupt:
        console.print(f"\nInterrupted after {len(results)} of {len(cases)} cases.", style="bold")

    complete, written = len(results) == len(cases), []
    if (summary := cliffs.summarize(results)) is not None:
        console.print("", report.sweep_summary(summary), sep="\n")
    console.print()
    if json is not None and results:
        written.append(_write(console, json, partial(report.write_json, json, document())))
    if image is not None and complete:
        written.append(_write(console, image, lambda: chart.write(image, curves.of(document()))))
    if not complete:
        raise typer.Exit(INTERRUPTED)
    if not all(written) or any(runner.OURS in result.failures for result in results):
        raise typer.Exit(1)


def chart_command(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="A file from `fp4kit bench --json`.")],
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="The .svg or .png file to write.")],
) -> None:
    """Draw the Llama suites' speed-ups from saved results. It needs no GPU."""
    with blaming("RESULTS"):
        loaded = curves.load(results)
    with blaming("IMAGE"):
        _check_chart(image, results)
    if not _write(new_console(), image, partial(chart.write, image, loaded)):
        raise typer.Exit(1)


def _bench_model(console: Console, device: torch.device, json: Path | None) -> None:
    description, setup = machine.describe(device), whole_model.setup(device)
    print_header(console, description)
    console.print(whole_model.method(setup, device))
    with reporting_errors():
        results = whole_model.measure(setup, device, partial(with_progress, "measuring"))
    console.print("", whole_model.table(results), "")
    document = {**description, "model": setup.name, "results": [vars(result) for result in results]}
    if json is not None and not _write(console, json, partial(report.write_json, json, document)):
        raise typer.Exit(1)
    if any(result.failed for result in results):
        fail("a model's logits were wrong, so its figures mean nothing")


def _check_applies(option: str, value: object, applicable: Collection[Suite], chosen: list[Suite]) -> None:
    if value and not any(suite in applicable for suite in chosen):
        raise typer.BadParameter(f"it applies only to the suites {', '.join(applicable)}", param_hint=option)


def _check_chart(image: Path, results: Path | None) -> None:
    chart.check_drawable(image)
    if results is not None and os.path.realpath(image) == os.path.realpath(results):
        raise ValueError(f"{image} is the file of the results too")


def _compile(console: Console, cases: list[Case], device: torch.device, humming_version: str | None) -> None:
    console.print(
        "Compiling the kernels" + (f", with Humming {humming_version}'s." if humming_version else ".")
    )
    with precompile.in_background(cases, device):
        if humming_version:
            humming_rival.precompile(cases, device)


def _measure(console: Console, cases: list[Case], bench: runner.Runner) -> Iterator[runner.Result]:
    """Prints each suite's table when the suite ends."""
    for name, members in groupby(cases, lambda case: case.suite):
        measured = []
        for case in with_progress(name, list(members)):
            measured.append(bench.measure(case))
            yield measured[-1]
        console.print("", report.title(measured[0].case), report.table(measured), sep="\n")
        for result in measured:
            label = str(result.case) + f" {result.case.format}" * (name in suites.BY_LAYER_SUITES)
            for contender, failure in result.failures.items():
                console.print(f"{contender} failed on {label}: {failure}", style="red")


def _write(console: Console, path: Path, write: Callable[[], None]) -> bool:
    try:
        write()
    except (OSError, ValueError) as error:
        typer.echo(f"Error: cannot write {path}: {getattr(error, 'strerror', None) or error}", err=True)
        return False
    console.print(f"Wrote {path}", soft_wrap=True)
    return True


def _describe_bench(console: Console, device: torch.device, chosen: list[Suite]) -> dict[str, Any]:
    """Print where and how the cases are timed, and return the same for the JSON file."""
    description = machine.describe(device)
    print_header(console, description)
    if not machine.has_gpu_kernels(device):
        if not routing.usable(device):
            console.print("fp4kit uses no kernels on this device, so its slow PyTorch reference runs.")
        if any(name not in suites.CPU_SUITES for name in chosen):
            console.print(f"In the suites for GPUs, N and K are cut to about 1/{suites.SHRINK_FACTOR}.")
        console.print(
            "Wall-clock microseconds a call, with warm caches. Results are checked first.\n"
            f"torch: its {'float32 ' * (device.type == 'cpu')}matmul, on weights dequantized beforehand."
        )
        return {**description, "method": "wall-clock"}
    console.print(
        "Microseconds a whole call, replayed from a CUDA graph with a cold L2. Results are checked first.\n"
        "host: the CPU's time for an eager call. cublas: bf16, on weights dequantized beforehand."
    )
    setting: dict[str, Any] = {**description, "method": "cuda-graph"}
    if not machine.has_floor(device):
        return setting
    setting["bf16_tflops"] = tflops = floor.bf16_tflops(device)
    console.print(
        f"floor: only reading the bytes, or only the arithmetic at the {tflops:.0f} TFLOP/s measured here."
    )
    if Suite.LLAMA_W4A4 in chosen:
        setting["fp8_tflops"] = fp8_tflops = floor.fp8_tflops(device)
        rate = "unknown here, so it has none" if fp8_tflops is None else f"{fp8_tflops:.0f} TFLOP/s"
        console.print(f"The floor of {Suite.LLAMA_W4A4} takes the FP8 rate: {rate}.")
    return setting
