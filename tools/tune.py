"""Fits the dense CUDA kernels' cost model (docs/tuning.md).

python tools/tune.py measure timings.json    # on the GPU
python tools/tune.py fit timings.json ...    # anywhere, with scipy
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import fitting
import torch
import typer

import fp4kit
from fp4kit.backends.cuda.heuristics import costs
from fp4kit.backends.cuda.heuristics.config import Capacity, Decoding, Shape, XSource
from fp4kit.backends.cuda.heuristics.costs import Config
from fp4kit.backends.cuda.heuristics.gemm_config import GemmConfig
from fp4kit.backends.cuda.heuristics.gemv_config import GEMV_MAX_M, GemvConfig
from fp4kit.backends.cuda.heuristics.mma_gemm_config import MmaGemmConfig
from fp4kit.backends.cuda.jit import driver
from fp4kit.bench.timing import COLD_BYTES
from fp4kit.dispatch import plan_cache

Timed = tuple[Shape, Capacity, dict[Config, float]]
app = typer.Typer(help=__doc__, add_completion=False)

LAYERS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1024, 4096), (2112, 7168)),
    *((7168, 2048), (18944, 3584), (5120, 5120), (8192, 8192), (24576, 1536), (3072, 512), (5120, 25600)),
)
# Each sweep is a format, a source of x, the values of M, and the stride with which it samples the layers.
# "fp8" stands for bfloat16 with FP8 activations.
SWEEPS: tuple[tuple[str, XSource | str, tuple[int, ...], int], ...] = (
    ("nvfp4", XSource.COPY_BFLOAT16, (1, 6, 9, 16, 27, 40, 64, 75, 100, 130, 200, 256, 777), 1),
    ("nvfp4", XSource.COPY_BFLOAT16, (400, 2049, 4096), 3),
    ("mxfp4", XSource.COPY_BFLOAT16, (1, 12, 50, 128, 160), 2),
    ("mxfp4", XSource.COPY_FLOAT16, (1, 16, 64), 3),
    ("mxfp4", XSource.QUANTIZE_MXFP4, (1, 8, 16, 32), 2),
    ("mxfp4", XSource.EXPAND_FP4, (4, 256, 512, 4096), 3),
    ("nvfp4", "fp8", (72, 128, 200, 400, 1024), 1),
    ("mxfp4", "fp8", (100, 160, 256, 640, 3000), 2),
)
TILE_TABLES = "WGMMA_US", "MMA_TILE_US"
# A config is timed if it is predicted to take at most so many times as long as the best one.
WORTH_TIMING = {GemvConfig: 1.7, GemmConfig: 1.22, MmaGemmConfig: 1.3}


@app.command()
def measure(timings: Path) -> None:
    """Time every promising config of each swept shape."""
    torch.cuda.set_stream(torch.cuda.Stream())
    gpu = driver.capacity(torch.device("cuda", 0))
    records = []
    for format, source, counts, stride in SWEEPS:
        for n, k in LAYERS[::stride]:
            w = fp4kit.quantize(torch.randn(n, k, dtype=torch.bfloat16, device="cuda"), format)
            copies = min(math.ceil(COLD_BYTES / (0.55 * n * k)), 48)
            weights = [fp4kit.FP4Tensor(w.codes.clone(), w.scales.clone(), format) for _ in range(copies)]
            takes_any_m = gpu.is_hopper or (isinstance(source, XSource) and source.copies)
            taken = [m for m in counts if takes_any_m or m <= GEMV_MAX_M]
            records += [_measure_shape(gpu, source, m, weights) for m in taken]
            timings.write_text(json.dumps({"gpu": dataclasses.asdict(gpu), "shapes": records}))


def _measure_shape(gpu: Capacity, source: XSource | str, m: int, weights: list[fp4kit.FP4Tensor]) -> Any:
    dtype = torch.float16 if source is XSource.COPY_FLOAT16 else torch.bfloat16
    floats = torch.randn(m, weights[0].shape[1], dtype=dtype, device="cuda")
    x = fp4kit.quantize(floats, "mxfp4") if source is XSource.EXPAND_FP4 else floats
    activations = "mxfp4" if source is XSource.QUANTIZE_MXFP4 else "fp8" if source == "fp8" else None
    # For MXFP4 tokens, the FP8 tiles are candidates only if they are allowed.
    explain = partial(fp4kit.explain, x, weights[0], activations=activations, allow_fp8=True)
    calls = [partial(fp4kit.linear, x, w, activations=activations, allow_fp8=True) for w in weights]

    with mock.patch.object(costs, "choose", wraps=costs.choose) as choose:
        _planned_anew(explain)
    shape = choose.call_args.args[0]
    predictions = {each: costs.predicted_us(shape, each, gpu) for each in costs.candidates(shape, gpu)}
    best = min(predictions.values())
    promising = [each for each, us in predictions.items() if us <= WORTH_TIMING[type(each)] * best]

    def forced(each: Config, action: Callable[[], Any]) -> Any:
        with mock.patch.object(costs, "choose", return_value=each):
            return _planned_anew(action)

    fitting.compile_all([forced(each, explain) for each in promising], floats.device)
    times = {repr(each): forced(each, partial(fitting.graph_us, calls, best)) for each in promising}
    return {"shape": dataclasses.asdict(shape), "us": times}


def _planned_anew(action: Callable[[], Any]) -> Any:
    plan_cache.linear._plans.clear()
    return action()


@app.command()
def fit(timings: list[Path]) -> None:
    """Print new constants for costs.py, and what the choices lose against the best configs."""
    runs = {path: list(_timed_configs(json.loads(path.read_text()))) for path in timings}
    for path, shapes in runs.items():
        print(f"{path}, before:", fitting.losses(_compare(shapes)))

    names, tables = list(costs.CONSTANTS), {name: getattr(costs, name) for name in TILE_TABLES}

    def install(values: Sequence[float]) -> None:
        remaining = iter(values)
        costs.CONSTANTS = {name: next(remaining) for name in names}
        for name, table in tables.items():
            setattr(costs, name, {tile: tuple(next(remaining) for _ in row) for tile, row in table.items()})

    rows = (row for table in tables.values() for row in table.values())
    constants = [*costs.CONSTANTS.values(), *itertools.chain(*rows)]
    fitting.fit(constants, install, lambda: _compare(itertools.chain(*runs.values())))
    for path, shapes in runs.items():
        print(f"{path}, after:", fitting.losses(_compare(shapes)))
    for name in "CONSTANTS", *TILE_TABLES:
        print(f"{name} = {getattr(costs, name)}")


def _timed_configs(saved: Any) -> Iterator[Timed]:
    gpu = fitting.saved_capacity(saved["gpu"])
    for record in saved["shapes"]:
        fields, times = record["shape"], record["us"]
        enums = {"source": XSource(fields["source"]), "decodings": (*map(Decoding, fields["decodings"]),)}
        shape = Shape(**fields | enums)
        timed = (each for each in costs.candidates(shape, gpu) if repr(each) in times)
        yield shape, gpu, {each: times[repr(each)] for each in timed}


def _compare(shapes: Iterable[Timed]) -> Iterator[fitting.Comparison]:
    for shape, gpu, times in shapes:
        yield [(costs.predicted_us(shape, each, gpu), us) for each, us in times.items()]


if __name__ == "__main__":
    app()
