"""`fp4kit check`."""

from collections.abc import Sequence
from importlib import import_module
from itertools import groupby
from typing import Annotated

import torch
import typer
from rich.table import Table
from rich.text import Text

from ..bench import check_cases, machine
from ..bench.check_cases import Outcome
from ..bench.reports.tables import new_table
from ..checkpoints.progress import with_progress
from ..dispatch import routing, selftest
from ..runtime.device import gpu_facts, is_gpu
from .common import BackendName, DeviceName, choose_device, new_console, print_header


def check_command(
    context: typer.Context,
    device_name: DeviceName = None,
    backend: BackendName = None,
    summary: Annotated[
        bool, typer.Option("--summary", help="Print one line an op, and any failures.")
    ] = False,
) -> None:
    """Run every op against the reference, and name the kernel that each one uses."""
    device = choose_device(context, device_name, backend)
    console = new_console()
    description = machine.describe(device)
    if summary:
        console.print(f"Every op against the reference, on {description['device']}", style="bold")
    else:
        print_header(console, description)
    outcomes = [check_cases.run(case, device) for case in with_progress("checking", check_cases.cases())]
    if summary:
        for op, group in groupby(outcomes, lambda outcome: outcome.case.op):
            console.print(f"  {op:16}{_summary(list(group))}")
    else:
        console.print("", _table(outcomes), "")
        console.print("error: the worst element's, as a share of the numerical contract's bound.")
        if any(outcome.in_fp8 for outcome in outcomes):
            console.print("Kernels that are marked fp8 are held to the bounds of FP8 activations instead.")
    failed = [outcome for outcome in outcomes if outcome.failure is not None]
    for outcome in failed:
        console.print(f"{outcome.case}: {outcome.failure}", style="red")
    refused = selftest.failures(device)
    for failure in refused:
        console.print(f"Failed its self-test, and was not used: {failure}", style="red")
    console.print(f"{len(outcomes) - len(failed)} passed, {len(failed) + len(refused)} failed.", style="bold")
    if request := _request(device):
        console.print("", request, sep="\n")
    if failed or refused:
        raise typer.Exit(1)


def _table(outcomes: Sequence[Outcome]) -> Table:
    table = new_table("op", "case", "M", "kernel", "error", "", left=("op", "case", ""), folded="kernel")
    for outcome in outcomes:
        error = "exact" if outcome.error_share is None else f"{outcome.error_share:.1%}"
        verdict = (error, Text("ok", "green")) if outcome.failure is None else ("-", Text("FAIL", "bold red"))
        case = outcome.case
        table.add_row(case.op, case.variant, str(case.m), Text(outcome.kernel), *verdict)
    return table


def _summary(outcomes: Sequence[Outcome]) -> str:
    if failed := sum(outcome.failure is not None for outcome in outcomes):
        return f"{failed:2} of {len(outcomes)} cases FAILED"
    shares = [outcome.error_share for outcome in outcomes if outcome.error_share is not None]
    error = f"the worst error is {max(shares):.0%} of its bound" if shares else "bit for bit"
    return f"{len(outcomes):2} cases ok, {error}"


def _request(device: torch.device) -> str | None:
    """On a GPU that fp4kit was never tested on, this asks the owner to send us the results."""
    backends = routing.usable(device)
    if not backends or not is_gpu(device) or (gpu := gpu_facts(device)).is_hopper:
        return None
    compiler = f"Triton {import_module('triton').__version__}" if "triton" in backends else "no Triton"
    lines = (
        f"We have never run on {gpu.architecture}. Here it has {gpu.multiprocessors} SMs and {compiler}.",
        "Please send us all of the above, and what these print and write:",
        *(f"  fp4kit check --backend {name}" for name in backends),
        "  fp4kit bench --json results.json",
    )
    return "\n".join(lines)
