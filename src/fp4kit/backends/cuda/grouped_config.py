"""How to run groups of tokens: pure functions of their shape and the GPU's capacity.

The predictions borrow the constants of costs.py, which are fitted to the dense kernels.
"""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

from . import config, costs
from .config import GEMM_TILES, Capacity, Decoding, GemmTile, GemvConfig, Output, Shape, ceil_div

# Each width is a multiple of the first.
TILES = (
    GemmTile(range(16, 33, 16), lines=192, step_k=256, stages=4, registers=128),
    GemmTile(range(16, 65, 16), lines=128, step_k=256, stages=4, registers=128),
    GemmTile(range(16, 65, 16), lines=192, step_k=256, stages=3, registers=128),
    GemmTile(range(32, 129, 32), lines=128, step_k=128, stages=5, registers=168),
    GemmTile(range(32, 129, 32), lines=192, step_k=128, stages=4, registers=128, run_k=0),
    GemmTile(range(32, 257, 32), lines=128, step_k=128, stages=3, registers=168, run_k=0),
)
MOST_ROUNDS = 128  # tiles of one block
TILE_LIST_BYTES = 16 + 16 * MOST_ROUNDS + 64  # see kernels/grouped_schedule.cuh

# Estimates, not fitted. The first is from asking for a stage until its turn comes again.
_STAGE_LATENCY_US = 1.6
_MOST_REPEATED_READS = 1.1  # of the weights, for sparing the sorting of slots
_SAMPLED_GROUPS = 32


class Group(NamedTuple):
    tokens: int
    lines: int  # rows of weights, of both projections together
    k: int


def likely_groups(shape: Shape) -> Mapping[Group, float]:
    """How many there are of each size, if tokens choose among the `batches` at random."""
    mean = shape.tokens / shape.batches
    occupied = _chosen_experts(shape.batches, shape.tokens, 1)
    spread = NormalDist(shape.tokens / occupied, math.sqrt(mean * (1 - 1 / shape.batches)) + 1e-9)
    sizes = (max(1, round(spread.inv_cdf((i + 0.5) / _SAMPLED_GROUPS))) for i in range(_SAMPLED_GROUPS))
    return {
        Group(size, shape.rows * shape.projections, shape.k): count * occupied / _SAMPLED_GROUPS
        for size, count in Counter(sizes).items()
    }


def tiles_for(output: Output) -> list[GemmTile]:
    """Each width has its own epilogue. With the general one, the widest tile takes minutes to compile."""
    return [tile for tile in TILES if output is not Output.ANY_OUTPUT or tile.tokens <= 128]


def choose(
    groups: Mapping[Group, float], decoding: Decoding, output: Output, float32_out: bool, gpu: Capacity
) -> GemmTile:
    longest_k = max(group.k for group in groups)
    tiles = (tile for tile in tiles_for(output) if tile.is_accurate(longest_k, float32_out))
    return min(tiles, key=lambda tile: predicted_us(groups, tile, decoding, gpu))


def predicted_us(groups: Mapping[Group, float], tile: GemmTile, decoding: Decoding, gpu: Capacity) -> float:
    tiles = busy_us = weight_bytes = 0.0
    for group, count in groups.items():
        token_tiles, row_tiles = ceil_div(group.tokens, tile.tokens), ceil_div(group.lines, tile.lines)
        fewest, fuller = divmod(ceil_div(group.tokens, tile.widths.step), token_tiles)
        for units, alike in (fewest + 1, fuller), (fewest, token_tiles - fuller):
            if alike:
                busy_us += (
                    count * alike * row_tiles * _tile_us(tile, decoding, units * tile.widths.step, group.k)
                )
        tiles += count * token_tiles * row_tiles
        weight_bytes += count * group.lines * group.k * costs.WEIGHT_BYTES
    rounds = math.ceil(round(tiles) / gpu.multiprocessors)
    memory_us = costs.CONSTANTS["gemm_memory_us"] * weight_bytes / gpu.memory_bytes_per_us
    return costs.CONSTANTS["gemm"] + costs.slower(rounds * busy_us / tiles, memory_us)


def most_token_tiles(tokens: int, groups: int, tile_tokens: int) -> int:
    """Whatever the offsets are."""
    occupied = min(groups, tokens)
    return occupied + (tokens - occupied) // tile_tokens


def blocks(most_tiles: int, gpu: Capacity) -> int:
    waves = ceil_div(most_tiles, MOST_ROUNDS * gpu.multiprocessors)
    return min(most_tiles, waves * gpu.multiprocessors)


def suits_slot_gemv(tokens: int, top_k: int, experts: int, gpu: Capacity) -> bool:
    slots = tokens * top_k
    few_repeats = tokens == 1 or slots <= _MOST_REPEATED_READS * _chosen_experts(experts, tokens, top_k)
    return few_repeats and slots <= gpu.multiprocessors


def choose_for_slots(shape: Shape, gpu: Capacity) -> GemvConfig | None:
    """Each slot is a batch entry of one token."""
    candidates = config.gemv_candidates(shape, gpu)
    return min(candidates, key=lambda each: costs.predicted_us(shape, each, gpu), default=None)


def _chosen_experts(experts: int, tokens: int, top_k: int) -> float:
    """How many are expected to get a token."""
    return experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)


def _tile_us(tile: GemmTile, decoding: Decoding, width: int, k: int) -> float:
    c = costs.CONSTANTS
    dense = next(each for each in GEMM_TILES if each.lines == tile.lines and each.tokens >= width)
    rate = costs.wgmma_us(dense, decoding, width) * (1 + c["gemm_busy_share"] * width / 128)
    step_us = max(tile.step_k // 16 * tile.lines / 64 * rate / 1000, _STAGE_LATENCY_US / min(tile.stages, 4))
    return ceil_div(k, tile.step_k) * step_us + width * tile.lines / 10000 * c["gemm_10000_outputs"]
