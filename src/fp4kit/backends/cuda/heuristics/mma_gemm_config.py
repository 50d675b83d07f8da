"""Lists the ways to run a matmul on mma_gemm. kernels/mma_gemm/mma_gemm.cu explains the terms."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...common.counting import ceil_div
from .config import Capacity, Shape, workspace_is_modest

MMA_GEMM_MIN_M = 17
_MAX_SPLIT_K = 16
# Accuracy alone could ask for split-K at any M. This limit also keeps the second kernel's indices in 31 bits.
_MAX_WORKSPACE_BYTES = 256 << 20
# A warp never promotes its accumulators, so these limit its columns. They suit Ampere's tensor cores, which
# lose twice as much as Hopper's (docs/numerics.md).
_MAX_WARP_K, _MAX_FLOAT32_WARP_K = 8192, 1536


@dataclass(frozen=True)
class MmaTile:
    m_tiles: int
    row_tiles: int
    warps_n: int
    k_slices: int
    block_k: int
    max_stages: int = 3
    ctas_per_sm: int = 1  # So many fit the registers of an SM.

    def __str__(self) -> str:
        return f"{self.block_m}x{self.block_n}"

    @property
    def block_m(self) -> int:
        return 8 * self.m_tiles

    @property
    def block_n(self) -> int:
        return 16 * self.row_tiles * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.warps_n * self.k_slices

    def suits(self, has_simple_scales: bool) -> bool:
        """Beside 128 accumulators, a thread has no registers for the addresses of any other scales."""
        return has_simple_scales or 4 * self.m_tiles * self.row_tiles < 128

    def shared_bytes(self, stages: int) -> int:
        """This is enough for any format and alignment of scales, as kernels/mma_gemm/layout.cuh asserts."""
        row_bytes = self.block_k // 2 + self.block_k // 16 + 4
        stage_bytes = 2 * self.block_m * self.block_k + 128 * ceil_div(self.block_n * row_bytes, 128)
        return stages * stage_bytes + 8 * self.block_n

    def stages(self, shared_bytes: int) -> int:
        """The most stages that fit so many bytes."""
        return sum(self.shared_bytes(1 + more) <= shared_bytes for more in range(self.max_stages))


# Narrow tiles fill the GPU without split-K, and wide ones read x less often. Chips with 99 KiB of shared
# memory have no room for 64x128 and 128x256.
MMA_TILES = (
    MmaTile(m_tiles=4, row_tiles=2, warps_n=2, k_slices=4, block_k=256, ctas_per_sm=2),
    MmaTile(m_tiles=6, row_tiles=2, warps_n=2, k_slices=4, block_k=256),
    MmaTile(m_tiles=8, row_tiles=2, warps_n=1, k_slices=4, block_k=256, ctas_per_sm=2),
    MmaTile(m_tiles=8, row_tiles=3, warps_n=1, k_slices=4, block_k=256, max_stages=2, ctas_per_sm=2),
    MmaTile(m_tiles=8, row_tiles=4, warps_n=2, k_slices=4, block_k=256),
    MmaTile(m_tiles=8, row_tiles=3, warps_n=4, k_slices=2, block_k=128),
    MmaTile(m_tiles=12, row_tiles=2, warps_n=4, k_slices=2, block_k=128),
    MmaTile(m_tiles=16, row_tiles=2, warps_n=4, k_slices=2, block_k=128, max_stages=2),
    MmaTile(m_tiles=16, row_tiles=2, warps_n=8, k_slices=1, block_k=128),
)


@dataclass(frozen=True)
class MmaGemmConfig:
    """One way to run a matmul on mma_gemm."""

    tile: MmaTile
    stages: int
    split_k: int
    k_tiles: int  # in one CTA's part of K
    ctas: int
    workspace_bytes: int


def usable_tiles(shared_bytes: int, has_simple_scales: bool) -> Iterator[tuple[MmaTile, int]]:
    """Yields the tiles that a chip can run on such scales, each with its stages. A ring needs two."""
    for tile in MMA_TILES:
        if (stages := tile.stages(shared_bytes)) >= 2 and tile.suits(has_simple_scales):
            yield tile, stages


def mma_gemm_candidates(shape: Shape, gpu: Capacity) -> Iterator[MmaGemmConfig]:
    max_warp_k = _MAX_FLOAT32_WARP_K if shape.float32_out else _MAX_WARP_K
    for tile, stages in usable_tiles(gpu.shared_bytes, shape.has_simple_scales):
        configs = (configure_mma_gemm(shape, tile, stages, parts) for parts in range(1, _MAX_SPLIT_K + 1))
        for config in dict.fromkeys(configs):
            is_accurate = config.k_tiles * tile.block_k <= max_warp_k * tile.k_slices
            is_small = config.workspace_bytes <= _MAX_WORKSPACE_BYTES
            if is_accurate and is_small and workspace_is_modest(shape, config.workspace_bytes):
                yield config


def configure_mma_gemm(shape: Shape, tile: MmaTile, stages: int, parts: int) -> MmaGemmConfig:
    """Splits K into at most so many parts, of which none is empty."""
    k_tiles = ceil_div(shape.k, tile.block_k * parts)
    split_k = ceil_div(shape.k, tile.block_k * k_tiles)
    n_tiles = ceil_div(shape.n * shape.projections, tile.block_n)
    ctas = shape.batches * ceil_div(shape.m, tile.block_m) * n_tiles * split_k
    vectors = shape.batches * shape.projections * shape.m * ceil_div(shape.n, 4)
    return MmaGemmConfig(tile, stages, split_k, k_tiles, ctas, 16 * split_k * vectors * (split_k > 1))
