"""Lists the ways to run a whole MoE layer. In a `Shape`, `m` counts the slots and `batches` the experts."""

from collections.abc import Iterator
from typing import NamedTuple

from ...common.counting import ceil_div, max_m_tiles
from .config import Capacity, Decoding, Shape
from .gemm_config import Fp8Tile, GemmTile
from .gemv_config import GEMV_BLOCK_K, GEMV_WARPS

# These tiles do not promote their accumulators, because down's K is often a single k-tile. Each wgmma N has
# its own code, and finer steps than these lost more in the instruction cache than they gained.
TILES = (
    GemmTile(range(8, 33, 8), block_n=128, block_k=256, stages=6, registers=128, promote_k=0),
    GemmTile(range(8, 33, 8), block_n=192, block_k=256, stages=4, registers=128, promote_k=0),
    GemmTile(range(16, 65, 16), block_n=128, block_k=256, stages=4, registers=136, promote_k=0),
    GemmTile(range(16, 65, 16), block_n=192, block_k=256, stages=3, registers=128, promote_k=0),
    GemmTile(range(16, 129, 16), block_n=192, block_k=128, stages=4, registers=128, promote_k=0),
    GemmTile(range(32, 257, 32), block_n=128, block_k=128, stages=3, registers=168, promote_k=0),
)
# Only gate and up gather. Their further warpgroup leaves too few registers for larger tiles.
GATHERING_TILES = tuple(
    GemmTile(wgmma_ns, 128, block_k, stages, registers=128, promote_k=0, gathers_x=True)
    for wgmma_ns, block_k, stages in (
        (range(8, 33, 8), 256, 6),
        (range(16, 65, 16), 256, 4),
        (range(16, 97, 16), 256, 3),
        (range(32, 193, 32), 128, 3),
    )
)

# With few tokens for each expert, reading the weights takes longer than any tensor cores, so these are large.
FP8_TILES = (
    Fp8Tile(range(32, 193, 32), block_n=192, block_k=128, stages=4, registers=128, promote_k=0),
    Fp8Tile(range(32, 257, 32), block_n=128, block_k=128, stages=4, registers=168),
)
FP8_GATHERING_TILES = (Fp8Tile(range(32, 193, 32), 128, 128, stages=5, registers=128, gathers_x=True),)

# kernels/moe/slot_gemv.cu has these limits.
_MAX_TOP_K = 32
_MAX_UNITS = 32
SLOT_GEMV_STAGES = {True: 2, False: 3}  # The key says whether the matmul is gated.

# kernels/moe/moe_gemv_scheduler.cuh has these limits and sizes.
_MAX_EXPERTS = 1024
_MAX_SLOTS = 8192
GROUP_TOKENS = 8
UNIT_TILES = 2
MOE_GEMV_STAGES = 2


class GemvStep(NamedTuple):
    """One matmul on slot_gemv or moe_gemv."""

    ctas: int
    units: int  # the schedule's `slot_units` or `group_units`
    stages: int
    shared_bytes: int
    warp_steps: int = 0  # slot_gemv's busiest warp has so many.


class SlotGemvRoute(NamedTuple):
    gate_up: GemvStep
    down: GemvStep


class MoeGemvRoute(NamedTuple):
    gate_up: GemvStep
    down: GemvStep


class GemmRoute(NamedTuple):
    """Both matmuls on grouped_gemm. Gate and up take x K-interleaved, or in FP8 if their tile is."""

    gate_up: GemmTile
    down: GemmTile
    down_decoding: Decoding  # Gate and up store the hidden values in the order that this needs.

    @property
    def interleaves_hidden(self) -> bool:
        return self.down_decoding is Decoding.INTERLEAVED


Route = SlotGemvRoute | MoeGemvRoute | GemmRoute


def gemv_routes(
    gate_up: Shape, down: Shape, top_k: int, gpu: Capacity
) -> Iterator[SlotGemvRoute | MoeGemvRoute]:
    if gate_up.m == top_k and (first := _slot_gemv(gate_up, gpu)) and (second := _slot_gemv(down, gpu)):
        yield SlotGemvRoute(first, second)
    if (first := _moe_gemv(gate_up, gpu)) and (second := _moe_gemv(down, gpu)):
        yield MoeGemvRoute(first, second)


def down_decodings(down: Shape) -> list[Decoding]:
    """The hidden values can be K-interleaved only in whole chunks of 64 columns."""
    return [
        decoding for decoding in down.decodings if decoding is not Decoding.INTERLEAVED or down.k % 64 == 0
    ]


def gate_up_tiles(shape: Shape) -> list[GemmTile]:
    in_fp8 = FP8_TILES + FP8_GATHERING_TILES if Decoding.TO_FP8 in shape.decodings else ()
    return [*TILES, *GATHERING_TILES, *(tile for tile in in_fp8 if tile.is_accurate(shape.k, False))]


def down_tiles(shape: Shape, decoding: Decoding) -> list[GemmTile]:
    in_fp8 = (tile for tile in FP8_TILES if tile.is_accurate(shape.k, False))
    return [*(in_fp8 if decoding is Decoding.TO_FP8 else TILES)]


def _slot_gemv(shape: Shape, gpu: Capacity) -> GemvStep | None:
    gated = shape.projections > 1
    tiles = ceil_div(shape.n, 8)
    k_tiles = ceil_div(shape.k, GEMV_BLOCK_K)
    if gated:
        ctas, units = gpu.multiprocessors, tiles
        cta_units = ceil_div(shape.m * units, ctas)
    else:
        units = ceil_div(tiles, gpu.multiprocessors)
        ctas = ceil_div(tiles, units)
        cta_units = ceil_div(shape.m, 2) * units
    if shape.gemv_stage_bytes is None or shape.has_windows or shape.m > _MAX_TOP_K or cta_units > _MAX_UNITS:
        return None

    # kernels/moe/slot_gemv.cu has the drawing of this shared memory.
    stages = SLOT_GEMV_STAGES[gated]
    warp_bytes = stages * shape.gemv_stage_bytes + 8 * _MAX_TOP_K
    unit_bytes = 4 * 16 * (GEMV_WARPS + 1)
    x_bytes = (1 if gated else shape.m) * 2 * GEMV_BLOCK_K * k_tiles
    shared_bytes = GEMV_WARPS * warp_bytes + _MAX_UNITS * unit_bytes + x_bytes
    if gated:
        # If two CTAs fitted an SM, two could land on the same one while the previous kernel holds the others.
        shared_bytes = max(shared_bytes, gpu.shared_budget(2) + 1024)
    if shared_bytes > gpu.shared_budget(1):
        return None
    return GemvStep(ctas, units, stages, shared_bytes, ceil_div(cta_units * k_tiles, GEMV_WARPS))


def _moe_gemv(shape: Shape, gpu: Capacity) -> GemvStep | None:
    ctas = 2 * gpu.multiprocessors
    units = ceil_div(shape.n * shape.projections, 16 * UNIT_TILES)
    max_groups = max_m_tiles(shape.m, shape.batches, GROUP_TOKENS)
    max_k_tiles = max_groups * units * ceil_div(shape.k, GEMV_BLOCK_K)
    if (
        shape.gemv_stage_bytes is None
        or shape.batches > _MAX_EXPERTS
        or shape.m > _MAX_SLOTS
        or max_k_tiles >= 2**30
    ):
        return None

    # kernels/moe/moe_gemv.cu has the drawing of this shared memory.
    warp_bytes = MOE_GEMV_STAGES * shape.gemv_stage_bytes + 512 * (GROUP_TOKENS + UNIT_TILES)
    group_bytes = (ceil_div(max_groups, ctas) + 1) * (8 + 2 * GROUP_TOKENS)
    return GemvStep(ctas, units, MOE_GEMV_STAGES, GEMV_WARPS * warp_bytes + group_bytes)
