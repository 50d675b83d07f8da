"""`fp4kit bench`: its options, and which of them go together."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..bench import machine, suites, whole_model
from ..bench.cases import Case, cases_of
from ..bench.reports import report
from ..bench.suites import ActivationDtype, Routing, Suite
from ..core.checks import check_name
from ..runtime import files
from . import bench_run
from .chart import check_image
from .common import BackendName, DeviceName, blaming, choose_device, new_console

_SUITE_NAMES = [*map(str, Suite), whole_model.SUITE]


def bench_command(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--suite",
            metavar="NAME",
            help=f"{', '.join(_SUITE_NAMES)}. Repeat for several.",
            show_default="on a CPU its two, and on a GPU those up to moe",
        ),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=suites.MAX_TOKENS,
            metavar="M",
            help="Token count in the suites of models' layers. Repeat for several.",
            show_default="each suite's own",
        ),
    ] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option(
            "--layer",
            metavar="NAME",
            help="A layer of the MoE suites or sweep, such as DeepSeek-V3/TP8. Repeat for several.",
            show_default="all",
        ),
    ] = None,
    routing: Annotated[
        Routing | None,
        typer.Option(
            metavar="NAME", help="even or skewed: the routing in the MoE suites.", show_default="both"
        ),
    ] = None,
    dtype: Annotated[
        ActivationDtype | None,
        typer.Option(
            metavar="NAME",
            help="bfloat16 or float16: our activations in the suites of models' layers, but for W4A4.",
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
    baselines: Annotated[bool, typer.Option("--rivals/--no-rivals", help="Time the baselines too.")] = True,
    cublas: Annotated[bool, typer.Option(help="Count cuBLAS among them, or on a CPU torch's matmul.")] = True,
    humming: Annotated[bool, typer.Option(help="Count Humming among them, if it is installed.")] = True,
) -> None:
    """Check and time the ops beside cuBLAS bf16, Humming and a GPU's floor, or on a CPU beside torch."""
    device = choose_device(context, device_name, backend)
    console = new_console(report.WIDTH)
    wanted = {"dense": baselines and cublas, "humming": baselines and humming, "torchao": baselines}
    with blaming("--suite"):
        chosen = _named_suites(names, device) if names else _default_suites(device, image is not None)
    _check_applies("--tokens", tokens, suites.LAYER_TOKENS, chosen)
    _check_applies("--layer", layers, suites.BY_LAYER_SUITES, chosen)
    _check_applies("--routing", routing, suites.MOE_SUITES, chosen)
    _check_applies("--dtype", dtype, suites.DTYPE_SUITES, chosen)
    _check_applies("--chart", image, suites.LLAMA_FORMATS, chosen)
    if json is not None:
        with blaming("--json"):
            files.check_writable(json)
    if image is not None:
        with blaming("--chart"):
            check_image(image, json)
            if not (wanted["dense"] or machine.has_floor(device)):
                raise ValueError("this device has no floor, so a chart needs torch's matmul as a baseline")

    if names and whole_model.SUITE in names:
        return bench_run.run_model(console, device, json)
    cases = cases_of(chosen, tokens or (), str(dtype or ActivationDtype.BFLOAT16))
    if layers:
        with blaming("--layer"):
            cases = _of_layers(cases, layers)
    if routing:
        cases = [case for case in cases if case.suite not in suites.MOE_SUITES or case.routing is routing]
    if not machine.has_gpu_kernels(device):
        cases = [case if case.suite in suites.CPU_SUITES else case.shrunk() for case in cases]
    bench_run.run_cases(console, device, cases, wanted, json, image)


def _named_suites(names: list[str], device: torch.device) -> list[Suite]:
    """The result leaves out `model`, which is not made of cases."""
    for name in names:
        check_name("the suite", name, _SUITE_NAMES)
    chosen = [Suite(name) for name in names if name != whole_model.SUITE]
    if chosen and whole_model.SUITE in names:
        raise ValueError(f"{whole_model.SUITE} measures memory, so it runs alone")
    if device.type != "cpu" and any(suite in suites.CPU_SUITES for suite in chosen):
        raise ValueError(f"{' and '.join(suites.CPU_SUITES)} need --device cpu")
    return chosen


def _of_layers(cases: list[Case], layers: list[str]) -> list[Case]:
    """The suites that are not reported by layer keep all their cases."""
    known = dict.fromkeys(case.layer for case in cases if case.suite in suites.BY_LAYER_SUITES)
    for layer in layers:
        check_name("the layer", layer, known)
    return [case for case in cases if case.suite not in suites.BY_LAYER_SUITES or case.layer in layers]


def _default_suites(device: torch.device, charted: bool) -> list[Suite]:
    if machine.has_gpu_kernels(device) or device.type != "cpu":
        return suites.DEFAULT_SUITES
    return [*suites.CPU_SUITES, *(suites.LLAMA_FORMATS if charted else ())]


def _check_applies(option: str, value: object, applicable: Collection[Suite], chosen: list[Suite]) -> None:
    if value and not any(suite in applicable for suite in chosen):
        raise typer.BadParameter(f"it applies only to the suites {', '.join(applicable)}", param_hint=option)
