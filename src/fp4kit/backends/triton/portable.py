"""Plans the product that runs on every GPU: kernels/decoding_gemm.py, or panel_gemm.py."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from ...core.plans import Explanation, SelfTest
from ...core.problems import Linear
from ...core.tensor import FP4Tensor
from ...runtime import memory
from ...runtime.device import GpuFacts, gpu_facts
from ..common import abi, linear_plans
from ..common.abi import FLOAT_KINDS, FP4_KINDS, Kind
from ..common.interface import Declined, NeedsCopy, NeedsQuantizedTokens
from ..common.linear_plans import LinearPlan
from . import arguments, config, convert, panels, tiled
from .compiler import Kernel, constants
from .config import GENERAL_TILE, Tile
from .tiled import Choice, TiledProduct


def plan_linear(problem: Linear) -> LinearPlan:
    if problem.prologue.activations is not None:
        raise NeedsQuantizedTokens
    p, gpu = linear_plans.describe(problem), gpu_facts(problem.w.device)
    weights, expands = tiled.weights(problem, p), isinstance(problem.x, FP4Tensor)
    if len({(w.code_layout, w.scale_layout, w.values.column, w.scales.column) for w in weights}) > 1:
        raise Declined("gate and up are in different layouts")
    if not (expands or p.x.vectorized):
        raise NeedsCopy
    format, kind = Kind(weights[0].kind), Kind.BFLOAT16 if expands else Kind(p.x.kind)
    aligned = all(tiled.has_aligned_codes(w, p.k) for w in weights)
    shape, gated, grouped = tiled.shape(problem, p), len(weights) > 1, problem.offsets is not None
    many_tokens = p.m >= config.PANEL_TOKENS and not grouped
    if aligned and shape.aligned_out and many_tokens and _decodes_to(format, kind):
        chosen = config.choose_for_panels(shape, gpu)
        return _plan(problem, Choice(panels.product_kernel(kind, gated, chosen.tile), chosen))
    tiles = _fast_tiles(gpu, format, kind, grouped) if aligned else ()
    chosen = config.choose(tiles or [GENERAL_TILE], shape, gpu)
    return _plan(problem, Choice(_kernel(format, kind, gated, grouped, chosen.tile), chosen))


def kernels(gpu: GpuFacts) -> Iterator[Kernel]:
    """All that `plan_linear` can ask for, but for the conversions."""
    for format, kind, gated in itertools.product(FP4_KINDS, FLOAT_KINDS, (False, True)):
        for grouped in (False, True) if gated else (False,):
            tiles = *_fast_tiles(gpu, format, kind, grouped), GENERAL_TILE
            yield from (_kernel(format, kind, gated, grouped, tile) for tile in tiles)
        if _decodes_to(format, kind):
            yield panels.decoding_kernel(format, kind, gated)
            yield from (panels.product_kernel(kind, gated, tile) for tile in config.panel_tiles(gpu))
    yield from map(tiled.summing_kernel, (False, True))


def _decodes_to(format: Kind, kind: Kind) -> bool:
    """Whether it is a 16-bit type that holds all the format's values."""
    return kind is Kind.BFLOAT16 or (kind is Kind.FLOAT16 and format is Kind.NVFP4)


def _fast_tiles(gpu: GpuFacts, format: Kind, kind: Kind, grouped: bool) -> tuple[Tile, ...]:
    listing = config.grouped_decoding_tiles if grouped else config.decoding_tiles
    return () if kind is Kind.FLOAT32 else listing(gpu, split_tokens=not _decodes_to(format, kind))


def _kernel(format: Kind, kind: Kind, gated: bool, grouped: bool, tile: Tile) -> Kernel:
    values = constants(
        format=format,
        kind=kind,
        gated=gated or grouped,
        grouped=grouped,
        aligned=tile is not GENERAL_TILE,
        aligned_out=tile.aligned_out,
        tokens=tile.tokens,
        lines=tile.lines,
        step_k=tile.step_k,
        # Summing each step apart keeps float32's accuracy over a long K.
        run_k=tile.step_k if kind is Kind.FLOAT32 else config.RUN_K,
    )
    return Kernel("decoding_gemm", "decoding_gemm", values, tile.warps, tile.stages, tile.registers)


def _plan(problem: Linear, choice: Choice) -> LinearPlan:
    p, device = linear_plans.describe(problem), problem.w.device
    expand, batches = None, p.batches if problem.batch_axes else 1
    if isinstance(problem.x, FP4Tensor):
        # Exact in bfloat16 without their global scale, which the product applies.
        dense = abi.Strided(0, 2 * p.m * p.k * problem.batch_axes, 2 * p.k, 2)
        unscaled = abi.Operand.from_buffer_copy(p.x)
        unscaled.global_scale = abi.Strided()
        expand = convert.dequantizing(unscaled, Kind.BFLOAT16, abi.Extent(batches, p.m, p.k), device)
        p.x = abi.Operand(dense, global_scale=p.x.global_scale, kind=Kind.BFLOAT16)
    new_tokens = memory.allocator((batches, p.m, p.k), torch.bfloat16, device)
    in_panels = choice.kernel.name == "panel_gemm"
    multiply = (panels.PanelProduct if in_panels else TiledProduct)(problem, p, choice)

    def runner(x: torch.Tensor, x_scales: torch.Tensor | None, *others: torch.Tensor | None) -> None:
        if expand is not None:
            codes, x = x, new_tokens()
            expand(arguments.addresses((x, codes, x_scales, None, None)))
        multiply((x, None, *others))

    if choice.config.tile is GENERAL_TILE:
        reason = (
            "float32 tokens, and codes that are not in aligned runs of 16 bytes, take a slow general tile"
        )
    elif in_panels:
        reason = f"at {linear_plans.sizes(p)}, it pays to decode each weight once, a panel of rows at a time"
    else:
        reason = f"at {linear_plans.sizes(p)}, these tiles are predicted to be quickest"
    launches = tuple(str(launch) for launch in (expand, *multiply.launches) if launch)
    self_test = SelfTest(
        choice.kernel, choice.trial_sizes(), partial(_plan, choice=choice.self_test), choice.self_test
    )
    return linear_plans.plan(
        problem, runner, Explanation("triton", choice.kernel.name, reason, launches), self_test
    )
