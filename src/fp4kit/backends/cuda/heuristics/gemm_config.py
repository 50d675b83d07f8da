"""Lists the ways to run a matmul on gemm. kernels/gemm/gemm.cu and scheduler.cuh explain the terms."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ...common.counting import ceil_div
from .config import MAX_CLUSTER, Capacity, Decoding, Shape, XSource, workspace_is_modest

# Tensor cores lose up to 1.25 * 2^-25 of the running sum for each column, so this many columns stay within
# the numerical contract's 2^-13 on any data. After so many, a tile promotes its accumulators.
ACCURATE_K = 3072
# A tile that has no registers for promotion may take this many columns if the output has 16 bits, because
# the contract's bound is then larger (docs/numerics.md).
_ACCURATE_K_FOR_16_BITS = 16384
# FP8 tensor cores lose far more, so they promote sooner. docs/numerics.md has the bound for each of these.
FP8_PROMOTE_K = 2048
MXFP4_IN_FP8_PROMOTE_K = 512
FP8_MIN_M = 256  # With fewer tokens, `allow_fp8` has no effect.
_MULTICAST_MIN_BLOCK_M = 128


@dataclass(frozen=True)
class GemmTile:
    """The compile-time shape of a gemm kernel."""

    # The weights are wgmma's operand A, so the tile's tokens are the wgmma N. The kernel has a main loop for
    # each of these values, and the largest is BLOCK_M.
    wgmma_ns: range
    block_n: int  # the weight rows of both projections together
    block_k: int
    stages: int
    registers: int  # Each thread has so many at launch. What the SM has left lets the next small kernel in.
    promote_k: int = ACCURATE_K  # This is 0 if there are no registers for a second set of accumulators.
    fp8: bool = False
    gathers_x: bool = False  # See kernels/moe/producer_gather.cuh.

    def __str__(self) -> str:
        return f"{self.block_m}x{self.block_n}" + "-fp8" * self.fp8 + "-gather" * self.gathers_x

    @property
    def block_m(self) -> int:
        return self.wgmma_ns[-1]

    @property
    def k_slices(self) -> int:
        """A tile of 64 rows would have only one consumer warpgroup, so it uses sliced-K to have two."""
        return 2 if self.block_n == 64 else 1

    @property
    def consumer_warpgroups(self) -> int:
        return self.block_n // 64 * self.k_slices

    @property
    def threads(self) -> int:
        return 128 * (self.consumer_warpgroups + 1 + self.gathers_x)

    @property
    def may_multicast(self) -> bool:
        """Whether the tile has enough tokens that fetching them once for two CTAs can pay."""
        return self.k_slices == 1 and self.block_m >= _MULTICAST_MIN_BLOCK_M

    @property
    def decodings(self) -> tuple[Decoding, ...]:
        return (Decoding.TO_FP8,) if self.fp8 else (Decoding.IN_ORDER, Decoding.INTERLEAVED)

    def suits(self, source: XSource) -> bool:
        """MXFP4 tokens in FP8 promote too often for the largest tile, whose totals are bfloat16."""
        return not self.fp8 or source.copies or self.block_m < 256

    def is_accurate(self, columns: int, float32_out: bool) -> bool:
        """Whether one CTA can accumulate over so many columns of K within the numerical contract."""
        longest = FP8_PROMOTE_K if self.fp8 else ACCURATE_K if float32_out else _ACCURATE_K_FOR_16_BITS
        return self.promote_k > 0 or columns <= longest

    @property
    def shared_bytes(self) -> int:
        """The size of the layout in kernels/gemm/layout.cuh, which asserts it."""
        x_bytes = self.block_m * self.block_k * (1 if self.fp8 else 2)
        weight_bytes = self.block_n * self.block_k * 5 // 8  # 4 bits of code and 1 bit of multiplier for each
        barrier_bytes = 32 * self.stages + 8
        row_base_bytes = 3 * self.block_n
        fp8_bytes = 16 * self.consumer_warpgroups * (self.block_m + 16) + 4096 if self.fp8 else 0
        return self.stages * (x_bytes + weight_bytes) + barrier_bytes + row_base_bytes + fp8_bytes


Fp8Tile = partial(GemmTile, promote_k=FP8_PROMOTE_K, fp8=True)


@dataclass(frozen=True)
class Tiling:
    """A matmul cut into tiles. Its tokens are spread evenly over the tiles along M."""

    tile: GemmTile
    m_tiles: int
    n_tiles: int
    count: int  # the tiles of all batch entries
    k_tiles: int
    tile_m: int  # the tokens of the fullest tile
    multicast: bool = False  # If so, a worker is a pair of CTAs, and a tile has the rows of both.

    @classmethod
    def of(
        cls, shape: Shape, tile: GemmTile, m_tiles: int | None = None, multicast: bool = False
    ) -> "Tiling":
        m_tiles = m_tiles or ceil_div(shape.m, tile.block_m)
        n_tiles = ceil_div(shape.n * shape.projections, tile.block_n * (1 + multicast))
        return cls(
            tile,
            m_tiles,
            n_tiles,
            count=shape.batches * m_tiles * n_tiles,
            k_tiles=ceil_div(shape.k, tile.block_k),
            tile_m=ceil_div(shape.m, m_tiles),
            multicast=multicast,
        )

    @property
    def ctas_per_worker(self) -> int:
        return 1 + self.multicast

    @property
    def wgmma_n(self) -> int:
        return next(wgmma_n for wgmma_n in self.tile.wgmma_ns if wgmma_n >= self.tile_m)

    @property
    def acc_fragments(self) -> int:
        """How many of a thread's fragments of accumulators can hold real tokens."""
        return ceil_div(min(self.tile_m, self.tile.block_m // self.tile.k_slices), 8)


@dataclass(frozen=True)
class GemmConfig:
    """One way to run a matmul on gemm."""

    tiling: Tiling
    decoding: Decoding
    workers: int
    # Split-K is scheduled as stream-K in which each tile has exactly the `split_k` CTAs of one cluster.
    stream_k_tiles: int = 0
    stream_k_workers: int = 0
    split_k: int = 1

    @property
    def tile(self) -> GemmTile:
        return self.tiling.tile

    @property
    def workspace_bytes(self) -> int:
        """The size of the workspace of kernels/gemm/stream_k.cuh, or 0 if no second kernel runs."""
        if self.stream_k_tiles == 0 or self.split_k > 1:
            return 0
        ctas = (self.stream_k_workers + self.stream_k_tiles - 1) * self.tiling.ctas_per_worker
        return ctas * self.tiling.acc_fragments * self.tile.consumer_warpgroups * 128 * 16

    @property
    def worker_iterations(self) -> int:
        """The most k-tiles that one worker takes of the stream-K tiles."""
        return ceil_div(self.stream_k_tiles * self.tiling.k_tiles, max(self.stream_k_workers, 1))

    @property
    def longest_k(self) -> int:
        """The most columns that one worker takes of one tile."""
        has_whole_tiles = self.tiling.count > self.stream_k_tiles
        return (self.tiling.k_tiles if has_whole_tiles else self.worker_iterations) * self.tile.block_k


# These are chosen for an H100. To add a tile, add it here and fit the costs again (docs/tuning.md).
GEMM_TILES = (
    GemmTile(range(8, 33, 8), block_n=64, block_k=256, stages=8, registers=128),
    GemmTile(range(40, 65, 8), block_n=64, block_k=128, stages=8, registers=128),
    GemmTile(range(80, 129, 24), block_n=64, block_k=128, stages=6, registers=168),
    GemmTile(range(32, 65, 16), block_n=128, block_k=256, stages=4, registers=128),
    GemmTile(range(80, 129, 24), block_n=128, block_k=128, stages=5, registers=168),
    GemmTile(range(136, 161, 24), block_n=128, block_k=128, stages=4, registers=168),
    GemmTile(range(192, 193), block_n=128, block_k=128, stages=3, registers=168),
    GemmTile(range(256, 257), block_n=128, block_k=128, stages=3, registers=168, promote_k=0),
    GemmTile(range(16, 33, 16), block_n=192, block_k=256, stages=4, registers=128),
    GemmTile(range(48, 65, 16), block_n=192, block_k=256, stages=3, registers=128),
    GemmTile(range(104, 129, 24), block_n=192, block_k=128, stages=4, registers=128, promote_k=0),
    Fp8Tile(range(80, 129, 24), block_n=64, block_k=128, stages=8, registers=168),
    Fp8Tile(range(80, 129, 24), block_n=128, block_k=256, stages=4, registers=168),
    Fp8Tile(range(144, 177, 16), block_n=128, block_k=128, stages=6, registers=168),
    Fp8Tile(range(192, 257, 32), block_n=128, block_k=128, stages=5, registers=168),
)


def gemm_candidates(shape: Shape, gpu: Capacity) -> Iterator[GemmConfig]:
    for tile in GEMM_TILES:
        decodings = [decoding for decoding in tile.decodings if decoding in shape.decodings]
        # Tiles that are far too large or too small for M never win, and skipping them keeps planning quick.
        too_large = tile.wgmma_ns[0] > 1.5 * shape.m + 24
        too_small = tile.block_m < min(shape.m / 8, 128)
        if not decodings or too_large or too_small or not tile.suits(shape.source):
            continue
        for tiling, decoding in itertools.product(_tilings(shape, gpu, tile), decodings):
            yield from (each for each in _schedules(shape, gpu, tiling, decoding) if _is_sound(shape, each))


def data_parallel(shape: Shape, gpu: Capacity, tiling: Tiling, decoding: Decoding) -> GemmConfig:
    if _can_persist(shape, tiling.tile):
        return GemmConfig(tiling, decoding, workers=min(tiling.count, gpu.gemm_workers(tiling.multicast)))
    return GemmConfig(tiling, decoding, workers=tiling.count)


def with_split_k(tiling: Tiling, decoding: Decoding, split_k: int) -> GemmConfig:
    ctas = tiling.count * split_k
    return GemmConfig(
        tiling, decoding, workers=ctas, stream_k_tiles=tiling.count, stream_k_workers=ctas, split_k=split_k
    )


def _can_persist(shape: Shape, tile: GemmTile) -> bool:
    """Whether a CTA can take several tiles. The other epilogues overwrite the ring, so they end the CTA."""
    return shape.plain_output and tile.k_slices == 1


def _tilings(shape: Shape, gpu: Capacity, tile: GemmTile) -> Iterator[Tiling]:
    """Yields the tiling with the fewest tiles, and one with as many smaller tiles as fill its last wave."""
    may_multicast = tile.may_multicast and _can_persist(shape, tile) and gpu.gemm_workers(multicast=True) > 0
    for multicast in (False, True) if may_multicast else (False,):
        fewest = Tiling.of(shape, tile, multicast=multicast)
        yield fewest
        wave = gpu.gemm_workers(multicast)
        room = ceil_div(fewest.count, wave) * wave
        m_tiles = min(room // (shape.batches * fewest.n_tiles), ceil_div(shape.m, tile.wgmma_ns[0]))
        if m_tiles > fewest.m_tiles:
            smaller = Tiling.of(shape, tile, m_tiles, multicast)
            if smaller.wgmma_n < fewest.wgmma_n:
                yield smaller


def _schedules(shape: Shape, gpu: Capacity, tiling: Tiling, decoding: Decoding) -> Iterator[GemmConfig]:
    yield data_parallel(shape, gpu, tiling, decoding)

    for split_k in range(2, min(MAX_CLUSTER, tiling.k_tiles) + 1):
        if tiling.count * split_k <= gpu.resident_blocks[split_k] and not tiling.multicast:
            yield with_split_k(tiling, decoding, split_k)

    # Stream-K takes the tiles of a last, partial wave. Either each tile gets the same number of workers, or
    # all workers share them. The second way gives a worker parts of two tiles, which sliced-K cannot do.
    wave = gpu.gemm_workers(tiling.multicast)
    tiles = tiling.count % wave
    is_only_wave = tiles == tiling.count
    if tiles and (is_only_wave or _can_persist(shape, tiling.tile)):
        choices = {tiles * min(wave // tiles, tiling.k_tiles)}
        if tiling.tile.k_slices == 1:
            choices.add(min(wave, tiles * tiling.k_tiles))
        for sharing in sorted(choices - {tiles}):
            workers = sharing if is_only_wave else wave
            yield GemmConfig(tiling, decoding, workers, stream_k_tiles=tiles, stream_k_workers=sharing)


def _is_sound(shape: Shape, config: GemmConfig) -> bool:
    """Whether a config is accurate enough, modest with memory, and within the kernel's 31-bit arithmetic."""
    return (
        config.tile.is_accurate(config.longest_k, shape.float32_out)
        and workspace_is_modest(shape, config.workspace_bytes)
        and config.stream_k_tiles * config.tiling.k_tiles * (config.workers + 1) < 2**31
    )
