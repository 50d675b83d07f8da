"""Every kernel that planning can ask for."""

import itertools
from collections.abc import Iterator

from ...runtime.device import GpuFacts
from ..abi import FLOAT_KINDS, FP4_KINDS, Kind, Layout
from . import config, convert, folding, variants
from .compiler import Kernel
from .config import GEMV_DEPTHS, GEMV_WARPS, TokenSource


def kernels(gpu: GpuFacts, every_variant: bool = True) -> Iterator[Kernel]:
    """Without `every_variant`, the products are only those for plain weights with aligned scales."""
    yield from map(Kernel.of, ("dequantize", "read_only"))
    yield from (Kernel.of("amax", kind=kind) for kind in FLOAT_KINDS)
    yield from itertools.starmap(
        convert.quantize_kernel, itertools.product(FLOAT_KINDS, FP4_KINDS, (False, True))
    )
    chosen = [v for v in variants.every_variant() if gpu.is_hopper or v.suits_any_chip]
    if not every_variant:
        plain = Layout.PLAIN, Layout.PLAIN, max(v.scale_width for v in chosen)
        chosen = [v for v in chosen if (v.code_layout, v.scale_layout, v.scale_width) == plain]
    depth, deeper = GEMV_DEPTHS
    for variant in chosen:
        yield from (variant.gemv_kernel(token_tiles, depth, False) for token_tiles in (1, 2))
        if variant.source.copies:
            yield from (variant.gemv_kernel(token_tiles, depth, True) for token_tiles in (1, 2))
        if 2 * GEMV_WARPS * deeper * variant.gemv_slot_bytes < gpu.shared_bytes:  # two blocks must fit
            yield variant.gemv_kernel(1, deeper, False)
    if gpu.is_hopper:
        yield from _hopper_kernels(chosen)


def _hopper_kernels(chosen: list[variants.Variant]) -> Iterator[Kernel]:
    yield Kernel.of("generic")
    yield from (Kernel.of("stage_tokens", source=source) for source in TokenSource)
    yield from folding.kernels()
    for variant, tile in itertools.product(chosen, config.GEMM_TILES):
        if not tile.fp8 or variant.format is Kind.MXFP4:
            yield from (variant.gemm_kernel(tile, decoding) for decoding in tile.decodings)
