"""Turns what is known about a matmul into the compile-time parameters of its tensor-core kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..common.abi import FP4_KINDS, Kind, Layout
from .heuristics.config import Decoding, Output, XSource
from .heuristics.gemm_config import MXFP4_IN_FP8_PROMOTE_K, GemmTile
from .heuristics.gemv_config import GEMV_WARPS
from .heuristics.grouped_config import MAX_WAVES, staged_tokens
from .heuristics.mma_gemm_config import MmaTile
from .jit.compiler import Kernel

# For each layout of scales, these are the alignments that the kernels are compiled for, best first.
SCALE_ALIGNMENTS = {Layout.PLAIN: (16, 4, 2, 1), Layout.CUBLAS: (4, 2, 1), Layout.AITER: (1,)}
# Other chips than Hopper have only gemv and mma_gemm, which load at most a word of scales at a time.
GEMV_SCALE_ALIGNMENTS = {Layout.PLAIN: (4, 2, 1), Layout.CUBLAS: (4, 2), Layout.AITER: ()}


@dataclass(frozen=True)
class Variant:
    """The parameters of a kernel that its operands decide. The heuristics choose the others."""

    format: Kind
    source: XSource
    gated: bool = False
    code_layout: Layout = Layout.PLAIN
    scale_layout: Layout = Layout.PLAIN
    scale_alignment: int = 16  # the bytes of scales that one aligned load can take

    @property
    def gemv_stage_bytes(self) -> int:
        """The size of a stage in kernels/gemv/weight_pipeline.cuh, which asserts it."""
        lane_scales = 4 if self.format is Kind.NVFP4 else 2
        pieces = max(1, lane_scales // self.scale_alignment)
        return 2048 + 128 * (2 * pieces + (self.scale_alignment < 4))

    @property
    def has_odd_rows(self) -> bool:
        """Whether rows of codes may start on any multiple of 8 bytes (kernels/common/operand.cuh)."""
        return self.format is Kind.NVFP4 and self.code_layout is Layout.PLAIN and self.scale_alignment == 1

    @property
    def has_simple_scales(self) -> bool:
        return self.scale_layout is Layout.PLAIN and self.scale_alignment >= 4

    @property
    def has_windows(self) -> bool:
        """Whether each weight row has its own window of scales (kernels/common/scale_window.cuh)."""
        return self.format is Kind.MXFP4 and self.source is XSource.COPY_FLOAT16

    @property
    def kind_of_16_bits(self) -> Kind:
        return Kind.FLOAT16 if self.source is XSource.COPY_FLOAT16 else Kind.BFLOAT16

    @property
    def fp8_kind(self) -> Kind:
        """The type of x on FP8 tensor cores. Floats are rounded to E4M3, and MXFP4 is exact in E5M2."""
        return Kind.E4M3 if self.source.copies else Kind.E5M2

    @property
    def suits_any_chip(self) -> bool:
        """Whether other chips than Hopper have this variant. They have so few that tests compile them all."""
        return (
            self.code_layout is Layout.PLAIN
            and self.scale_alignment in GEMV_SCALE_ALIGNMENTS[self.scale_layout]
            and (self.source is not XSource.QUANTIZE_MXFP4 or self.format is Kind.MXFP4)
        )

    def gemv_kernel(self, m_tiles: int, stages: int, streams_x: bool) -> Kernel:
        return self._kernel(
            "gemv",
            x_source=self.source,
            m_tiles=m_tiles,
            streams_x=streams_x,
            warps=GEMV_WARPS,
            stages=stages,
            stage_bytes=self.gemv_stage_bytes,
        )

    def moe_gemv_kernel(self, name: str, stages: int) -> Kernel:
        """`name` is slot_gemv or moe_gemv."""
        return self._kernel(
            name, x_source=self.source, warps=GEMV_WARPS, stages=stages, stage_bytes=self.gemv_stage_bytes
        )

    def mma_gemm_kernel(self, tile: MmaTile, stages: int) -> Kernel:
        # The kernel copies whole words of scales, so it only tells whether rows start on one.
        aligned = self.scale_alignment >= 4 or self.scale_layout is Layout.CUBLAS
        return replace(self, scale_alignment=4 if aligned else 1)._kernel(
            "mma_gemm",
            kind=self.kind_of_16_bits,
            m_tiles=tile.m_tiles,
            row_tiles=tile.row_tiles,
            warps_n=tile.warps_n,
            k_slices=tile.k_slices,
            block_k=tile.block_k,
            stages=stages,
            ctas_per_sm=tile.ctas_per_sm,
            shared_bytes=tile.shared_bytes(stages),
        )

    def gemm_kernel(self, tile: GemmTile, decoding: Decoding) -> Kernel:
        return self._wgmma_kernel("gemm", tile, decoding, may_multicast=tile.may_multicast)

    def grouped_kernel(
        self, tile: GemmTile, decoding: Decoding, output: Output, max_problems: int = 1
    ) -> Kernel:
        options = {"output": output, "max_problems": max_problems, "max_waves": MAX_WAVES}
        options |= {"gathers_x": tile.gathers_x, "staged_tokens": staged_tokens(tile, output)}
        return self._wgmma_kernel("grouped_gemm", tile, decoding, may_multicast=False, **options)

    def _wgmma_kernel(self, name: str, tile: GemmTile, decoding: Decoding, **options: int) -> Kernel:
        return self._kernel(
            name,
            kind=self.fp8_kind if tile.fp8 else self.kind_of_16_bits,
            decoding=decoding,
            block_m=tile.block_m,
            min_wgmma_n=tile.wgmma_ns.start,
            wgmma_n_step=tile.wgmma_ns.step,
            consumer_warpgroups=tile.consumer_warpgroups,
            k_slices=tile.k_slices,
            block_k=tile.block_k,
            stages=tile.stages,
            registers=tile.registers,
            promote_k=MXFP4_IN_FP8_PROMOTE_K if tile.fp8 and not self.source.copies else tile.promote_k,
            **options,
            shared_bytes=tile.shared_bytes,
        )

    def _kernel(self, name: str, /, **parameters: int) -> Kernel:
        return Kernel.of(
            name,
            format=self.format,
            gated=self.gated,
            code_layout=self.code_layout,
            scale_layout=self.scale_layout,
            scale_alignment=self.scale_alignment,
            **parameters,
        )


# grouped_gemm takes a list of matmuls only in this variant.
LISTED = Variant(Kind.NVFP4, XSource.EXPAND_FP4, scale_layout=Layout.CUBLAS, scale_alignment=4)


def every_variant() -> Iterator[Variant]:
    scales = [(layout, each) for layout, alignments in SCALE_ALIGNMENTS.items() for each in alignments]
    choices = FP4_KINDS, XSource, (False, True), (Layout.PLAIN, Layout.AITER), scales
    for format, source, gated, code_layout, scale in itertools.product(*choices):
        yield Variant(format, source, gated, code_layout, *scale)
