"""Plans FP4 x FP4 on FP4 tensor cores: kernels/blackwell_gemm.py and mfma_gemm.py."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from ...core.plans import Explanation, SelfTest
from ...core.problems import Linear
from ...core.tensor import FP4Tensor
from ...runtime.device import GpuFacts, gpu_facts
from ..common import abi, linear_plans
from ..common.abi import FP4_KINDS, Kind, Layout
from ..common.counting import ceil_div
from ..common.interface import Declined, NeedsCopy, NeedsOwnResult, NeedsQuantizedTokens
from ..common.linear_plans import LinearPlan
from . import config, signs, tiled, tma
from .compiler import Box, Kernel, constants
from .config import MOST_FUSED_TOKENS, Tile
from .tiled import Choice, TiledProduct

_OPERAND_SLOTS = 0, 3, 7  # of the codes of x, gate and up among a runner's tensors; their scales follow


def plan_linear(problem: Linear) -> LinearPlan:
    linear_plans.require_one_format(problem)
    gpu = gpu_facts(problem.w.device)
    return _plan(problem, (_choose_for_amd if gpu.is_amd else _choose_for_blackwell)(problem, gpu))


def kernels(gpu: GpuFacts) -> Iterator[Kernel]:
    """All that `plan_linear` can ask for."""
    for gated, grouped, shuffled in itertools.product((False, True), repeat=3):
        for tile in _tiles(gpu, gated, grouped):
            if gpu.is_amd:
                kinds = (Kind.MXFP4, Kind.BFLOAT16) if tile.tokens <= MOST_FUSED_TOKENS else (Kind.MXFP4,)
                yield from (_mfma_kernel(kind, gated, grouped, shuffled, tile) for kind in kinds)
            else:
                yield from (_blackwell_kernel(f, gated, grouped, shuffled, tile, gpu) for f in FP4_KINDS)
                yield signs.kernel(gated, grouped)
        yield tiled.summing_kernel(gated)


def _tiles(gpu: GpuFacts, gated: bool, grouped: bool) -> tuple[Tile, ...]:
    return config.grouped_native_tiles(gpu, gated) if grouped else config.native_tiles(gpu)


def _choose_for_blackwell(problem: Linear, gpu: GpuFacts) -> Choice:
    gated, grouped = problem.gated, problem.offsets is not None
    if problem.prologue.activations is not None:
        raise NeedsQuantizedTokens(
            "cublas" if problem.w.scale_layout == "cublas" and not grouped else "plain"
        )
    p = linear_plans.describe(problem)
    weights, shape, format = tiled.weights(problem, p), tiled.shape(problem, p), Kind(p.x.kind)

    def suits(q: abi.Operand, batches: int, rows: int) -> bool:
        plain_codes = q.code_layout == Layout.PLAIN and q.values.suits_tma(1, batches, rows)
        return (
            plain_codes
            and tma.is_safe(q.values, batches, rows, p.k // 2)
            and (format is Kind.MXFP4 or signs.can_scan(q, p.k))
        )

    if p.k % (64 if format is Kind.NVFP4 else 32) or p.n % 8:
        raise Declined("N must be a multiple of 8, and NVFP4's K one of 64")
    if not all(suits(w, p.batches, p.n) for w in weights):
        raise Declined(
            "TMA needs plain, aligned codes, dense if small, and NVFP4 needs scales in aligned words"
        )
    if not suits(p.x, shape.batches, p.m):
        raise NeedsCopy
    if not shape.aligned_out:
        raise NeedsOwnResult
    operands = [(w, p.n) for w in weights] + ([] if grouped else [(p.x, p.m)])
    # The padding of a tile's columns may hold NaN.
    in_tiles = p.k % tma.scale_tile_k(format) == 0 and all(
        _starts_aligned(q, Layout.CUBLAS)
        and tma.is_safe(q.scales, p.batches, 128 * ceil_div(rows, 128), q.scales.row)
        for q, rows in operands
    )
    chosen = config.choose(_tiles(gpu, gated, grouped), shape, gpu)
    return Choice(_blackwell_kernel(format, gated, grouped, in_tiles, chosen.tile, gpu), chosen)


def _choose_for_amd(problem: Linear, gpu: GpuFacts) -> Choice:
    if problem.w.format != "mxfp4":
        raise Declined("scaled MFMA takes only MXFP4")
    gated, grouped = problem.gated, problem.offsets is not None
    x, tiles = problem.x, _tiles(gpu, gated, grouped)
    if isinstance(x, torch.Tensor):
        if x.dtype != torch.bfloat16 or problem.m > MOST_FUSED_TOKENS:
            raise NeedsQuantizedTokens
        tiles = tuple(tile for tile in tiles if tile.tokens <= MOST_FUSED_TOKENS)
    p = linear_plans.describe(problem)
    weights = tiled.weights(problem, p)
    if not all(tiled.has_aligned_codes(w, p.k) for w in weights):
        raise Declined("the weights' codes must lie in aligned runs of 16 bytes")
    if not (tiled.has_aligned_codes(p.x, p.k) if isinstance(x, FP4Tensor) else p.x.vectorized):
        raise NeedsCopy
    shuffled = p.k % 256 == 0 and all(_starts_aligned(w, Layout.AITER) for w in weights)
    chosen = config.choose(tiles, tiled.shape(problem, p), gpu)
    return Choice(_mfma_kernel(Kind(p.x.kind), gated, grouped, shuffled, chosen.tile), chosen)


def _starts_aligned(q: abi.Operand, layout: Layout) -> bool:
    return bool(q.scale_layout == layout and (q.scales.data | q.scales.batch) % 16 == 0)


def _blackwell_kernel(
    format: Kind, gated: bool, grouped: bool, in_tiles: bool, tile: Tile, gpu: GpuFacts
) -> Kernel:
    rows = tile.lines // (1 + gated)
    in_tiles &= rows % 128 == 0 and (grouped or tile.tokens % 128 == 0)

    def boxes(height: int, in_tiles: bool = in_tiles) -> tuple[Box, Box | None]:
        scales = tma.scale_box(format, height, tile.step_k) if in_tiles else None
        return tma.code_box(height, tile.step_k), scales

    values = constants(
        format=format,
        gated=gated,
        grouped=grouped,
        tiled=in_tiles,
        tokens=tile.tokens,
        rows=rows,
        step_k=tile.step_k,
        rehearsal=gpu.rehearses,
    )
    token_boxes = boxes(tile.tokens, in_tiles and not grouped)
    all_boxes = *token_boxes, *boxes(rows), *(boxes(rows) if gated else (None, None))
    stages = 2 if gpu.rehearses else tile.stages  # decoded tiles take most of the shared memory
    return Kernel("blackwell_gemm", "blackwell_gemm", values, tile.warps, stages, tile.registers, all_boxes)


def _mfma_kernel(kind: Kind, gated: bool, grouped: bool, shuffled: bool, tile: Tile) -> Kernel:
    values = constants(
        kind=kind,
        gated=gated,
        grouped=grouped,
        shuffled=shuffled,
        aligned_out=tile.aligned_out,
        tokens=tile.tokens,
        rows=tile.lines // (1 + gated),
        step_k=tile.step_k,
    )
    return Kernel("mfma_gemm", "mfma_gemm", values, tile.warps, tile.stages)


def _plan(problem: Linear, choice: Choice) -> LinearPlan:
    p, kernel = linear_plans.describe(problem), choice.kernel
    multiply = TiledProduct(problem, p, choice)
    repair = signs.Repair(problem, p) if problem.w.format == "nvfp4" else None
    tokens = p.x, p.batches if problem.batch_axes else 1, p.m
    operands = tokens, *((projection.weights, p.batches, p.n) for projection in p.projections)
    views = [tma.view(box, *operands[at // 2], p.k) for at, box in enumerate(kernel.boxes)]

    def runner(*tensors: torch.Tensor | None) -> None:
        descriptors = (
            view and view(tensors[_OPERAND_SLOTS[at // 2] + at % 2]) for at, view in enumerate(views)
        )
        multiply(tensors, *descriptors)
        if repair is not None:
            repair(tensors)

    reason = f"at {linear_plans.sizes(p)}, these block-scaled tiles are predicted to be quickest"
    launches = tuple(str(launch) for launch in (*multiply.launches, repair) if launch)
    sizes = choice.trial_sizes(whole_steps=any(dict(kernel.constants).get(n) for n in ("TILED", "SHUFFLED")))
    self_test = SelfTest(kernel, sizes, partial(_plan, choice=choice.self_test), choice.self_test)
    return linear_plans.plan(
        problem, runner, Explanation("triton-fp4", kernel.name, reason, launches), self_test
    )
