"""A run of `fp4kit bench`: what it prints on the way, and the files that it writes."""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
import typer
from rich.console import Console

from ..bench import floor, machine, precompile, runner, suites, whole_model
from ..bench.baselines import dense, humming_baseline, torchao_baseline
from ..bench.case import SHRINK_FACTOR, Case
from ..bench.reports import chart, curves, report, sweep_summary
from ..bench.suites import Suite
from ..core import extras
from ..dispatch import routing
from .common import INTERRUPTED, fail, print_header, reporting_errors, try_writing, with_progress


class Rivals(NamedTuple):
    """Those that are wanted. Each is timed only where it is installed and applies."""

    dense: bool
    humming: bool
    torchao: bool


def run_cases(
    console: Console,
    device: torch.device,
    cases: list[Case],
    wanted: Rivals,
    json: Path | None,
    image: Path | None,
) -> None:
    chosen, on_kernels = {case.suite for case in cases}, machine.has_gpu_kernels(device)
    setting = _describe(console, device, chosen)
    contenders: dict[str, dense.RivalMaker] = {}
    if wanted.dense:
        contenders["cublas" if device.type == "cuda" else "torch"] = dense.dense
    if wanted.humming and on_kernels:
        if humming_baseline.is_installed():
            setting["humming"] = machine.version("humming-kernels")
            contenders["humming"] = humming_baseline.humming
        else:
            console.print(f"To time Humming too, run: {extras.install_command('humming')}")
    quantizers: dict[str, runner.Quantizer] = {}
    if wanted.torchao and Suite.CPU_QUANTIZE in chosen:
        if torchao_baseline.is_installed():
            setting["torchao"], quantizers["torchao"] = machine.version("torchao"), torchao_baseline.time
        else:
            console.print(f"To time torchao's quantizer too, run: {torchao_baseline.INSTALL_COMMAND}")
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
    if (summary := sweep_summary.summarize(results)) is not None:
        console.print("", report.summary_tables(summary), sep="\n")
    console.print()
    if json is not None and results:
        written.append(try_writing(console, json, partial(report.write_json, json, document())))
    if image is not None and complete:
        written.append(try_writing(console, image, lambda: chart.write(image, curves.of(document()))))
    if not complete:
        raise typer.Exit(INTERRUPTED)
    if not all(written) or any(runner.OURS in result.failures for result in results):
        raise typer.Exit(1)


def run_model(console: Console, device: torch.device, json: Path | None) -> None:
    description, setup = machine.describe(device), whole_model.setup(device)
    print_header(console, description)
    console.print(whole_model.method(setup, device))
    with reporting_errors():
        results = whole_model.measure(setup, device, partial(with_progress, "measuring"))
    console.print("", whole_model.table(results), "")
    document = {
        **description,
        "model": setup.name,
        "complete": True,
        "results": [vars(result) for result in results],
    }
    if json is not None and not try_writing(console, json, partial(report.write_json, json, document)):
        raise typer.Exit(1)
    if any(result.failed for result in results):
        fail("a model's logits were wrong, so its figures mean nothing")


def _compile(console: Console, cases: list[Case], device: torch.device, humming_version: str | None) -> None:
    console.print(
        "Compiling the kernels" + (f", with Humming {humming_version}'s." if humming_version else ".")
    )
    with precompile.in_background(cases, device):
        if humming_version:
            humming_baseline.precompile(cases, device)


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


def _describe(console: Console, device: torch.device, chosen: Collection[Suite]) -> dict[str, Any]:
    """Print where and how the cases are timed, and return the same for the JSON file."""
    description = machine.describe(device)
    print_header(console, description)
    if not machine.has_gpu_kernels(device):
        if not routing.usable(device):
            console.print("fp4kit uses no kernels on this device, so its slow PyTorch reference runs.")
        if any(name not in suites.CPU_SUITES for name in chosen):
            console.print(f"In the suites for GPUs, N and K are cut to about 1/{SHRINK_FACTOR}.")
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
    if Suite.LLAMA_W4A4_FP8 in chosen:
        setting["fp8_tflops"] = fp8_tflops = floor.fp8_tflops(device)
        rate = "unknown here, so it has none" if fp8_tflops is None else f"{fp8_tflops:.0f} TFLOP/s"
        console.print(f"The floor of {Suite.LLAMA_W4A4_FP8} takes the FP8 rate: {rate}.")
    return setting
