"""The ways to run a product on gemv: pure functions of its shape and the GPU's capacity."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...common.counting import ceil_div
from .config import Capacity, Shape, is_modest

GEMV_STEP_K, GEMV_WARPS, GEMV_DEPTHS = 256, 8, (2, 3)
GEMV_MOST_TOKENS, _GEMV_MOST_SPLITS = 32, 16
_BRIEF_WARP_STEPS, _LONG_WARP_STEPS = 16, 24


@dataclass(frozen=True)
class GemvConfig:
    """The terms are those of kernels/gemv_schedule.cuh."""

    group_tokens: int
    team_clusters: int
    split: int
    blocks: int
    most_tiles: int  # of a cluster
    steps: int  # of one tile in one block
    streams_tokens: bool
    brief: bool
    depth: int  # of a warp's ring
    shared_bytes: int
    partial_bytes: int = 0  # for kernels/gemv_sum.cuh

    @property
    def token_tiles(self) -> int:
        return ceil_div(self.group_tokens, 8)

    @property
    def warp_steps(self) -> int:
        if self.streams_tokens:
            return self.most_tiles * ceil_div(self.steps, GEMV_WARPS)
        return ceil_div(self.most_tiles * self.steps, GEMV_WARPS)


def gemv_candidates(shape: Shape, gpu: Capacity) -> Iterator[GemvConfig]:
    if gpu.is_hopper:
        group_sizes, most_splits = [8, 16], 2 if gpu.resident_blocks[2] else 1
    else:
        group_sizes, most_splits = [2, 4, 8, 16], _GEMV_MOST_SPLITS
    steps = ceil_div(shape.k, GEMV_STEP_K)
    for groups in sorted({ceil_div(shape.tokens, most) for most in group_sizes}):
        # These splits leave no block without columns.
        for split in sorted({ceil_div(steps, ceil_div(steps, n)) for n in range(1, most_splits + 1)}):
            for streams_tokens in (False, True) if shape.streamable_tokens else (False,):
                gemv = configure_gemv(shape, gpu, groups, split, streams_tokens)
                if gemv and is_modest(shape, gemv.partial_bytes):
                    yield gemv


def configure_gemv(
    shape: Shape, gpu: Capacity, token_groups: int, split: int, streams_tokens: bool
) -> GemvConfig | None:
    """None if the tokens do not fit."""
    if shape.gemv_slot_bytes is None:
        return None
    tokens, steps = ceil_div(shape.tokens, token_groups), ceil_div(shape.k, GEMV_STEP_K * split)
    teams = shape.batches * ceil_div(shape.tokens, tokens)
    depth, deeper = GEMV_DEPTHS
    # The layout of kernels/gemv.cu: rings, tokens, then those of SumsMemory.
    sums_bytes = 256 * ceil_div(tokens, 4)
    cluster = split if gpu.is_hopper else 1
    held_steps, tile_places = (GEMV_WARPS, GEMV_WARPS) if streams_tokens else (steps, 1)
    fixed_bytes = GEMV_WARPS * depth * shape.gemv_slot_bytes + 512 * tokens * held_steps + 8
    fixed_bytes += (GEMV_WARPS - tile_places) * sums_bytes
    tile_bytes = (tile_places + cluster - 1) * sums_bytes + 16
    room = (gpu.shared_budget(1) - fixed_bytes) // tile_bytes
    if room < 1:
        return None
    tiles = ceil_div(shape.rows * shape.projections, 16)
    clusters_in_wave = max(1, gpu.resident_blocks[cluster] // split // teams)
    clusters = min(tiles, clusters_in_wave * ceil_div(tiles, room * clusters_in_wave))
    most_tiles, blocks = ceil_div(tiles, clusters), teams * clusters * split
    # Blocks that start early can pair up on one SM, if another SM is empty or has room for three.
    brief = blocks == gpu.multiprocessors and most_tiles * steps <= _BRIEF_WARP_STEPS * GEMV_WARPS
    shared_bytes = fixed_bytes + most_tiles * tile_bytes
    # A deeper ring streams faster but starts slower, and must not keep the next kernel out.
    more_bytes = GEMV_WARPS * (deeper - depth) * shape.gemv_slot_bytes
    long = most_tiles * steps >= _LONG_WARP_STEPS * GEMV_WARPS
    if long and tokens <= 8 and not streams_tokens and shared_bytes + more_bytes <= gpu.shared_budget(2):
        depth, shared_bytes = deeper, shared_bytes + more_bytes
    shared_bytes = max(shared_bytes, gpu.shared_budget(3) + 1024)
    sums = shape.batches * shape.projections * shape.tokens * shape.rows
    sizes = shared_bytes, 4 * split * sums if split > cluster else 0
    return GemvConfig(
        tokens, clusters, split, blocks, most_tiles, steps, streams_tokens, brief, depth, *sizes
    )
