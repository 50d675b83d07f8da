"""How to run groups of tokens: pure functions of their shape and the GPU's capacity."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean

from ...common.counting import ceil_div
from . import costs, gemv_config
from .config import Capacity, Decoding, Output, Shape
from .gemm_config import GemmTile
from .gemv_config import GemvConfig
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
_MOST_SLOT_WORK = 1.5  # of the busiest SM, over an even share of the chosen experts
_MOST_PERMUTED_OUTPUTS = 200  # tokens of a mean group
_SAMPLED_GROUPS = 32
_DEVIATIONS = -0.9, -0.4, 0.0, 0.4, 0.9

Outcomes = Sequence[Mapping[Group, float]]  # equally likely counts of groups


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


def likely_outcomes(shape: Shape) -> Outcomes:
    """`likely_groups` with fewer and more experts chosen. One expert can cost a whole round of tiles."""
    groups = likely_groups(shape)
    occupied = sum(groups.values())
    spread = math.sqrt(max(1 / occupied - 1 / shape.batches, 0))
    factors = {round(1 + spread * deviation, 2) for deviation in _DEVIATIONS}
    return [{group: count * factor for group, count in groups.items()} for factor in sorted(factors)]


def mean_us(outcomes: Outcomes, tile: GemmTile, decoding: Decoding, gpu: Capacity) -> float:
    return fmean(predicted_us(groups, tile, decoding, gpu) for groups in outcomes)


def tiles_for(output: Output) -> list[GemmTile]:
    """Each width has its own epilogue. With the general one, the widest tile takes minutes to compile."""
    return [tile for tile in TILES if output is not Output.ANY_OUTPUT or tile.tokens <= 128]


def choose(
    outcomes: Outcomes, decoding: Decoding, output: Output, float32_out: bool, gpu: Capacity
) -> GemmTile:
    longest_k = max(group.k for group in outcomes[0])
    tiles = (tile for tile in tiles_for(output) if tile.is_accurate(longest_k, float32_out))
    return min(tiles, key=lambda tile: mean_us(outcomes, tile, decoding, gpu))


def choose_decoding(shape: Shape, output: Output, gpu: Capacity) -> Decoding:
    """For tokens that come in order."""
    if Decoding.IN_ORDER not in shape.decodings:
        return Decoding.PERMUTED
    outcomes = likely_outcomes(shape)

    def us(decoding: Decoding) -> float:
        return mean_us(outcomes, choose(outcomes, decoding, output, shape.float32_out, gpu), decoding, gpu)

    staged_us = us(Decoding.PERMUTED) + costs.first_pass_us(shape.tokens * shape.k, Decoding.PERMUTED)
    return (
        Decoding.PERMUTED if staged_us * costs.LAUNCH_HANDICAP < us(Decoding.IN_ORDER) else Decoding.IN_ORDER
    )


def gains_by_permuted_outputs(slots: int, experts: int) -> bool:
    """They are stored less densely, and the widest tiles hardly wait for their decoding."""
    return slots <= _MOST_PERMUTED_OUTPUTS * experts


def blocks(most_tiles: int, gpu: Capacity) -> int:
    waves = ceil_div(most_tiles, MOST_ROUNDS * gpu.multiprocessors)
    return min(most_tiles, waves * gpu.multiprocessors)


def suits_slot_gemv(tokens: int, top_k: int, experts: int, gpu: Capacity) -> bool:
    slots = tokens * top_k
    if slots > gpu.multiprocessors:
        return False
    even_share = _chosen_experts(experts, tokens, top_k) / gpu.multiprocessors
    return tokens == 1 or 1 / (gpu.multiprocessors // slots) <= _MOST_SLOT_WORK * even_share


def choose_for_slots(shape: Shape, gpu: Capacity) -> GemvConfig | None:
    """Each slot is a batch entry of one token."""
    candidates = gemv_config.gemv_candidates(shape, gpu)
    return min(candidates, key=lambda each: costs.predicted_us(shape, each, gpu), default=None)


def _chosen_experts(experts: int, tokens: int, top_k: int) -> float:
    """How many are expected to get a token."""
    return experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)
