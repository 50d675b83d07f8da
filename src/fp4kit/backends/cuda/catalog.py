"""Every kernel that planning can ask for."""

import itertools
from collections.abc import Iterator

from ...runtime.device import GpuFacts
from ..common import linear_lists
from ..common.abi import FLOAT_KINDS, FP4_KINDS, Kind, Layout
from . import convert, moe_permute, variants
from .heuristics import gemm_config, grouped_config
from .heuristics.config import Decoding, Output, TokenSource
from .heuristics.gemv_config import GEMV_DEPTHS, GEMV_WARPS
from .jit.compiler import Kernel
from .launch import folding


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
    depth = GEMV_DEPTHS[0]
    for variant in chosen:
        yield from (variant.gemv_kernel(token_tiles, depth, False) for token_tiles in (1, 2))
        if variant.source.copies:
            yield from (variant.gemv_kernel(token_tiles, depth, True) for token_tiles in (1, 2))
        yield from (variant.gemv_kernel(1, deeper, False) for deeper in _depths(variant, gpu)[1:])
    if gpu.is_hopper:
        yield from _hopper_kernels(chosen)
        yield from _expert_kernels(chosen, gpu)


def _hopper_kernels(chosen: list[variants.Variant]) -> Iterator[Kernel]:
    yield Kernel.of("generic")
    yield from (Kernel.of("stage_tokens", source=source) for source in TokenSource)
    yield from folding.kernels()
    for variant, tile in itertools.product(chosen, gemm_config.GEMM_TILES):
        if not tile.fp8 or variant.format is Kind.MXFP4:
            yield from (variant.gemm_kernel(tile, decoding) for decoding in tile.decodings)


def _expert_kernels(chosen: list[variants.Variant], gpu: GpuFacts) -> Iterator[Kernel]:
    yield Kernel.of("grouped_generic")
    yield from (Kernel.of("gather", id_bytes=size) for size in (4, 8))
    yield from (Kernel.of("combine", columns=columns) for columns in moe_permute.COMBINED_COLUMNS)
    for variant in chosen:
        if variant.source is not TokenSource.EXPAND_FP4:
            yield from (variant.gemv_kernel(1, depth, False, "slot_gemv") for depth in _depths(variant, gpu))
        outputs = [each for each in Output if not (variant.gated and each is Output.PLAIN_FLOAT32)]
        for output in outputs:
            for tile in grouped_config.tiles_for(output):
                yield from (variant.grouped_kernel(tile, decoding, output) for decoding in tile.decodings)
    for tile, capacity in itertools.product(grouped_config.TILES, linear_lists.CAPACITIES):
        yield variants.LISTED.grouped_kernel(tile, Decoding.PERMUTED, Output.PLAIN_16_BITS, capacity)


def _depths(variant: variants.Variant, gpu: GpuFacts) -> tuple[int, ...]:
    """A deeper ring only if two blocks fit."""
    fits = 2 * GEMV_WARPS * GEMV_DEPTHS[1] * variant.gemv_slot_bytes < gpu.shared_bytes
    return GEMV_DEPTHS if fits else GEMV_DEPTHS[:1]
