"""Chooses how to run a grouped GEMM.

Only the device knows the groups' sizes. So the choices here assume that tokens pick their experts at random.
In a `Shape`, `batches` counts the groups, and `m` counts the tokens of all of them.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean

from ...common.counting import ceil_div
from . import costs
from .config import REMEMBERED_CHOICES, Capacity, Decoding, Output, Shape
from .gemm_config import Fp8Tile, GemmTile
from .grouped_costs import Group, predicted_us

# grouped_gemm needs each wgmma N of a tile to be a multiple of its first.
TILES = (
    GemmTile(range(8, 33, 8), block_n=128, block_k=256, stages=6, registers=128),
    GemmTile(range(8, 33, 8), block_n=192, block_k=256, stages=4, registers=128),
    GemmTile(range(16, 65, 16), block_n=128, block_k=256, stages=4, registers=136),
    GemmTile(range(32, 129, 32), block_n=128, block_k=128, stages=5, registers=168),
    GemmTile(range(32, 129, 32), block_n=192, block_k=128, stages=4, registers=128, promote_k=0),
    GemmTile(range(32, 257, 32), block_n=128, block_k=128, stages=3, registers=168, promote_k=0),
)
FP8_TILES = (
    Fp8Tile(range(32, 129, 32), block_n=128, block_k=256, stages=4, registers=168),
    Fp8Tile(range(32, 257, 32), block_n=128, block_k=128, stages=4, registers=168),
)
MAX_WAVES = 128  # A CTA's list has room for so many tiles.
_TILE_LIST_BYTES = 16 * MAX_WAVES + 256  # See kernels/moe/grouped_scheduler.cuh. This includes padding.
_MAX_SHARED_BYTES = 227 * 1024

_SAMPLED_GROUPS = 32
_DEVIATIONS = -0.9, -0.4, 0.0, 0.4, 0.9

# Each outcome is one way in which the routing could turn out: how many groups there are of each size. The
# outcomes are equally likely.
Outcomes = Sequence[Mapping[Group, float]]


def likely_groups(shape: Shape) -> Mapping[Group, float]:
    """Returns how many groups of each size to expect, from quantiles of a normal approximation."""
    mean = shape.m / shape.batches
    occupied = shape.batches * (1 - (1 - 1 / shape.batches) ** shape.m)
    spread = NormalDist(shape.m / occupied, math.sqrt(mean * (1 - 1 / shape.batches)) + 1e-9)
    sizes = (max(1, round(spread.inv_cdf((i + 0.5) / _SAMPLED_GROUPS))) for i in range(_SAMPLED_GROUPS))
    return {
        Group(size, shape.n * shape.projections, shape.k): count * occupied / _SAMPLED_GROUPS
        for size, count in Counter(sizes).items()
    }


def likely_outcomes(shape: Shape) -> Outcomes:
    """Varies `likely_groups` by how many experts are chosen, since one more can cost a whole wave."""
    groups = likely_groups(shape)
    occupied = sum(groups.values())
    spread = math.sqrt(max(1 / occupied - 1 / shape.batches, 0))
    factors = {round(1 + spread * deviation, 2) for deviation in _DEVIATIONS}
    return [{group: count * factor for group, count in groups.items()} for factor in sorted(factors)]


def mean_us(outcomes: Outcomes, tile: GemmTile, decoding: Decoding, gpu: Capacity) -> float:
    return fmean(predicted_us(groups, tile, decoding, gpu) for groups in outcomes)


def shared_bytes(tile: GemmTile, output: Output) -> int:
    return _shared_bytes(tile, staged_tokens(tile, output))


def staged_tokens(tile: GemmTile, output: Output) -> int:
    """The tokens of one pass of kernels/moe/values_epilogue.cuh: as many as the ring leaves room for."""
    sizes = (64, 32, 16, 0) if output is Output.SLOT_VALUES else (0,)
    return next(
        size for size in sizes if size <= tile.block_m and _shared_bytes(tile, size) <= _MAX_SHARED_BYTES
    )


def _shared_bytes(tile: GemmTile, staged_tokens: int) -> int:
    return tile.shared_bytes + _TILE_LIST_BYTES + 4 * staged_tokens * tile.block_n


def tiles_for(decoding: Decoding, output: Output) -> list[GemmTile]:
    """Each wgmma N has its own epilogue. With the general one, the largest tile compiles for minutes."""
    tiles = FP8_TILES if decoding is Decoding.TO_FP8 else TILES
    return [tile for tile in tiles if output is not Output.ANY_OUTPUT or tile.block_m <= 128]


def choose(
    outcomes: Outcomes, decoding: Decoding, output: Output, float32_out: bool, gpu: Capacity
) -> GemmTile:
    longest_k = max(group.k for group in outcomes[0])
    tiles = (tile for tile in tiles_for(decoding, output) if tile.is_accurate(longest_k, float32_out))
    return min(tiles, key=lambda tile: mean_us(outcomes, tile, decoding, gpu))


@functools.lru_cache(REMEMBERED_CHOICES)
def choose_tile(shape: Shape, decoding: Decoding, output: Output, gpu: Capacity) -> GemmTile:
    return choose(likely_outcomes(shape), decoding, output, shape.float32_out, gpu)


@functools.lru_cache(REMEMBERED_CHOICES)
def choose_decoding(shape: Shape, output: Output, gpu: Capacity) -> Decoding:
    """Decides whether a launch that prepares x pays for itself by the quicker decoding."""
    outcomes = likely_outcomes(shape)

    def cost(decoding: Decoding) -> float:
        tile = choose_tile(shape, decoding, output, gpu)
        total_us = mean_us(outcomes, tile, decoding, gpu) + costs.prepare_us(shape, shape.m, decoding)
        return (
            total_us
            * costs.LAUNCH_HANDICAP ** (decoding is not Decoding.IN_ORDER)
            * costs.FP8_HANDICAP**tile.fp8
        )

    return min(shape.decodings, key=cost)


def grid_size(max_tiles: int, gpu: Capacity) -> int:
    """One CTA for each SM, or a multiple of that if their lists of tiles could otherwise overflow."""
    ctas_per_sm = ceil_div(max_tiles, MAX_WAVES * gpu.multiprocessors)
    return min(max_tiles, ctas_per_sm * gpu.multiprocessors)
