"""Chooses a kernel and its tiles: pure functions of a product's shape and the GPU's capacity.

The cost models predict microseconds. Their constants are least-squares fits to a sweep of layer shapes, token
counts, tiles and splits on an H100 80GB HBM3.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

MAX_SPLIT = 8

# Tensor cores lose up to 1.25 * 2^-25 of the running sum for each column, so this many stay within the
# numerical contract's 2^-13 on any data. The widest tiles have no registers to sum in runs of it. They may
# take more columns if the output has 16 bits, whose own share of the bound is larger (docs/numerics.md).
ACCURATE_RUN_K = 3072
_LONGEST_RUN_K = 16384


class TokenSource(IntEnum):
    """How tokens become 16-bit operands; see kernels/tokens.cuh."""

    COPY_BFLOAT16 = 0
    COPY_FLOAT16 = 1
    SPLIT_FLOAT16 = 2
    EXPAND_FP4 = 3
    QUANTIZE_MXFP4 = 4

    @property
    def parts(self) -> int:
        return 2 if self is TokenSource.SPLIT_FLOAT16 else 1

    @property
    def copies(self) -> bool:
        return self in (TokenSource.COPY_BFLOAT16, TokenSource.COPY_FLOAT16)


@dataclass(frozen=True)
class Shape:
    batches: int
    tokens: int  # staged ones, so twice the real ones if they are split
    rows: int
    k: int
    projections: int = 1
    float32_out: bool = False


@dataclass(frozen=True)
class Capacity:
    multiprocessors: int
    # By (blocks to an SM, blocks to a cluster). A cluster must fit one group of SMs, so some SMs stay idle.
    resident_blocks: Mapping[tuple[int, int], int]


@dataclass(frozen=True)
class GemvTile:
    token_tiles: int  # of 8 tokens
    warps: int = 8
    depth: int = 2


@dataclass(frozen=True)
class GemvConfig:
    tile: GemvTile
    blocks_per_batch: int
    most_tiles: int
    brief: bool
    shared_bytes: int


@dataclass(frozen=True)
class GemmTile:
    tokens: int
    warpgroups: int  # of 64 weight rows
    step_k: int
    stages: int
    blocks_per_sm: int
    us_per_1000_k: float = 0.0  # the cost model's

    @property
    def lines(self) -> int:
        return 64 * self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def sums_in_runs(self) -> bool:
        """Whether its threads have registers for two sets of sums."""
        return self.tokens <= 128 and self.warpgroups <= 2

    @property
    def shared_bytes(self) -> int:
        """Tokens, codes and multipliers for each stage, and the barriers. The kernel asserts it."""
        stage = self.step_k * (16 * self.tokens + 5 * self.lines) // 8
        return self.stages * (stage + 16) + 8

    def count(self, shape: Shape) -> int:
        row_tiles = ceil_div(shape.rows, self.lines // shape.projections)
        return shape.batches * ceil_div(shape.tokens, self.tokens) * row_tiles


@dataclass(frozen=True)
class GemmConfig:
    tile: GemmTile
    split: int

    def block_k(self, k: int) -> int:
        """The most columns that one block takes."""
        return ceil_div(ceil_div(k, self.tile.step_k), self.split) * self.tile.step_k


GEMV_TILES = (GemvTile(token_tiles=1), GemvTile(token_tiles=2))
GEMM_TILES = (
    GemmTile(tokens=16, warpgroups=1, step_k=256, stages=5, blocks_per_sm=2, us_per_1000_k=1.66),
    GemmTile(tokens=32, warpgroups=1, step_k=256, stages=4, blocks_per_sm=2, us_per_1000_k=1.75),
    GemmTile(tokens=64, warpgroups=1, step_k=128, stages=5, blocks_per_sm=2, us_per_1000_k=2.12),
    GemmTile(tokens=96, warpgroups=2, step_k=128, stages=6, blocks_per_sm=1, us_per_1000_k=4.84),
    GemmTile(tokens=128, warpgroups=1, step_k=128, stages=3, blocks_per_sm=2, us_per_1000_k=2.97),
    GemmTile(tokens=128, warpgroups=2, step_k=128, stages=5, blocks_per_sm=1, us_per_1000_k=5.42),
    GemmTile(tokens=128, warpgroups=3, step_k=128, stages=4, blocks_per_sm=1, us_per_1000_k=7.62),
    GemmTile(tokens=192, warpgroups=2, step_k=128, stages=3, blocks_per_sm=1, us_per_1000_k=6.69),
    GemmTile(tokens=256, warpgroups=2, step_k=128, stages=3, blocks_per_sm=1, us_per_1000_k=8.55),
)

_ALWAYS_GEMV_TOKENS = 4  # the models are least sure where the two are closest, and one kernel compiles sooner
_BRIEF_GEMV_K = 16384  # of all a block's tiles together
_STAGING_LAUNCH_US = 1.5


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def shared_budget(blocks_per_sm: int) -> int:
    """A Hopper SM has 228 KiB, and the system takes one for each block."""
    return (228 // blocks_per_sm - 1) * 1024


def choose(shape: Shape, source: TokenSource, slot_bytes: int, gpu: Capacity) -> GemvConfig | GemmConfig:
    gemv = configure_gemv(shape, slot_bytes, gpu)
    if gemv is not None and shape.tokens <= _ALWAYS_GEMV_TOKENS:
        return gemv
    gemm = choose_gemm(shape, gpu)
    staging_us = 0 if source.copies else _STAGING_LAUNCH_US
    if gemv is not None and gemv_us(shape, source, gemv, gpu) <= gemm_us(shape, gemm, gpu) + staging_us:
        return gemv
    return gemm


def choose_gemm(shape: Shape, gpu: Capacity) -> GemmConfig:
    return min(gemm_candidates(shape), key=lambda config: gemm_us(shape, config, gpu))


def configure_gemv(shape: Shape, slot_bytes: int, gpu: Capacity) -> GemvConfig | None:
    """None if the tokens do not fit. `slot_bytes` is the size of one step in a warp's ring."""
    tile = next((tile for tile in GEMV_TILES if shape.tokens <= 8 * tile.token_tiles), None)
    if tile is None:
        return None
    # The layout of kernels/gemv.cu: rings, staged tokens, then a partial sum for each warp and tile.
    partial_bytes = 64 * shape.tokens
    token_bytes = shape.tokens * (512 * ceil_div(shape.k, 256) + 64)
    fixed_bytes = tile.warps * (tile.depth * slot_bytes + partial_bytes) + token_bytes
    room = (shared_budget(1) - fixed_bytes) // partial_bytes
    if room < 1:
        return None
    tiles = ceil_div(shape.rows * shape.projections, 16)
    blocks_in_wave = max(1, gpu.multiprocessors // shape.batches)
    blocks = min(tiles, blocks_in_wave * ceil_div(tiles, room * blocks_in_wave))
    most_tiles = ceil_div(tiles, blocks)
    brief = most_tiles * shape.k <= _BRIEF_GEMV_K
    return GemvConfig(tile, blocks, most_tiles, brief, fixed_bytes + most_tiles * partial_bytes)


def gemm_candidates(shape: Shape) -> list[GemmConfig]:
    """Those that give every block of a cluster a step of its own, and are accurate enough."""
    longest_run = ACCURATE_RUN_K if shape.float32_out else _LONGEST_RUN_K
    configs = (
        GemmConfig(tile, split)
        for tile in GEMM_TILES
        for split in range(1, min(MAX_SPLIT, ceil_div(shape.k, tile.step_k)) + 1)
    )
    return [
        config for config in configs if config.tile.sums_in_runs or config.block_k(shape.k) <= longest_run
    ]


def gemv_us(shape: Shape, source: TokenSource, config: GemvConfig, gpu: Capacity) -> float:
    waves = ceil_div(shape.batches * config.blocks_per_batch, gpu.multiprocessors)
    staging = shape.tokens * shape.k * (1.5e-4 if source is TokenSource.QUANTIZE_MXFP4 else 5.2e-5)
    multiplying = config.most_tiles * shape.k * 3.1e-4 * (1 + 0.04 * shape.tokens)
    return 2.4 + waves * (staging + multiplying)


def gemm_us(shape: Shape, config: GemmConfig, gpu: Capacity) -> float:
    tile, split = config.tile, config.split
    blocks, resident = tile.count(shape) * split, gpu.resident_blocks[tile.blocks_per_sm, split]
    if resident == 0 or (split > 2 and blocks > resident):  # a second wave of large clusters never pays
        return float("inf")
    load = blocks / gpu.multiprocessors  # L2 and the power budget are shared, so all blocks slow each
    in_turn: float = ceil_div(blocks * tile.blocks_per_sm, resident)  # on the busiest SM
    if tile.blocks_per_sm == 2:
        in_turn = max(in_turn, 1.75)  # a lone warpgroup cannot keep its SM busy
    sums = tile.tokens * tile.lines
    multiplying = config.block_k(shape.k) * tile.us_per_1000_k / 1000 * (in_turn + 0.16 * load)
    storing = in_turn * sums * 9.1e-5
    reducing = 0.53 * ceil_div(blocks, resident) + 0.14 * split + load * sums * (1 - 1 / split) * 2.3e-4
    return 1.0 + multiplying + storing + (reducing if split > 1 else 0)
