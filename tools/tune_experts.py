"""Fits the cost model of grouped_gemm (docs/tuning.md).

python tools/tune_experts.py measure timings.json    # on a Hopper GPU
python tools/tune_experts.py fit timings.json        # anywhere, with scipy
"""

import dataclasses
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import fitting
import torch
import typer

from fp4kit.backends.cuda import grouped
from fp4kit.backends.cuda.heuristics import costs, grouped_config, grouped_costs
from fp4kit.backends.cuda.heuristics.config import Decoding, Shape
from fp4kit.backends.cuda.heuristics.gemm_config import GemmTile
from fp4kit.backends.cuda.heuristics.grouped_costs import Group
from fp4kit.backends.cuda.jit import driver
from fp4kit.bench.operands import Operands, clone
from fp4kit.bench.timing import COLD_BYTES
from fp4kit.core.plans import Plan
from fp4kit.core.problems import Epilogue, Linear, Projection

app = typer.Typer(help=__doc__, add_completion=False)

# Each layer is a format, a number of experts, a hidden size and an inner size.
LAYERS = (
    ("mxfp4", 32, 2880, 2880),
    ("mxfp4", 64, 1984, 1088),
    ("nvfp4", 128, 2048, 768),
    ("nvfp4", 32, 7168, 2048),
    ("nvfp4", 8, 4096, 14336),
    ("nvfp4", 256, 2048, 512),
)
MEAN_GROUP_SIZES = (0.5, 1, 3, 6, 12, 20, 30, 44, 64, 100, 150, 256, 500)
CHOICES = [
    (tile, decoding)
    for tile in grouped_config.TILES + grouped_config.FP8_TILES
    for decoding in tile.decodings
]


@app.command()
def measure(timings: Path) -> None:
    """Time each plausible tile with each decoding, on both matmuls of each layer."""
    torch.cuda.set_stream(torch.cuda.Stream())
    device = torch.device("cuda", 0)
    records = []
    for (format, experts, hidden, inner), gated in itertools.product(LAYERS, (True, False)):
        n, k = (inner, hidden) if gated else (hidden, inner)
        stacks = [Operands(device).quantized(format, experts, n, k)]
        stacks += [clone(stacks[0]) for _ in range(gated)]
        # With so many copies, weights leave L2 between calls even if only a third of the experts are read.
        count = math.ceil(3 * COLD_BYTES / (len(stacks) * stacks[0].codes.numel()))
        copies = [[*map(clone, stacks)] for _ in range(count)]
        records += [_measure_shape(round(mean * experts), copies) for mean in MEAN_GROUP_SIZES]
        timings.write_text(
            json.dumps({"gpu": dataclasses.asdict(driver.capacity(device)), "shapes": records})
        )


def _measure_shape(m: int, copies: list[list[Any]]) -> Any:
    experts, n, k = copies[0][0].shape
    device = copies[0][0].device
    gated = len(copies[0]) > 1
    sizes = torch.randint(experts, (m,), device=device).bincount(minlength=experts)
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    offsets = sizes.cumsum(0).int()
    dtype = None if gated else torch.float32
    problems = [Linear(x, *map(Projection, own), epilogue=Epilogue(dtype), offsets=offsets) for own in copies]

    def plan(tile: GemmTile, decoding: Decoding) -> Plan[Linear, torch.Tensor]:
        with mock.patch.multiple(
            grouped_config, choose_tile=lambda *_: tile, choose_decoding=lambda *_: decoding
        ):
            return grouped.plan_linear(problems[0])

    mean = m / experts
    choices = [
        (tile, decoding)
        for tile, decoding in CHOICES
        if min(mean / 2, 128) <= tile.block_m <= 4 * mean + 64 and tile.is_accurate(k, not gated)
    ]
    plans = {repr(choice): plan(*choice) for choice in choices}
    fitting.compile_all([each.explanation for each in plans.values()], device)
    rough_us = experts * n * k * (1 + gated) * min(mean, max(1, mean / 50)) / 5e6
    times = {
        name: fitting.graph_us([partial(each.run, problem) for problem in problems], rough_us)
        for name, each in plans.items()
    }
    return {"shape": (experts, m, n, k, 1 + gated), "sizes": sizes.tolist(), "us": times}


@app.command()
def fit(timings: Path) -> None:
    """Print new constants for grouped_costs.py, and what the choices lose against the best tiles."""
    saved = json.loads(timings.read_text())
    print("before:", fitting.losses(_compare(saved, knowing_sizes=False)))
    names, tiles = list(grouped_costs.CONSTANTS), list(grouped_costs.WGMMA_US)

    def install(values: Sequence[float]) -> None:
        grouped_costs.CONSTANTS = dict(zip(names, values, strict=False))
        grouped_costs.WGMMA_US = dict(zip(tiles, values[len(names) :], strict=True))

    constants = [*grouped_costs.CONSTANTS.values(), *grouped_costs.WGMMA_US.values()]
    fitting.fit(constants, install, lambda: _compare(saved, knowing_sizes=True))
    print("after:", fitting.losses(_compare(saved, knowing_sizes=False)))
    print(f"CONSTANTS = {grouped_costs.CONSTANTS}\nWGMMA_US = {grouped_costs.WGMMA_US}")


def _compare(saved: Any, knowing_sizes: bool) -> Iterator[fitting.Comparison]:
    gpu = fitting.saved_capacity(saved["gpu"])
    for record in saved["shapes"]:
        shape, times = Shape(*record["shape"]), record["us"]
        real = Counter(Group(size, shape.n * shape.projections, shape.k) for size in record["sizes"] if size)
        outcomes = [real] if knowing_sizes else grouped_config.likely_outcomes(shape)
        yield [
            (
                grouped_config.mean_us(outcomes, tile, decoding, gpu)
                + costs.prepare_us(shape, shape.m, decoding),
                us,
            )
            for tile, decoding in CHOICES
            if (us := times.get(repr((tile, decoding))))
        ]


if __name__ == "__main__":
    app()
