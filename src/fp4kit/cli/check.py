"""`fp4kit check`."""

from collections.abc import Sequence
from importlib import import_module

import torch
import typer
from rich.table import Table
from rich.text import Text

from ..bench import check, machine
from ..bench.reports.tables import new_grid
from ..dispatch import routing, selftest
from ..runtime.device import gpu_facts, is_gpu
from .common import BackendName, DeviceName, choose_device, new_console, print_header, with_progress


def check_command(
    context: typer.Context, device_name: DeviceName = None, backend: BackendName = None
) -> None:
    """Run every op against the reference, and name the kernel that each one uses."""
    device, console = choose_device(context, device_name, backend), new_console()
    print_header(console, machine.describe(device))
    outcomes = [check.run(case, device) for case in with_progress("checking", check.cases())]
    console.print("", _table(outcomes), "")
    console.print("error: the worst element's, as a share of the numerical contract's bound.")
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


def _table(outcomes: Sequence[check.Outcome]) -> Table:
    grid = new_grid()
    grid.add_column("op", no_wrap=True)
    grid.add_column("case", no_wrap=True)
    grid.add_column("M", justify="right", no_wrap=True)
    grid.add_column("kernel", overflow="fold")
    grid.add_column("error", justify="right", no_wrap=True)
    grid.add_column("", no_wrap=True)
    for outcome in outcomes:
        error = "exact" if outcome.error_share is None else f"{outcome.error_share:.1%}"
        verdict = (error, Text("ok", "green")) if outcome.failure is None else ("-", Text("FAIL", "bold red"))
        case = outcome.case
        grid.add_row(case.op, case.variant, str(case.tokens), Text(outcome.kernel), *verdict)
    return grid


def _request(device: torch.device) -> str | None:
    """What we ask of the owner of a GPU that we could not run."""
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
