"""Tiles, and the choice among them: pure functions of a product's shape and the GPU's facts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...runtime.device import SM_100_FAMILY, SM_120_FAMILY, GpuFacts
from ..common.counting import ceil_div, most_token_tiles

# Ampere's tensor cores lose up to 1.25 * 2^-24 of the running sum for each column, twice what Hopper's do.
RUN_K = 1536
_MOST_SPLITS = 16
_PARTIAL_SUMS_SHARE = 8  # the most that they may take, over the bytes of 16-bit tokens and outputs
_BAND_TOKENS = 1024  # so many stay in L2 while all rows pass
# From so many tokens, decoding each weight only once should repay writing it out: an estimate for every chip.
# A panel then takes at most eight times the tokens' bytes.
PANEL_TOKENS, _PANEL_LINES = 512, 4096
# These, and `step_us` for the portable tiles on NVIDIA's chips, are fitted on an H100 (docs/tuning.md).
# For the other tiles it is an estimate from counts of instructions and bytes.
_LAUNCH_US, _PARTIAL_BYTE_US = 1.0, 6e-5
_STARTING_STEPS = 1.4
_EMPTY_PLACE_SHARE = 0.3  # of a program's time, for each one that an SM's last wave lacks


@dataclass(frozen=True)
class Tile:
    tokens: int
    lines: int  # rows of weights, of both projections together
    step_k: int
    warps: int
    stages: int
    step_us: float  # of one busy multiprocessor
    resident: int = 1  # programs that it takes to keep one busy
    aligned_out: bool = False  # whether it needs output rows in whole, aligned runs of 16 bytes
    # If it lacks the registers for a second set of sums, and for float32 outputs: the most columns that it
    # may take (docs/numerics.md).
    one_run_k: int | None = None

    @property
    def registers(self) -> int:
        """Of a thread, such that `resident` programs fit an NVIDIA SM."""
        return min(65536 // (32 * self.warps * self.resident) // 8 * 8, 255)


class Shape(NamedTuple):
    batches: int
    tokens: int
    rows: int
    k: int
    projections: int = 1
    aligned_out: bool = True
    float32_out: bool = False
    groups: int = 0  # of a grouped product, which has one batch


class Config(NamedTuple):
    tile: Tile
    splits: int
    panel_lines: int = _PANEL_LINES  # the most, for a kernel that takes panels

    @property
    def band(self) -> int:
        return _BAND_TOKENS // self.tile.tokens

    def programs(self, shape: Shape) -> int:
        token_tiles = most_token_tiles(shape.tokens, shape.groups + 1, self.tile.tokens)
        return shape.batches * token_tiles * self._row_tiles(shape) * self.splits

    def busy_programs(self, shape: Shape) -> int:
        """Groups vary round their mean size, so the last tile of each is taken to be half empty."""
        if not shape.groups:
            return self.programs(shape)
        groups = min(shape.groups, shape.tokens)
        return max(groups, ceil_div(shape.tokens, self.tile.tokens) + groups // 2) * self._row_tiles(shape)

    def _row_tiles(self, shape: Shape) -> int:
        return ceil_div(shape.rows * shape.projections, self.tile.lines)

    def panel_rows(self, shape: Shape) -> int:
        """Whole tiles, shared evenly among the fewest panels."""
        tiles = self._row_tiles(shape)
        panels = ceil_div(tiles, self.panel_lines // self.tile.lines)
        return ceil_div(tiles, panels) * self.tile.lines // shape.projections

    def partial_bytes(self, shape: Shape) -> int:
        sums = shape.batches * shape.projections * shape.tokens * shape.rows
        return 4 * self.splits * sums if self.splits > 1 else 0


# For float32 tokens and misaligned codes.
GENERAL_TILE = Tile(16, 64, 32, warps=4, stages=1, step_us=0.4, resident=3)
# Their tensor cores read operands from shared memory, which leaves registers for other tiles.
_ROOMY = "sm_90", *SM_100_FAMILY
_NARROW_TILES = (
    Tile(8, 64, 128, warps=4, stages=3, step_us=0.285, resident=4),
    Tile(16, 64, 128, warps=4, stages=3, step_us=0.327, resident=4),
)
_MMA_SYNC_TILES = (
    Tile(32, 128, 64, warps=4, stages=3, step_us=0.484, resident=2),
    Tile(64, 64, 64, warps=4, stages=3, step_us=0.344, resident=3),
    Tile(128, 64, 64, warps=4, stages=3, step_us=0.699, resident=2, aligned_out=True),
)
_ROOMY_TILES = (
    Tile(32, 64, 128, warps=4, stages=3, step_us=0.403, resident=3),
    Tile(64, 64, 64, warps=4, stages=4, step_us=0.283, resident=3),
    Tile(128, 64, 64, warps=4, stages=3, step_us=0.43, resident=2, aligned_out=True),
)
_AMD_TILES = (
    Tile(16, 64, 128, warps=4, stages=3, step_us=0.34, resident=3),
    Tile(32, 128, 64, warps=4, stages=3, step_us=0.36, resident=2),
    Tile(64, 128, 64, warps=8, stages=3, step_us=0.42),
    Tile(128, 128, 64, warps=8, stages=3, step_us=0.55, aligned_out=True),
)
_PANEL_TILE = Tile(128, 128, 64, warps=8, stages=3, step_us=0.856, aligned_out=True)
_MMA_SYNC_PANEL_TILE = Tile(
    128, 128, 64, warps=4, stages=3, step_us=0.644, resident=2, aligned_out=True, one_run_k=8192
)
_ROOMY_PANEL_TILES = (
    Tile(128, 128, 64, warps=8, stages=4, step_us=0.548, aligned_out=True),
    Tile(128, 256, 64, warps=8, stages=3, step_us=0.87, aligned_out=True, one_run_k=16384),
)
_TCGEN05_TILES = (
    Tile(128, 64, 256, warps=4, stages=4, step_us=0.36, aligned_out=True),
    Tile(128, 128, 256, warps=8, stages=4, step_us=0.48, aligned_out=True),
    Tile(128, 256, 256, warps=8, stages=4, step_us=0.72, aligned_out=True),
)
_SM_120_TILES = (
    Tile(32, 128, 256, warps=4, stages=3, step_us=0.6, aligned_out=True),
    Tile(128, 64, 128, warps=4, stages=4, step_us=0.45, aligned_out=True),
    Tile(128, 128, 128, warps=8, stages=4, step_us=0.6, aligned_out=True),
)
_MFMA_TILES = (
    Tile(16, 64, 256, warps=4, stages=2, step_us=0.25, resident=2),
    Tile(32, 64, 256, warps=4, stages=2, step_us=0.3, resident=2),
    Tile(64, 128, 256, warps=4, stages=2, step_us=0.5),
    Tile(128, 256, 256, warps=8, stages=2, step_us=0.95, aligned_out=True),
)
MOST_FUSED_TOKENS = 32  # up to which mfma_gemm quantizes them; an estimate for MI355X


def decoding_tiles(gpu: GpuFacts, split_tokens: bool) -> tuple[Tile, ...]:
    """`split_tokens`: float16 ones that meet MXFP4 take two dots, and so the room of twice as many."""
    wider = _ROOMY_TILES if gpu.architecture in _ROOMY else _MMA_SYNC_TILES
    tiles = _AMD_TILES if gpu.is_amd else (*_NARROW_TILES, *wider)
    if split_tokens:
        return tuple(replace(tile, resident=tile.resident - (tile.resident > 2)) for tile in tiles[:-1])
    # With Triton 3.9, these would spill registers.
    if gpu.architecture == "sm_80":
        return tiles[:-1]
    if gpu.architecture in SM_100_FAMILY:
        return tuple(replace(tile, resident=2) if tile.tokens == 64 else tile for tile in tiles)
    return tiles


def grouped_decoding_tiles(gpu: GpuFacts, split_tokens: bool) -> tuple[Tile, ...]:
    """With mma.sync, a tile of 128 tokens is no quicker than two of 64."""
    sizes = (16, 64, 128) if gpu.is_amd or gpu.architecture in _ROOMY else (16, 64)
    narrow, *wider = (tile for tile in decoding_tiles(gpu, split_tokens) if tile.tokens in sizes)
    if gpu.architecture in SM_100_FAMILY:
        narrow = replace(narrow, resident=3)  # or it would spill registers
    return narrow, *wider


def panel_tiles(gpu: GpuFacts) -> tuple[Tile, ...]:
    if gpu.is_amd:
        return (replace(_PANEL_TILE, stages=2),)  # it has 64 KiB
    return _ROOMY_PANEL_TILES if gpu.architecture in _ROOMY else (_PANEL_TILE, _MMA_SYNC_PANEL_TILE)


def native_tiles(gpu: GpuFacts) -> tuple[Tile, ...]:
    if gpu.is_amd:
        return _MFMA_TILES
    return _SM_120_TILES if gpu.architecture in SM_120_FAMILY else _TCGEN05_TILES


def grouped_native_tiles(gpu: GpuFacts, gated: bool) -> tuple[Tile, ...]:
    if gpu.is_amd:
        return _MFMA_TILES[1:3]  # With Triton 3.9, the widest tile would spill registers.
    # TMA fetches scales in tiles of 128 rows.
    return _SM_120_TILES[::2] if gpu.architecture in SM_120_FAMILY else (_TCGEN05_TILES[1 + gated],)


def listed_tile(gpu: GpuFacts, native: bool) -> Tile:
    if native:  # 128 by 128, as both operands' scales come in tiles of 128 rows
        return _SM_120_TILES[2] if gpu.architecture in SM_120_FAMILY else _TCGEN05_TILES[1]
    tile = grouped_decoding_tiles(gpu, split_tokens=False)[1]
    # With three programs to an SM, a long list spills registers, and on sm_80 from Triton 3.8 any list does.
    return replace(tile, resident=2) if gpu.architecture in ("sm_80", "sm_90") else tile


def choose(tiles: Iterable[Tile], shape: Shape, gpu: GpuFacts, most_splits: int = _MOST_SPLITS) -> Config:
    most_splits = 1 if shape.groups else most_splits
    configs = (
        Config(tile, splits)
        for tile in tiles
        for splits in range(1, min(most_splits, ceil_div(shape.k, tile.step_k)) + 1)
    )
    return min((c for c in configs if _is_sound(c, shape)), key=lambda c: _predicted_us(c, shape, gpu))


def choose_for_panels(shape: Shape, gpu: GpuFacts) -> Config:
    """Each panel is a launch of its own, so its tiles must fill the GPU."""
    panel = shape._replace(rows=min(shape.rows, _PANEL_LINES // shape.projections))
    return choose(panel_tiles(gpu), panel, gpu, most_splits=1)


def _is_sound(config: Config, shape: Shape) -> bool:
    tile, own_bytes = config.tile, 2 * shape.batches * shape.tokens * (shape.k + shape.rows)
    columns = _steps(config, shape) * tile.step_k
    return (
        (shape.aligned_out or not tile.aligned_out)
        and (tile.one_run_k is None or (columns <= tile.one_run_k and not shape.float32_out))
        and config.partial_bytes(shape) <= _PARTIAL_SUMS_SHARE * own_bytes
    )


def _steps(config: Config, shape: Shape) -> int:
    return ceil_div(ceil_div(shape.k, config.tile.step_k), config.splits)


def _predicted_us(config: Config, shape: Shape, gpu: GpuFacts) -> float:
    programs = ceil_div(config.busy_programs(shape), gpu.multiprocessors)
    busiest = programs + -programs % config.tile.resident * _EMPTY_PLACE_SHARE
    summing = _LAUNCH_US + config.partial_bytes(shape) / gpu.multiprocessors * _PARTIAL_BYTE_US
    return busiest * (_steps(config, shape) + _STARTING_STEPS) * config.tile.step_us + summing * (
        config.splits > 1
    )
