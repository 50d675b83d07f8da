"""Lists the ways to run a matmul on gemv. kernels/gemv/gemv.cu and scheduler.cuh explain the terms."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...common.counting import ceil_div
from .config import Capacity, Shape, workspace_is_modest

GEMV_BLOCK_K = 256
GEMV_WARPS = 8
GEMV_STAGES = 2, 3  # A warp's ring usually has the first number of stages.
GEMV_MAX_M = 32
_MAX_SPLIT_K_WITHOUT_CLUSTERS = 16
_MAX_SHORT_WARP_STEPS = 16
_MIN_LONG_WARP_STEPS = 24


@dataclass(frozen=True)
class GemvConfig:
    """One way to run a matmul on gemv."""

    block_m: int
    n_clusters: int
    split_k: int
    ctas: int
    max_tiles: int  # the most that one cluster has
    k_tiles: int  # in one CTA's part of K
    streams_x: bool
    is_short: bool
    stages: int
    shared_bytes: int
    workspace_bytes: int = 0  # for kernels/gemv/split_k.cuh

    @property
    def m_tiles(self) -> int:
        return ceil_div(self.block_m, 8)

    @property
    def warp_steps(self) -> int:
        """The steps of the busiest warp."""
        if self.streams_x:
            return self.max_tiles * ceil_div(self.k_tiles, GEMV_WARPS)
        return ceil_div(self.max_tiles * self.k_tiles, GEMV_WARPS)


def gemv_candidates(shape: Shape, gpu: Capacity) -> Iterator[GemvConfig]:
    if gpu.is_hopper:
        block_ms = [8, 16]
        max_split_k = 2 if gpu.resident_blocks[2] else 1
    else:
        block_ms = [2, 4, 8, 16]
        max_split_k = _MAX_SPLIT_K_WITHOUT_CLUSTERS
    k_tiles = ceil_div(shape.k, GEMV_BLOCK_K)
    # These are the splits that leave no CTA without columns.
    splits = sorted({ceil_div(k_tiles, ceil_div(k_tiles, parts)) for parts in range(1, max_split_k + 1)})
    for m_blocks in sorted({ceil_div(shape.m, block_m) for block_m in block_ms}):
        for split_k in splits:
            for streams_x in (False, True) if shape.can_stream_x else (False,):
                config = configure_gemv(shape, gpu, m_blocks, split_k, streams_x)
                if config and workspace_is_modest(shape, config.workspace_bytes):
                    yield config


def configure_gemv(
    shape: Shape, gpu: Capacity, m_blocks: int, split_k: int, streams_x: bool
) -> GemvConfig | None:
    """Returns None if gemv cannot take the scales, or if the activations do not fit shared memory."""
    if shape.gemv_stage_bytes is None:
        return None
    block_m = ceil_div(shape.m, m_blocks)
    k_tiles = ceil_div(shape.k, GEMV_BLOCK_K * split_k)
    cluster = split_k if gpu.is_hopper else 1

    # The shared memory that kernels/gemv/gemv.cu draws has a fixed part, and a part for each tile.
    stages, more_stages = GEMV_STAGES
    ring_bytes = GEMV_WARPS * stages * shape.gemv_stage_bytes
    x_bytes = 2 * GEMV_BLOCK_K * block_m * (GEMV_WARPS if streams_x else k_tiles)
    partial_bytes = 256 * ceil_div(block_m, 4)
    partials_per_tile = GEMV_WARPS if streams_x else 1
    fixed_bytes = ring_bytes + x_bytes + (GEMV_WARPS - partials_per_tile) * partial_bytes + 8
    tile_bytes = (partials_per_tile + cluster - 1) * partial_bytes + 16
    fitting_tiles = (gpu.shared_budget(1) - fixed_bytes) // tile_bytes
    if fitting_tiles < 1:
        return None

    # The grid is the fewest whole waves in which each cluster's tiles fit.
    tiles = ceil_div(shape.n * shape.projections, 16)
    all_m_blocks = shape.batches * ceil_div(shape.m, block_m)
    clusters_in_wave = max(1, gpu.resident_blocks[cluster] // split_k // all_m_blocks)
    n_clusters = min(tiles, clusters_in_wave * ceil_div(tiles, fitting_tiles * clusters_in_wave))
    max_tiles = ceil_div(tiles, n_clusters)
    ctas = all_m_blocks * n_clusters * split_k
    cta_steps = max_tiles * k_tiles
    shared_bytes = fixed_bytes + max_tiles * tile_bytes

    # A deeper ring streams faster but starts slower, and it must leave half the SM for the next kernel.
    deeper_bytes = shared_bytes + GEMV_WARPS * (more_stages - stages) * shape.gemv_stage_bytes
    is_long = cta_steps >= _MIN_LONG_WARP_STEPS * GEMV_WARPS
    if is_long and block_m <= 8 and not streams_x and deeper_bytes <= gpu.shared_budget(2):
        stages = more_stages
        shared_bytes = deeper_bytes

    # Two CTAs of a kernel that starts early can land on the same SM, if this kernel leaves an SM empty or if
    # an SM has room for three. So only a full grid uses the early start, and three CTAs never fit.
    is_short = ctas == gpu.multiprocessors and cta_steps <= _MAX_SHORT_WARP_STEPS * GEMV_WARPS
    shared_bytes = max(shared_bytes, gpu.shared_budget(3) + 1024)

    accumulators = shape.batches * shape.projections * shape.m * shape.n
    return GemvConfig(
        block_m=block_m,
        n_clusters=n_clusters,
        split_k=split_k,
        ctas=ctas,
        max_tiles=max_tiles,
        k_tiles=k_tiles,
        streams_x=streams_x,
        is_short=is_short,
        stages=stages,
        shared_bytes=shared_bytes,
        workspace_bytes=4 * split_k * accumulators if split_k > cluster else 0,
    )
