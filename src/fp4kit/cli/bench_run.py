"""A run of `fp4kit bench`: what it prints on the way, and the files that it writes."""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console

from ..bench import floor, machine, precompile, runner, suites, whole_model
from ..bench.baselines import dense, humming, job, torchao
from ..bench.cases import SHRINK_FACTOR, Case
from ..bench.reports import chart, curves, report, sweep_summary
from ..bench.suites import Suite
from ..checkpoints.progress import with_progress
from ..core import extras
from ..dispatch import routing
from .common import INTERRUPTED, fail, print_header, reporting_errors, try_writing

_SPEEDUP = "Speed-ups below 1 are losses."
_FP8_LEGEND = (
    "With FP8 activations, error is in norm, against the exact weight-only result. w4a16 is our weight-only\n"
    "call, and humming is its W4A8, which takes only MXFP4. Times include quantizing the activations."
)


def run_cases(
    console: Console,
    device: torch.device,
    cases: list[Case],
    wanted: dict[str, bool],
    json: Path | None,
    image: Path | None,
) -> None:
    """A baseline that is `wanted` is timed only where it is installed and applies."""
    chosen = {case.suite for case in cases}
    on_kernels = machine.has_gpu_kernels(device)
    setting = _describe(console, device, cases)
    if not chosen.isdisjoint(suites.FP8_SUITES):
        console.width = max(console.width, report.FP8_WIDTH)
        console.print(_FP8_LEGEND)

    def is_timed(name: str, distribution: str, install_command: str) -> bool:
        if wanted[name] and find_spec(name) is not None:
            setting[name] = machine.version(distribution)
        elif wanted[name]:
            console.print(f"To time {name} too, run: {install_command}")
        return name in setting

    baselines: dict[str, job.BaselineMaker] = {}
    if wanted["dense"]:
        baselines["cublas" if device.type == "cuda" else "torch"] = dense.prepare
        baselines[runner.TORCH_BF16] = partial(dense.prepare, dtype=torch.bfloat16)
    if wanted["dense"] and device.type == "cuda":
        baselines[runner.CUBLAS_FLOAT32] = partial(dense.prepare, dtype=torch.float32)
    if on_kernels and is_timed("humming", "humming-kernels", extras.install_command("humming")):
        baselines[runner.HUMMING] = humming.prepare
        baselines[runner.HUMMING_FP8] = partial(humming.prepare, fp8=True)
    quantizers: dict[str, runner.Quantizer] = {}
    if Suite.CPU_QUANTIZE in chosen and is_timed("torchao", "torchao", "pip install torchao"):
        quantizers["torchao"] = torchao.time
    if on_kernels:
        ending = f", with Humming {setting['humming']}'s." if runner.HUMMING in baselines else "."
        console.print(f"Compiling the kernels{ending}")
        with precompile.in_background(cases, device):
            if runner.HUMMING in baselines:
                humming.precompile((c for c in cases if c.suite not in suites.WITHOUT_HUMMING), device)

    results: list[runner.Result] = []

    def document() -> dict[str, Any]:
        return report.document(results, setting | {"complete": len(results) == len(cases)})

    try:
        for result in _measure(console, cases, runner.Runner(device, baselines, quantizers)):
            results.append(result)
            # We save after every case, because no signal handler runs on SIGKILL or while a kernel hangs.
            if json is not None:
                with contextlib.suppress(OSError):  # The last write will report it.
                    report.write_json(json, document())
    except KeyboardInterrupt:
        console.print(f"\nInterrupted after {len(results)} of {len(cases)} cases.", style="bold")

    complete = len(results) == len(cases)
    written = []
    if moe_summary := report.moe_summary(results):
        console.print("\nMeans over the MoE layers: geometric, but arithmetic for minus floor", style="bold")
        console.print(report.moe_table(moe_summary))
    if (summary := sweep_summary.summarize(results)) is not None:
        console.print("", sweep_summary.tables(summary), sep="\n")
    if json is not None and results:
        written.append(try_writing(console, json, partial(report.write_json, json, document())))
    if image is not None and complete:
        written.append(try_writing(console, image, lambda: chart.write(image, curves.of(document()))))
    if not complete:
        raise typer.Exit(INTERRUPTED)
    if not all(written) or any(runner.OURS in result.failures for result in results):
        raise typer.Exit(1)


def run_model(console: Console, device: torch.device, json: Path | None) -> None:
    description = machine.describe(device)
    setup = whole_model.setup(device)
    print_header(console, description)
    console.print(whole_model.method(setup, device))
    with reporting_errors():
        results = whole_model.measure(setup, device, partial(with_progress, "measuring"))
    console.print("", whole_model.table(results), "")
    document = {**description, "model": setup.name, "complete": True, "results": list(map(vars, results))}
    if json is not None and not try_writing(console, json, partial(report.write_json, json, document)):
        raise typer.Exit(1)
    if any(result.failed for result in results):
        fail("a model's logits were wrong, so its figures mean nothing")


def _measure(console: Console, cases: list[Case], bench: runner.Runner) -> Iterator[runner.Result]:
    """Prints each suite's table when the suite ends."""
    for name, members in groupby(cases, lambda case: case.suite):
        measured = []
        for case in with_progress(name, list(members)):
            measured.append(bench.measure(case))
            yield measured[-1]
        console.print("", report.suite_title(measured[0].case), report.table(measured), sep="\n")
        for result in measured:
            case = result.case
            label = f"{case.layer} {case} {case.variant}" if name in suites.BY_LAYER_SUITES else str(case)
            for implementation, failure in result.failures.items():
                console.print(f"{implementation} failed on {label}: {failure}", style="red")


def _describe(console: Console, device: torch.device, cases: Collection[Case]) -> dict[str, Any]:
    """Prints where and how the cases are timed, and returns the same for the JSON file."""
    description = machine.describe(device)
    print_header(console, description)
    if not machine.has_gpu_kernels(device):
        if not routing.usable(device):
            console.print("fp4kit uses no kernels on this device, so its slow PyTorch reference runs.")
        if any(case.suite not in suites.CPU_SUITES for case in cases):
            console.print(f"In the suites for GPUs, N and K are cut to about 1/{SHRINK_FACTOR}.")
        matmul = "float32 matmul" if device.type == "cpu" else "matmul"
        console.print(
            "Wall-clock microseconds a call, with warm caches. Results are checked first.\n"
            f"torch: its {matmul}, on weights dequantized beforehand. {_SPEEDUP}"
        )
        if any(case.suite is Suite.CPU for case in cases):
            console.print("torch_bf16: the same in bfloat16, which is slow on a CPU that has to emulate it.")
        return {**description, "method": "wall-clock"}
    console.print(
        "Microseconds a whole call, replayed from a CUDA graph with a cold L2. Results are checked first.\n"
        f"host: an eager call's CPU time. cublas: bf16, on dequantized weights. {_SPEEDUP}"
    )
    setting: dict[str, Any] = {**description, "method": "cuda-graph"}
    if not machine.has_floor(device):
        return setting
    setting["bf16_tflops"] = tflops = floor.bf16_tflops(device)
    console.print(
        f"floor: only reading the bytes, or only the arithmetic at the {tflops:.0f} TFLOP/s measured here."
    )
    if any(case.allows_fp8 for case in cases):
        setting["fp8_tflops"] = fp8_tflops = floor.fp8_tflops(device)
        rate = "unknown here, so they have none" if fp8_tflops is None else f"{fp8_tflops:.0f} TFLOP/s"
        console.print(f"The floors of the FP8 suites take the FP8 rate: {rate}.")
    return setting
