"""What the tensor-core product kernels are compiled for."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ..common.abi import FP4_KINDS, Kind, Layout
from .heuristics.config import Decoding, Output, TokenSource
from .heuristics.gemm_config import GemmTile
from .heuristics.gemv_config import GEMV_WARPS
from .heuristics.grouped_config import MOST_ROUNDS
from .jit.compiler import Kernel

SCALE_WIDTHS = {Layout.PLAIN: (16, 4, 2, 1), Layout.CUBLAS: (4, 2, 1), Layout.AITER: (1,)}
# Where gemv is the only kernel. It takes no more than a word at a time.
GEMV_SCALE_WIDTHS = {Layout.PLAIN: (4, 2, 1), Layout.CUBLAS: (4, 2), Layout.AITER: ()}


@dataclass(frozen=True)
class Variant:
    """All but the tiles."""

    format: Kind
    source: TokenSource
    gated: bool = False
    code_layout: Layout = Layout.PLAIN
    scale_layout: Layout = Layout.PLAIN
    scale_width: int = 16  # bytes of scales that one aligned load can take: one of SCALE_WIDTHS

    @property
    def gemv_slot_bytes(self) -> int:
        """The size of a slot of kernels/gemv_ring.cuh, which asserts it."""
        lane_scales = 4 if self.format is Kind.NVFP4 else 2
        pieces = max(1, lane_scales // self.scale_width)
        return 2048 + 128 * (2 * pieces + (self.scale_width < 4))

    @property
    def suits_any_chip(self) -> bool:
        """Only Hopper has the others. Fewer variants can all be compiled in the tests."""
        return (
            self.code_layout is Layout.PLAIN
            and self.scale_width in GEMV_SCALE_WIDTHS[self.scale_layout]
            and (self.source is not TokenSource.QUANTIZE_MXFP4 or self.format is Kind.MXFP4)
        )

    def gemv_kernel(self, token_tiles: int, depth: int, streams_tokens: bool, name: str = "gemv") -> Kernel:
        return self._kernel(
            name,
            source=self.source,
            token_tiles=token_tiles,
            streams_tokens=streams_tokens,
            warps=GEMV_WARPS,
            depth=depth,
            slot_bytes=self.gemv_slot_bytes,
        )

    def gemm_kernel(self, tile: GemmTile, decoding: Decoding) -> Kernel:
        return self._tiled_kernel("gemm", tile, decoding, may_pair=tile.pairs)

    def grouped_kernel(self, tile: GemmTile, decoding: Decoding, output: Output, products: int = 1) -> Kernel:
        options = {"output": output, "products": products, "most_rounds": MOST_ROUNDS}
        return self._tiled_kernel("grouped_gemm", tile, decoding, may_pair=False, **options)

    def _tiled_kernel(self, name: str, tile: GemmTile, decoding: Decoding, **options: int) -> Kernel:
        staged = Kind.FLOAT16 if self.source is TokenSource.COPY_FLOAT16 else Kind.BFLOAT16
        return self._kernel(
            name,
            kind=Kind.FLOAT8 if tile.fp8 else staged,
            decoding=decoding,
            tile_tokens=tile.tokens,
            narrowest=tile.widths.start,
            width_step=tile.widths.step,
            warpgroups=tile.warpgroups,
            k_groups=tile.k_groups,
            step_k=tile.step_k,
            stages=tile.stages,
            registers=tile.registers,
            run_k=tile.run_k,
            **options,
            shared_bytes=tile.shared_bytes,
        )

    def _kernel(self, name: str, /, **parameters: int) -> Kernel:
        layouts = {
            "code_layout": self.code_layout,
            "scale_layout": self.scale_layout,
            "scale_width": self.scale_width,
        }
        return Kernel.of(name, format=self.format, gated=self.gated, **layouts, **parameters)


# The only one for a list of products.
LISTED = Variant(Kind.NVFP4, TokenSource.EXPAND_FP4, scale_layout=Layout.CUBLAS, scale_width=4)


def every_variant() -> Iterator[Variant]:
    scales = [(layout, width) for layout, widths in SCALE_WIDTHS.items() for width in widths]
    choices = FP4_KINDS, TokenSource, (False, True), (Layout.PLAIN, Layout.AITER), scales
    for format, source, gated, code_layout, scale in itertools.product(*choices):
        yield Variant(format, source, gated, code_layout, *scale)
