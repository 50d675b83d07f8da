"""The GEMMs' tiles, and the choice among them, which is a pure function of the shape and the GPU's facts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...runtime.device import SM_100_FAMILY, SM_120_FAMILY, GpuFacts
from ..common.counting import ceil_div, m_bucket, max_m_tiles

# The tensor cores' accumulators are promoted after so many columns (see kernels/decoding_gemm.py). It suits
# Ampere, which loses up to 1.25 * 2^-24 of the running sum for each column, twice as much as Hopper.
PROMOTE_K = 1536
# From this M on, decoding each weight only once should repay writing it out. That is an estimate, for every
# chip. A panel then takes at most eight times the bytes of the activations.
PANEL_MIN_M = 512
# Up to this M, mfma_gemm quantizes the activations itself. That is an estimate for MI355X.
FUSED_QUANTIZE_MAX_M = 32

_MAX_PANEL_ROWS = 4096
_MAX_SPLIT_K = 16
_MAX_PARTIALS_RATIO = 8  # Split-K's partials may take so many times the bytes of a 16-bit x and output.
_L2_RESIDENT_M = 1024  # So many rows of x stay in L2 while all the weights pass by.

# The cost model. These constants, and `step_us` of the portable tiles for NVIDIA's chips, are fitted on an
# H100 (docs/triton.md). For the other tiles, `step_us` is estimated from counts of instructions and bytes.
_LAUNCH_US = 1.0
_PARTIAL_BYTE_US = 6e-5
_PROLOGUE_STEPS = 1.4  # A program's fixed costs are worth so many steps.
_IDLE_PROGRAM_COST = 0.3  # Each program that an SM's last wave lacks still costs this share of one.


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int  # It counts rows of weights, so in a gated GEMM each projection gets half.
    block_k: int
    warps: int
    stages: int
    step_us: float  # A busy SM takes so long for one step of one program.
    occupancy: int = 1  # It takes so many resident programs to keep an SM busy.
    aligned_out: bool = False  # If set, the tile needs output rows in whole, aligned runs of 16 bytes.
    # This is set if the tile lacks the registers to promote its accumulators, and for float32 outputs. It is
    # then accurate enough only up to this K (docs/numerics.md).
    max_unpromoted_k: int | None = None

    @property
    def registers(self) -> int:
        """The most registers that a thread may have, if `occupancy` programs are to fit an NVIDIA SM."""
        return min(65536 // (32 * self.warps * self.occupancy) // 8 * 8, 255)


class Shape(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    projections: int = 1
    aligned_out: bool = True
    float32_out: bool = False
    groups: int = 0  # This is 0 unless the GEMM is grouped, and then `batches` is 1.


class Config(NamedTuple):
    tile: Tile
    split_k: int
    max_panel_rows: int = _MAX_PANEL_ROWS  # Only panel_gemm uses it.

    @property
    def group_size_m(self) -> int:
        return _L2_RESIDENT_M // self.tile.block_m

    def programs(self, shape: Shape) -> int:
        """The size of the grid. In a grouped GEMM, the rows past the last offset count as one more group."""
        m_tiles = max_m_tiles(shape.m, shape.groups + 1, self.tile.block_m)
        return shape.batches * m_tiles * self._n_tiles(shape) * self.split_k

    def busy_programs(self, shape: Shape) -> int:
        """The programs that are expected to find work. Each group's last tile counts as half empty."""
        if not shape.groups:
            return self.programs(shape)
        groups = min(shape.groups, shape.m)
        return max(groups, ceil_div(shape.m, self.tile.block_m) + groups // 2) * self._n_tiles(shape)

    def steps(self, shape: Shape) -> int:
        """The most steps that a program takes along K."""
        return ceil_div(ceil_div(shape.k, self.tile.block_k), self.split_k)

    def panel_n(self, shape: Shape) -> int:
        """The columns of the output in a panel. Whole tiles are shared evenly among the fewest panels."""
        tiles = self._n_tiles(shape)
        panels = ceil_div(tiles, self.max_panel_rows // self.tile.block_n)
        return ceil_div(tiles, panels) * self.tile.block_n // shape.projections

    def partial_bytes(self, shape: Shape) -> int:
        """The size of split-K's workspace."""
        accumulators = shape.batches * shape.projections * shape.m * shape.n
        return 4 * self.split_k * accumulators if self.split_k > 1 else 0

    def _n_tiles(self, shape: Shape) -> int:
        return ceil_div(shape.n * shape.projections, self.tile.block_n)


# The tensor cores of these chips read operands from shared memory, which leaves registers for other tiles.
_SHARED_MEMORY_MMA = "sm_90", *SM_100_FAMILY

# The tiles of decoding_gemm. The first is slow, but takes misaligned codes.
GENERAL_TILE = Tile(16, 64, 32, warps=4, stages=1, step_us=0.4, occupancy=3)
_SMALL_M_TILES = (
    Tile(8, 64, 128, warps=4, stages=3, step_us=0.285, occupancy=4),
    Tile(16, 64, 128, warps=4, stages=3, step_us=0.327, occupancy=4),
)
_MMA_SYNC_TILES = (
    Tile(32, 128, 64, warps=4, stages=3, step_us=0.484, occupancy=2),
    Tile(64, 64, 64, warps=4, stages=3, step_us=0.344, occupancy=3),
    Tile(128, 64, 64, warps=4, stages=3, step_us=0.699, occupancy=2, aligned_out=True),
)
_SHARED_MEMORY_MMA_TILES = (
    Tile(32, 64, 128, warps=4, stages=3, step_us=0.403, occupancy=3),
    Tile(64, 64, 64, warps=4, stages=4, step_us=0.283, occupancy=3),
    Tile(128, 64, 64, warps=4, stages=3, step_us=0.43, occupancy=2, aligned_out=True),
)
# With mma.sync, the three terms of float32 activations lie in registers, so longer steps would spill.
_MMA_SYNC_FLOAT32_TILES = (
    Tile(16, 64, 64, warps=4, stages=3, step_us=0.42, occupancy=3),
    Tile(32, 128, 32, warps=8, stages=3, step_us=0.55),
)
_SHARED_MEMORY_MMA_FLOAT32_TILES = (
    Tile(16, 64, 128, warps=4, stages=3, step_us=0.76, occupancy=2),
    Tile(32, 128, 64, warps=8, stages=3, step_us=0.98),
    Tile(64, 128, 64, warps=8, stages=3, step_us=1.41),
)
_AMD_TILES = (
    Tile(16, 64, 128, warps=4, stages=3, step_us=0.34, occupancy=3),
    Tile(32, 128, 64, warps=4, stages=3, step_us=0.36, occupancy=2),
    Tile(64, 128, 64, warps=8, stages=3, step_us=0.42),
    Tile(128, 128, 64, warps=8, stages=3, step_us=0.55, aligned_out=True),
)

# The tiles of panel_gemm.
_PANEL_TILE = Tile(128, 128, 64, warps=8, stages=3, step_us=0.856, aligned_out=True)
_MMA_SYNC_PANEL_TILE = Tile(
    128, 128, 64, warps=4, stages=3, step_us=0.644, occupancy=2, aligned_out=True, max_unpromoted_k=8192
)
_SHARED_MEMORY_MMA_PANEL_TILES = (
    Tile(128, 128, 64, warps=8, stages=4, step_us=0.548, aligned_out=True),
    Tile(128, 256, 64, warps=8, stages=3, step_us=0.87, aligned_out=True, max_unpromoted_k=16384),
)

# The tiles of blackwell_gemm and mfma_gemm, by BLOCK_M and BLOCK_N.
_TCGEN05_TILES = {
    (128, 64): Tile(128, 64, 256, warps=4, stages=4, step_us=0.36, aligned_out=True),
    (128, 128): Tile(128, 128, 256, warps=8, stages=4, step_us=0.48, aligned_out=True),
    (128, 256): Tile(128, 256, 256, warps=8, stages=4, step_us=0.72, aligned_out=True),
}
_SM_120_TILES = {
    (32, 128): Tile(32, 128, 256, warps=4, stages=3, step_us=0.6, aligned_out=True),
    (128, 64): Tile(128, 64, 128, warps=4, stages=4, step_us=0.45, aligned_out=True),
    (128, 128): Tile(128, 128, 128, warps=8, stages=4, step_us=0.6, aligned_out=True),
}
_MFMA_TILES = {
    (16, 64): Tile(16, 64, 256, warps=4, stages=2, step_us=0.25, occupancy=2),
    (32, 64): Tile(32, 64, 256, warps=4, stages=2, step_us=0.3, occupancy=2),
    (64, 128): Tile(64, 128, 256, warps=4, stages=2, step_us=0.5),
    (128, 256): Tile(128, 256, 256, warps=8, stages=2, step_us=0.95, aligned_out=True),
}


def decoding_tiles(gpu: GpuFacts, two_dots: bool) -> tuple[Tile, ...]:
    """`two_dots` is for float16 activations with MXFP4 weights, which take the registers of twice the M."""
    larger = _SHARED_MEMORY_MMA_TILES if gpu.architecture in _SHARED_MEMORY_MMA else _MMA_SYNC_TILES
    tiles = _AMD_TILES if gpu.is_amd else (*_SMALL_M_TILES, *larger)
    up_to_64 = tuple(tile for tile in tiles if tile.block_m <= 64)
    if two_dots:
        return tuple(replace(tile, occupancy=tile.occupancy - (tile.occupancy > 2)) for tile in up_to_64)
    # The next two exceptions keep Triton 3.9 from spilling registers.
    if gpu.architecture == "sm_80":
        return up_to_64
    if gpu.architecture in SM_100_FAMILY:
        return tuple(replace(tile, occupancy=2) if tile.block_m == 64 else tile for tile in tiles)
    return tiles


def float32_tiles(gpu: GpuFacts) -> tuple[Tile, ...]:
    if gpu.is_amd:
        return _AMD_TILES[:1]
    if gpu.architecture in _SHARED_MEMORY_MMA:
        return _SHARED_MEMORY_MMA_FLOAT32_TILES
    return _MMA_SYNC_FLOAT32_TILES


def grouped_decoding_tiles(gpu: GpuFacts, two_dots: bool) -> tuple[Tile, ...]:
    # With mma.sync, a tile of 128 rows is no quicker than two of 64.
    sizes = (16, 64, 128) if gpu.is_amd or gpu.architecture in _SHARED_MEMORY_MMA else (16, 64)
    smallest, *larger = (tile for tile in decoding_tiles(gpu, two_dots) if tile.block_m in sizes)
    if gpu.architecture in SM_100_FAMILY:
        smallest = replace(smallest, occupancy=3)  # With four programs on an SM, it would spill registers.
    return smallest, *larger


def panel_tiles(gpu: GpuFacts) -> tuple[Tile, ...]:
    if gpu.is_amd:
        return (replace(_PANEL_TILE, stages=2),)  # More stages would not fit 64 KiB of shared memory.
    if gpu.architecture in _SHARED_MEMORY_MMA:
        return _SHARED_MEMORY_MMA_PANEL_TILES
    return _PANEL_TILE, _MMA_SYNC_PANEL_TILE


def native_tiles(gpu: GpuFacts) -> tuple[Tile, ...]:
    return tuple(_native_tiles(gpu).values())


def grouped_native_tiles(gpu: GpuFacts, gated: bool) -> tuple[Tile, ...]:
    if gpu.is_amd:
        # With Triton 3.9, the largest tile would spill registers.
        return _MFMA_TILES[32, 64], _MFMA_TILES[64, 128]
    # TMA can fetch the weights' scales only in tiles of 128 rows.
    if gpu.architecture in SM_120_FAMILY:
        return _SM_120_TILES[32, 128], _SM_120_TILES[128, 128]
    return (_TCGEN05_TILES[128, 256 if gated else 128],)


def list_tile(gpu: GpuFacts, native: bool) -> Tile:
    """The one tile that serves every entry of a list of GEMMs."""
    if native:
        return _native_tiles(gpu)[128, 128]  # The scales of both operands come in tiles of 128 rows.
    (tile,) = (tile for tile in decoding_tiles(gpu, two_dots=False) if tile.block_m == 64)
    # With three programs on an SM, a long list spills registers. On sm_80 any list does, from Triton 3.8 on.
    return replace(tile, occupancy=2) if gpu.architecture in ("sm_80", "sm_90") else tile


def _native_tiles(gpu: GpuFacts) -> dict[tuple[int, int], Tile]:
    if gpu.is_amd:
        return _MFMA_TILES
    return _SM_120_TILES if gpu.architecture in SM_120_FAMILY else _TCGEN05_TILES


def choose(tiles: Iterable[Tile], shape: Shape, gpu: GpuFacts, max_split_k: int = _MAX_SPLIT_K) -> Config:
    """Returns the tile and the split-K that the cost model predicts to be quickest."""
    shape = shape._replace(m=m_bucket(shape.m)[-1])
    max_split_k = 1 if shape.groups else max_split_k
    configs = (
        Config(tile, split_k)
        for tile in tiles
        for split_k in range(1, min(max_split_k, ceil_div(shape.k, tile.block_k)) + 1)
    )
    return min((c for c in configs if _is_allowed(c, shape)), key=lambda c: _predicted_us(c, shape, gpu))


def choose_for_panels(shape: Shape, gpu: GpuFacts) -> Config:
    """Each panel is a launch of its own, so the tiles of a single panel must fill the GPU."""
    panel = shape._replace(n=min(shape.n, _MAX_PANEL_ROWS // shape.projections))
    return choose(panel_tiles(gpu), panel, gpu, max_split_k=1)


def _is_allowed(config: Config, shape: Shape) -> bool:
    tile = config.tile
    if tile.aligned_out and not shape.aligned_out:
        return False
    if tile.max_unpromoted_k is not None and (
        shape.float32_out or config.steps(shape) * tile.block_k > tile.max_unpromoted_k
    ):
        return False
    x_and_out_bytes = 2 * shape.batches * shape.m * (shape.k + shape.n)
    return config.partial_bytes(shape) <= _MAX_PARTIALS_RATIO * x_and_out_bytes


def _predicted_us(config: Config, shape: Shape, gpu: GpuFacts) -> float:
    """Predicts the time of the busiest SM, and adds that of split-K's reduction."""
    programs = ceil_div(config.busy_programs(shape), gpu.multiprocessors)
    idle = -programs % config.tile.occupancy
    load = programs + idle * _IDLE_PROGRAM_COST
    gemm_us = load * (config.steps(shape) + _PROLOGUE_STEPS) * config.tile.step_us
    if config.split_k == 1:
        return gemm_us
    reduce_us = _LAUNCH_US + config.partial_bytes(shape) / gpu.multiprocessors * _PARTIAL_BYTE_US
    return gemm_us + reduce_us
