"""The ways to run a product on gemm: pure functions of its shape and the GPU's capacity."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ...common.counting import ceil_div
from .config import MAX_CLUSTER, Capacity, Decoding, Shape, is_modest

# Tensor cores lose up to 1.25 * 2^-25 of the running sum for each column, so this many stay within the
# numerical contract's 2^-13 on any data. Two tiles have no registers to sum in runs of it. They may
# take more columns if the output has 16 bits, whose own share of the bound is larger (docs/numerics.md).
ACCURATE_RUN_K = 3072
_LONGEST_RUN_K = 16384
FP8_FEWEST_TOKENS = 256
_FEWEST_PAIRED_TOKENS = 128


@dataclass(frozen=True)
class GemmTile:
    widths: range  # of wgmma, in tokens. The kernel has a main loop for each.
    lines: int  # rows of weights, of both projections together
    step_k: int
    stages: int
    registers: int  # of each thread at launch. What is left of the SM's lets the next small kernel in.
    run_k: int = ACCURATE_RUN_K  # 0 if it has no registers for a second set of sums
    fp8: bool = False

    def __str__(self) -> str:
        return f"{self.tokens}x{self.lines}" + "-fp8" * self.fp8

    @property
    def tokens(self) -> int:
        return self.widths[-1]

    @property
    def k_groups(self) -> int:
        return 2 if self.lines == 64 else 1

    @property
    def warpgroups(self) -> int:
        """Those that multiply."""
        return self.lines // 64 * self.k_groups

    @property
    def pairs(self) -> bool:
        """Whether its tokens are enough to be worth fetching once for two blocks."""
        return self.k_groups == 1 and self.tokens >= _FEWEST_PAIRED_TOKENS

    @property
    def decodings(self) -> tuple[Decoding, ...]:
        return (Decoding.FOLDED,) if self.fp8 else (Decoding.IN_ORDER, Decoding.PERMUTED)

    def is_accurate(self, columns: int, float32_out: bool) -> bool:
        """Whether one block may take so many."""
        return self.run_k > 0 or columns <= (ACCURATE_RUN_K if float32_out else _LONGEST_RUN_K)

    @property
    def shared_bytes(self) -> int:
        """The layout of kernels/gemm_tile.cuh, which asserts it."""
        stage = self.step_k * ((8 if self.fp8 else 16) * self.tokens + 5 * self.lines) // 8
        factors = 16 * self.warpgroups * (self.tokens + 16) if self.fp8 else 0
        return self.stages * (stage + 32) + 8 + 3 * self.lines + factors


@dataclass(frozen=True)
class Tiling:
    """A product cut into tiles, to which its tokens are dealt evenly."""

    tile: GemmTile
    token_tiles: int
    row_tiles: int
    count: int  # in all batches
    steps: int  # of one tile
    most_tokens: int
    paired: bool = False  # two blocks then count as one, and so do their tiles

    @classmethod
    def of(
        cls, shape: Shape, tile: GemmTile, token_tiles: int | None = None, paired: bool = False
    ) -> "Tiling":
        token_tiles = token_tiles or ceil_div(shape.tokens, tile.tokens)
        row_tiles = ceil_div(shape.rows * shape.projections, tile.lines * (1 + paired))
        count, steps = shape.batches * token_tiles * row_tiles, ceil_div(shape.k, tile.step_k)
        return cls(tile, token_tiles, row_tiles, count, steps, ceil_div(shape.tokens, token_tiles), paired)

    @property
    def height(self) -> int:
        return 1 + self.paired

    @property
    def width(self) -> int:
        """The tokens that its wgmma instructions take."""
        return next(width for width in self.tile.widths if width >= self.most_tokens)

    @property
    def octets(self) -> int:
        """How many of a thread's are in use; see kernels/gemm_reduction.cuh."""
        return ceil_div(min(self.most_tokens, self.tile.tokens // self.tile.k_groups), 8)


@dataclass(frozen=True)
class GemmConfig:
    """The terms are those of kernels/gemm_schedule.cuh."""

    tiling: Tiling
    decoding: Decoding
    blocks: int
    shared_tiles: int = 0
    sharing_blocks: int = 0
    cluster: int = 1

    @property
    def tile(self) -> GemmTile:
        return self.tiling.tile

    @property
    def leaves_partial_sums(self) -> bool:
        return self.shared_tiles > 0 and self.cluster == 1

    @property
    def partial_bytes(self) -> int:
        places = self.sharing_blocks + self.shared_tiles - 1 if self.leaves_partial_sums else 0
        return places * self.tiling.height * self.tiling.octets * self.tile.warpgroups * 128 * 16

    @property
    def shared_steps(self) -> int:
        """The most that one block takes."""
        return ceil_div(self.shared_tiles * self.tiling.steps, max(self.sharing_blocks, 1))

    @property
    def longest_k(self) -> int:
        """The most columns that one block takes of one tile."""
        steps = self.tiling.steps if self.tiling.count > self.shared_tiles else self.shared_steps
        return steps * self.tile.step_k


# For an H100. To add a tile, add it here and fit the costs again (docs/tuning.md).
GEMM_TILES = (
    GemmTile(range(8, 33, 8), lines=64, step_k=256, stages=8, registers=128),
    GemmTile(range(40, 65, 8), lines=64, step_k=128, stages=8, registers=128),
    GemmTile(range(80, 129, 24), lines=64, step_k=128, stages=6, registers=168),
    GemmTile(range(32, 65, 16), lines=128, step_k=256, stages=4, registers=128),
    GemmTile(range(80, 129, 24), lines=128, step_k=128, stages=5, registers=168),
    GemmTile(range(136, 161, 24), lines=128, step_k=128, stages=4, registers=168),
    GemmTile(range(192, 193), lines=128, step_k=128, stages=3, registers=168),
    GemmTile(range(256, 257), lines=128, step_k=128, stages=3, registers=168, run_k=0),
    GemmTile(range(16, 33, 16), lines=192, step_k=256, stages=4, registers=128),
    GemmTile(range(48, 65, 16), lines=192, step_k=256, stages=3, registers=128),
    GemmTile(range(104, 129, 24), lines=192, step_k=128, stages=4, registers=128, run_k=0),
    GemmTile(range(128, 153, 24), lines=128, step_k=256, stages=3, registers=168, run_k=512, fp8=True),
)


def gemm_candidates(shape: Shape, gpu: Capacity) -> Iterator[GemmConfig]:
    for tile in GEMM_TILES:
        decodings = [decoding for decoding in tile.decodings if decoding in shape.decodings]
        # Leaving out the hopeless ones keeps planning quick.
        if (
            decodings
            and tile.widths[0] <= 1.5 * shape.tokens + 24
            and tile.tokens >= min(shape.tokens / 8, 128)
        ):
            for tiling, decoding in itertools.product(_tilings(shape, gpu, tile), decodings):
                yield from (
                    each for each in _schedules(shape, gpu, tiling, decoding) if _is_sound(shape, each)
                )


def whole_tiles(shape: Shape, gpu: Capacity, tiling: Tiling, decoding: Decoding) -> GemmConfig:
    blocks = min(tiling.count, gpu.places(tiling.paired)) if _persists(shape, tiling.tile) else tiling.count
    return GemmConfig(tiling, decoding, blocks)


def in_clusters(tiling: Tiling, decoding: Decoding, cluster: int) -> GemmConfig:
    return GemmConfig(tiling, decoding, tiling.count * cluster, tiling.count, tiling.count * cluster, cluster)


def _persists(shape: Shape, tile: GemmTile) -> bool:
    """Whether a block can take several tiles."""
    return shape.plain_output and tile.k_groups == 1


def _tilings(shape: Shape, gpu: Capacity, tile: GemmTile) -> Iterator[Tiling]:
    """The fewest tiles, and as many narrower ones as fill their last wave."""
    may_pair = tile.pairs and _persists(shape, tile) and gpu.places(paired=True) > 0
    for paired in (False, True) if may_pair else (False,):
        fewest = Tiling.of(shape, tile, paired=paired)
        yield fewest
        places = ceil_div(fewest.count, gpu.places(paired)) * gpu.places(paired)
        most = min(places // (shape.batches * fewest.row_tiles), ceil_div(shape.tokens, tile.widths[0]))
        if (
            most > fewest.token_tiles
            and (narrower := Tiling.of(shape, tile, most, paired)).width < fewest.width
        ):
            yield narrower


def _schedules(shape: Shape, gpu: Capacity, tiling: Tiling, decoding: Decoding) -> Iterator[GemmConfig]:
    tile, tiles, steps, places = tiling.tile, tiling.count, tiling.steps, gpu.places(tiling.paired)
    yield whole_tiles(shape, gpu, tiling, decoding)
    for cluster in range(2, min(MAX_CLUSTER, steps) + 1):
        if tiles * cluster <= gpu.resident_blocks[cluster] and not tiling.paired:
            yield in_clusters(tiling, decoding, cluster)

    # The tiles of a last, partial wave: each to the same number of blocks, or to all blocks as they come.
    shared = tiles % places
    if shared and (tiles == shared or _persists(shape, tile)):
        choices = {shared * min(places // shared, steps)}
        if tile.k_groups == 1:
            choices.add(min(places, shared * steps))
        for sharing in sorted(choices - {shared}):
            yield GemmConfig(tiling, decoding, sharing if tiles == shared else places, shared, sharing)


def _is_sound(shape: Shape, config: GemmConfig) -> bool:
    """Whether it is accurate enough, modest with memory, and within the kernel's 31-bit arithmetic."""
    return (
        config.tile.is_accurate(config.longest_k, shape.float32_out)
        and is_modest(shape, config.partial_bytes)
        and config.shared_tiles * config.tiling.steps * (config.blocks + 1) < 2**31
    )
