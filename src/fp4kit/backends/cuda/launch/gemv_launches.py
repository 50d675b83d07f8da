"""Sets up kernels/gemv.cu, slot_gemv.cu and generic.cu."""

import ctypes
from functools import partial

import torch

from ....runtime import memory
from ...common import abi
from ...common.abi import Kind, Layout
from ...common.counting import ceil_div
from ...common.linear_plans import Runner
from ..heuristics.config import TokenSource
from ..heuristics.gemv_config import GEMV_WARPS, GemvConfig
from ..jit.compiler import Kernel
from ..jit.driver import Launch
from ..variants import Variant
from .structs import Divisor, GemvSchedule

GENERIC_TILE, _SUMMING_THREADS = 64, 256


def generic(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    row_tiles = ceil_div(p.n, GENERIC_TILE // (1 + gated))
    blocks = p.batches * ceil_div(p.m, GENERIC_TILE) * row_tiles
    return Launch(
        Kernel.of("generic"), device, (p, ctypes.c_int(gated)), p.pointers, blocks=blocks, threads=256
    )


def gemv(
    p: abi.LinearArgs, variant: Variant, config: GemvConfig, device: torch.device, in_place: bool
) -> tuple[Runner, tuple[Launch, ...]]:
    schedule = _gemv_schedule(p, variant, config, in_place)
    kernel = variant.gemv_kernel(config.token_tiles, config.depth, config.streams_tokens)
    arguments = p, schedule
    make = partial(
        Launch, kernel, device, arguments, threads=32 * GEMV_WARPS, shared_bytes=config.shared_bytes
    )
    if not config.partial_bytes:
        launch = make(p.pointers, blocks=config.blocks, cluster=config.split)
        return launch, (launch,)

    blocks = ceil_div(p.batches * p.m * p.n, _SUMMING_THREADS)
    summing = Launch(
        kernel, device, arguments, (), blocks=blocks, threads=_SUMMING_THREADS, function="gemv_sum"
    )
    slots = *p.pointers, schedule.partial_sums
    launch = make(slots, blocks=config.blocks // config.split, layers=config.split, then=summing)
    new_sums = memory.allocator((config.partial_bytes,), torch.uint8, device)
    return lambda *tensors: launch(*tensors, new_sums()), (launch, summing)


def slot_gemv(
    p: abi.LinearArgs,
    variant: Variant,
    config: GemvConfig,
    slots: abi.Routing,
    per_source: int,
    device: torch.device,
) -> Launch:
    """It takes the tensors of `p.pointers`, and then the ids. `per_source` slots share a row of x."""
    schedule = _gemv_schedule(p, variant, config, can_stage_in_place(p.x, p.k, variant.source))
    return Launch(
        variant.gemv_kernel(1, config.depth, False, "slot_gemv"),
        device,
        (p, schedule, slots, ctypes.c_int(per_source)),
        (*p.pointers, slots.ids),
        blocks=config.blocks,
        threads=32 * GEMV_WARPS,
        shared_bytes=config.shared_bytes,
        cluster=config.split,
    )


def _gemv_schedule(p: abi.LinearArgs, variant: Variant, config: GemvConfig, in_place: bool) -> GemvSchedule:
    tile_rows = 8 if variant.gated else 16
    fewest_tiles, fuller_clusters = divmod(ceil_div(p.n, tile_rows), config.team_clusters)
    return GemvSchedule(
        team_clusters=Divisor.of(config.team_clusters),
        token_groups=Divisor.of(ceil_div(p.m, config.group_tokens)),
        steps=Divisor.of(config.steps),
        warp_steps=Divisor.of(config.warp_steps),
        cluster_rows=Divisor.of(config.most_tiles * tile_rows),
        group_tokens=config.group_tokens,
        fewest_tiles=fewest_tiles,
        fuller_clusters=fuller_clusters,
        split=config.split,
        tokens_in_place=in_place,
        brief=config.brief,
    )


def can_stage_in_place(x: abi.Operand, k: int, source: TokenSource) -> bool:
    """Whether cp.async can fetch the tokens: values by 16 bytes, and scales by whole words."""
    if not (x.values.has_narrow_pitch and x.scales.has_narrow_pitch):
        return False
    if source is not TokenSource.EXPAND_FP4:
        return bool(x.vectorized and (source.copies or x.kind == Kind.BFLOAT16))
    plain, word_k = x.code_layout == x.scale_layout == Layout.PLAIN, 64 if x.kind == Kind.NVFP4 else 128
    return bool(plain and x.values.rows_aligned(16) and x.scales.rows_aligned(4) and k % word_k == 0)
