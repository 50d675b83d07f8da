"""Fits the cost model of whole MoE layers (docs/tuning.md).

python tools/tune_moe.py measure timings.json    # on a Hopper GPU
python tools/tune_moe.py fit timings.json        # anywhere, with scipy
"""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import fitting
import torch
import typer

from fp4kit.backends.cuda import plan_moe
from fp4kit.backends.cuda.heuristics import moe_config, moe_costs
from fp4kit.backends.cuda.heuristics.config import Capacity, Decoding, Shape
from fp4kit.backends.cuda.heuristics.moe_config import GemmRoute, Route
from fp4kit.backends.cuda.jit import driver
from fp4kit.backends.cuda.moe_layer import Layer
from fp4kit.bench import moe, timing
from fp4kit.bench.model_layers import MoELayer
from fp4kit.bench.operands import Operands, clone, nbytes
from fp4kit.bench.suites import Routing
from fp4kit.core.problems import Prologue

app = typer.Typer(help=__doc__, add_completion=False)

# Most of these differ from the benchmark's layers, so that the benchmark tests the fit.
LAYERS = (
    MoELayer(8, 2, 4096, 7168, "nvfp4"),
    MoELayer(16, 1, 5120, 2048, "nvfp4"),
    MoELayer(32, 4, 2880, 1472, "mxfp4", "gpt-oss", interleaved=True, biased=True),
    MoELayer(64, 6, 2048, 1408, "nvfp4"),
    MoELayer(128, 8, 2048, 768, "nvfp4"),
    MoELayer(128, 8, 4096, 384, "nvfp4"),
    MoELayer(160, 8, 5120, 1536, "mxfp4"),
    MoELayer(256, 8, 3072, 512, "mxfp4"),
    MoELayer(384, 8, 7168, 256, "nvfp4"),
    MoELayer(512, 10, 4096, 256, "nvfp4"),
)
TOKENS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192
FP8_TOKENS = 512, 2048, 8192
_MAX_PREDICTED_LOSS = 1.4  # Routes that are predicted to be slower than this are not timed.


@app.command()
def measure(timings: Path) -> None:
    """Time each plausible route, on each layer, number of tokens and routing."""
    torch.cuda.set_stream(torch.cuda.Stream())
    device = torch.device("cuda", 0)
    records: list[Any] = []
    for layer in LAYERS:
        weights = moe.weights(Operands(device), layer)
        # Each call has other weights than the one before, or else reads far more than L2 holds.
        copies = [
            weights,
            *([*map(clone, weights)] for _ in range(int(timing.COLD_BYTES * 4 / sum(map(nbytes, weights))))),
        ]
        cases = [
            *itertools.product(TOKENS, Routing, [False]),
            *itertools.product(FP8_TOKENS, Routing, [True]),
        ]
        records += [_measure_case(layer, copies, *case) for case in cases]
        timings.write_text(json.dumps({"gpu": dataclasses.asdict(driver.capacity(device)), "cases": records}))


def _measure_case(layer: MoELayer, copies: list[Any], tokens: int, routing: Routing, fp8: bool) -> Any:
    device = copies[0][0].device
    gpu = driver.capacity(device)
    x = Operands(device).gaussian(tokens, layer.hidden)
    workloads = [moe.workload(Operands(device, seed=tokens), layer, x, own, routing) for own in copies]
    problems: list[Any] = [
        workload.problem._replace(prologue=Prologue(fp8_activations=fp8)) for workload in workloads
    ]
    sizes = problems[0].ids.flatten().bincount().tolist()
    # Renumbering the experts keeps the loads, and leaves the weights of earlier calls unread.
    turns = [
        problem._replace(ids=torch.randperm(layer.experts, device=device).int()[problem.ids])
        for problem in itertools.islice(itertools.cycle(problems), 24)
    ]
    described = Layer(problems[0])
    shapes = described.gate_up.shape, described.down.shape

    def predicted_us(route: Route) -> float:
        return moe_costs.predicted_us(*shapes, layer.top_k, route, moe_costs.loads_of(sizes), gpu)

    # Of the pairs of tiles, only those are timed that differ from the best in one matmul.
    routes = sorted(_routes(*shapes, layer.top_k, gpu), key=predicted_us)
    best = next(route for route in routes if isinstance(route, GemmRoute))
    plans = {}
    for route in routes:
        is_near = not isinstance(route, GemmRoute) or route.gate_up == best.gate_up or route[1:] == best[1:]
        if is_near and predicted_us(route) <= _MAX_PREDICTED_LOSS * predicted_us(routes[0]):
            with mock.patch.object(moe_costs, "choose", return_value=route):
                plans[_name(route)] = plan_moe(problems[0])
    fitting.compile_all([plan.explanation for plan in plans.values()], device)
    times = {
        name: fitting.graph_us([functools.partial(plan.run, turn) for turn in turns], predicted_us(routes[0]))
        for name, plan in plans.items()
    }
    described_shapes = [(s.batches, s.m, s.n, s.k, s.projections) for s in shapes]
    return {"shapes": described_shapes, "top_k": layer.top_k, "sizes": sizes, "fp8": fp8, "us": times}


def _routes(gate_up: Shape, down: Shape, top_k: int, gpu: Capacity) -> Iterator[Route]:
    yield from moe_config.gemv_routes(gate_up, down, top_k, gpu)
    for first, decoding in itertools.product(
        moe_config.gate_up_tiles(gate_up), moe_config.down_decodings(down)
    ):
        yield from (GemmRoute(first, second, decoding) for second in moe_config.down_tiles(down, decoding))


def _name(route: Route) -> str:
    return " ".join(map(str, route)) if isinstance(route, GemmRoute) else type(route).__name__


@app.command()
def fit(timings: Path) -> None:
    """Print new constants for moe_costs.py, and what the choices lose against the best routes."""
    saved = json.loads(timings.read_text())
    gpu = fitting.saved_capacity(saved["gpu"])
    cases = []
    for record in saved["cases"]:
        decodings = tuple(Decoding) if record["fp8"] else Shape.decodings
        gate_up, down = (Shape(*each, decodings=decodings) for each in record["shapes"])
        layer = gate_up, down, record["top_k"]
        times = {route: us for route in _routes(*layer, gpu) if (us := record["us"].get(_name(route)))}
        cases.append((layer, moe_costs.loads_of(record["sizes"]), times))

    def compare(knowing_loads: bool) -> Iterator[fitting.Comparison]:
        for layer, loads, times in cases:
            routings = [loads] if knowing_loads else moe_costs.likely_routings(layer[0], layer[2])
            yield [
                (math.fsum(moe_costs.predicted_us(*layer, route, each, gpu) for each in routings), us)
                for route, us in times.items()
            ]

    names, tiles = list(moe_costs.CONSTANTS), list(moe_costs.WGMMA_US)

    def install(values: Sequence[float]) -> None:
        moe_costs.CONSTANTS = dict(zip(names, values, strict=False))
        moe_costs.WGMMA_US = dict(zip(tiles, values[len(names) :], strict=True))

    print("before:", fitting.losses(compare(knowing_loads=False)))
    constants = [*moe_costs.CONSTANTS.values(), *moe_costs.WGMMA_US.values()]
    fitting.fit(constants, install, lambda: compare(knowing_loads=True))
    print("after:", fitting.losses(compare(knowing_loads=False)))
    print(f"CONSTANTS = {moe_costs.CONSTANTS}\nWGMMA_US = {moe_costs.WGMMA_US}")


if __name__ == "__main__":
    app()
