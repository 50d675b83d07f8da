"""Chooses a kernel and its tiles: pure functions of a product's shape and the GPU's facts.

Constants were measured on an H100 80GB HBM3.
"""

from dataclasses import dataclass
from enum import IntEnum

from ...runtime.device import GpuFacts

SHARED_BYTES_PER_SM = 228 * 1024
_RESERVED_SHARED_BYTES = 1024  # by the system, for each block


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


@dataclass(frozen=True)
class Shape:
    batches: int
    tokens: int  # staged ones, so twice the real ones if they are split
    rows: int
    k: int
    projections: int = 1


@dataclass(frozen=True)
class GemvConfig:
    token_tiles: int
    warps: int
    depth: int
    trigger: int
    blocks_per_batch: int
    most_tiles: int
    prefetch_steps: int
    shared_bytes: int


@dataclass(frozen=True)
class GemmTile:
    tokens: int
    warpgroups: int
    row_tiles: int
    step_k: int
    stages: int
    blocks_per_sm: int

    @property
    def lines(self) -> int:
        return 64 * self.warpgroups * self.row_tiles

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def shared_bytes(self) -> int:
        """Mirrors kernels/gemm_tile.cuh."""
        stage = self.step_k * (16 * self.tokens + 5 * self.lines) // 8
        sums = 4 * self.tokens * (self.lines + 4)
        return max(self.stages * stage, sums) + 8 * self.lines + 16 * self.stages

    def count(self, shape: Shape) -> int:
        row_tiles = ceil_div(shape.rows, self.lines // shape.projections)
        return shape.batches * ceil_div(shape.tokens, self.tokens) * row_tiles


@dataclass(frozen=True)
class GemmConfig:
    tile: GemmTile
    split: int
    prefetch_steps: int


GEMM_TILES = (
    GemmTile(tokens=16, warpgroups=2, row_tiles=1, step_k=256, stages=3, blocks_per_sm=2),
    GemmTile(tokens=32, warpgroups=2, row_tiles=1, step_k=128, stages=6, blocks_per_sm=2),
    GemmTile(tokens=64, warpgroups=2, row_tiles=1, step_k=128, stages=6, blocks_per_sm=1),
    GemmTile(tokens=128, warpgroups=2, row_tiles=1, step_k=128, stages=5, blocks_per_sm=1),
    GemmTile(tokens=128, warpgroups=2, row_tiles=2, step_k=128, stages=4, blocks_per_sm=1),
)
GEMV_TOKEN_TILES = (1, 2, 4)
MAX_SPLIT = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def shared_budget(blocks_per_sm: int) -> int:
    return SHARED_BYTES_PER_SM // blocks_per_sm - _RESERVED_SHARED_BYTES


def gemv_shared_bytes(shape: Shape, warps: int, most_tiles: int, depth: int = 2) -> int:
    """Mirrors kernels/gemv.cu: rings, staged tokens, partial sums, row terms and token scales."""
    staged = shape.tokens * (512 * ceil_div(shape.k, 256) + 64) + warps * depth * 2304
    return staged + 64 * shape.tokens * (most_tiles + warps) + 128 * most_tiles + 4 * shape.tokens


def gemv_warps(token_tiles: int, source: TokenSource) -> int:
    """Fewer warps have more registers each."""
    return 8 if token_tiles > 2 or source is TokenSource.QUANTIZE_MXFP4 else 16


def choose_gemv(shape: Shape, source: TokenSource, gpu: GpuFacts) -> GemvConfig | None:
    token_tiles = next((tiles for tiles in GEMV_TOKEN_TILES if shape.tokens <= 8 * tiles), None)
    if token_tiles is None or (token_tiles > 1 and shape.tokens * shape.k > 32768):
        return None
    warps = gemv_warps(token_tiles, source)
    tiles = ceil_div(shape.rows * shape.projections, 16)
    blocks = min(tiles, max(1, gpu.multiprocessors // shape.batches))
    if gemv_shared_bytes(shape, warps, 1) > shared_budget(2):
        return None
    while gemv_shared_bytes(shape, warps, ceil_div(tiles, blocks)) > shared_budget(2):
        blocks = min(tiles, 2 * blocks)
    most_tiles = ceil_div(tiles, blocks)
    return GemvConfig(token_tiles, warps, 2, -1, blocks, most_tiles, 4, gemv_shared_bytes(shape, warps, most_tiles))


def choose_gemm(shape: Shape, gpu: GpuFacts) -> GemmConfig:
    def cost(c: GemmConfig) -> float:
        t = c.tile
        waves = ceil_div(t.count(shape) * c.split, gpu.multiprocessors if c.split < 3 else 120)
        steps = ceil_div(ceil_div(shape.k, t.step_k), c.split)
        return waves * (steps * t.step_k * t.lines / 1024 * max(45, t.tokens / 2) + 3000 + 1500 * (c.split > 1))

    return min(
        (GemmConfig(t, s, 4) for t in GEMM_TILES for s in range(1, min(MAX_SPLIT, ceil_div(shape.k, t.step_k)) + 1)),
        key=cost,
    )
