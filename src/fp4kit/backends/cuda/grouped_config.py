"""How to run groups of tokens: pure functions of their shape and the GPU's capacity."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import NormalDist

from . import config, costs
from .config import Capacity, Decoding, GemmTile, GemvConfig, Output, Shape, ceil_div
from .grouped_costs import Group, predicted_us

# Each width is a multiple of the first.
TILES = (
    GemmTile(range(8, 33, 8), lines=128, step_k=256, stages=6, registers=128),
    GemmTile(range(8, 33, 8), lines=192, step_k=256, stages=4, registers=128),
    GemmTile(range(16, 65, 16), lines=128, step_k=256, stages=4, registers=136),
    GemmTile(range(32, 129, 32), lines=128, step_k=128, stages=5, registers=168),
    GemmTile(range(32, 129, 32), lines=192, step_k=128, stages=4, registers=128, run_k=0),
    GemmTile(range(32, 257, 32), lines=128, step_k=128, stages=3, registers=168, run_k=0),
)
MOST_ROUNDS = 128  # tiles of one block
TILE_LIST_BYTES = 16 + 16 * MOST_ROUNDS + 64  # see kernels/grouped_schedule.cuh

# The first two are where the times crossed on an H100.
_MOST_REPEATED_READS = 1.3  # of the weights, for sparing the sorting of slots
_MOST_PERMUTED_OUTPUTS = 200  # tokens of a mean group
_SAMPLED_GROUPS = 32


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


def choose_decoding(shape: Shape, output: Output, gpu: Capacity) -> Decoding:
    """For tokens that come in order."""
    if Decoding.IN_ORDER not in shape.decodings:
        return Decoding.PERMUTED
    groups = likely_groups(shape)

    def us(decoding: Decoding) -> float:
        return predicted_us(groups, choose(groups, decoding, output, shape.float32_out, gpu), decoding, gpu)

    staged_us = us(Decoding.PERMUTED) + costs.first_pass_us(shape.tokens * shape.k, Decoding.PERMUTED)
    return (
        Decoding.PERMUTED if staged_us * costs.LAUNCH_HANDICAP < us(Decoding.IN_ORDER) else Decoding.IN_ORDER
    )


def gains_by_permuted_outputs(slots: int, experts: int) -> bool:
    """They are stored less densely, and the widest tiles hardly wait for their decoding."""
    return slots <= _MOST_PERMUTED_OUTPUTS * experts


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
