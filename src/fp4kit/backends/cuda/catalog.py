"""Lists every kernel that planning can ask for, so that tests and `fp4kit compile` can build them."""

import itertools
from collections.abc import Iterator

from ...runtime.device import GpuFacts
from ..common import linear_lists
from ..common.abi import FLOAT_KINDS, Kind, Layout
from . import convert, variants
from .heuristics import gemm_config, grouped_config, moe_config
from .heuristics.config import Decoding, Output, XSource
from .heuristics.gemv_config import GEMV_STAGES, GEMV_WARPS
from .heuristics.mma_gemm_config import usable_tiles
from .jit.compiler import Kernel
from .launch import fp8_launches, moe_launches


def kernels(gpu: GpuFacts, every_variant: bool = True) -> Iterator[Kernel]:
    """Without `every_variant`, the matmuls are only those for plain weights with aligned scales."""
    yield from map(Kernel.of, ("dequantize", "read_only"))
    yield from (Kernel.of("amax", kind=kind) for kind in FLOAT_KINDS)
    yield from convert.quantize_kernels()
    chosen = [v for v in variants.every_variant() if gpu.is_hopper or v.suits_any_chip]
    if not every_variant:
        plain = Layout.PLAIN, Layout.PLAIN, max(v.scale_alignment for v in chosen)
        chosen = [v for v in chosen if (v.code_layout, v.scale_layout, v.scale_alignment) == plain]
    stages = GEMV_STAGES[0]
    for variant in chosen:
        yield from (variant.gemv_kernel(m_tiles, stages, False) for m_tiles in (1, 2))
        if variant.source.copies:
            yield from (variant.gemv_kernel(m_tiles, stages, True) for m_tiles in (1, 2))
        yield from (variant.gemv_kernel(1, more, False) for more in _gemv_stages(variant, gpu)[1:])
    if gpu.is_hopper:
        yield from _hopper_kernels(chosen)
        yield from _moe_kernels(chosen)
    else:
        yield from dict.fromkeys(_mma_gemm_kernels(chosen, gpu))


def _mma_gemm_kernels(chosen: list[variants.Variant], gpu: GpuFacts) -> Iterator[Kernel]:
    for variant in chosen:
        if variant.source.copies:
            tiles = usable_tiles(gpu.shared_bytes, variant.has_simple_scales)
            yield from itertools.starmap(variant.mma_gemm_kernel, tiles)


def _hopper_kernels(chosen: list[variants.Variant]) -> Iterator[Kernel]:
    yield Kernel.of("generic")
    yield from (Kernel.of("interleave_x", x_source=source) for source in XSource)
    yield from fp8_launches.kernels()
    for variant, tile in itertools.product(chosen, gemm_config.GEMM_TILES):
        if tile.suits(variant.source) and (
            not tile.fp8 or variant.source.copies or variant.format is Kind.MXFP4
        ):
            yield from (variant.gemm_kernel(tile, decoding) for decoding in tile.decodings)


def _moe_kernels(chosen: list[variants.Variant]) -> Iterator[Kernel]:
    yield Kernel.of("grouped_generic")
    yield from (Kernel.of("moe_permute", id_bytes=size) for size in (4, 8))
    yield from itertools.starmap(moe_launches.unpermute_kernel, itertools.product((2, 4), (False, True)))
    for variant in chosen:
        yield from dict.fromkeys((*_grouped_kernels(variant), *_layer_kernels(variant)))
    for tile, max_problems in itertools.product(grouped_config.TILES, linear_lists.CAPACITIES):
        yield variants.LISTED.grouped_kernel(tile, Decoding.INTERLEAVED, Output.PLAIN_16_BITS, max_problems)


def _grouped_kernels(variant: variants.Variant) -> Iterator[Kernel]:
    plain_outputs = (Output.PLAIN_16_BITS,) if variant.gated else (Output.PLAIN_16_BITS, Output.PLAIN_FLOAT32)
    for output in *plain_outputs, Output.ANY_OUTPUT:
        for decoding in Decoding:
            if decoding is not Decoding.TO_FP8 or variant.source.copies:
                tiles = grouped_config.tiles_for(decoding, output)
                yield from (variant.grouped_kernel(tile, decoding, output) for tile in tiles)


def _layer_kernels(variant: variants.Variant) -> Iterator[Kernel]:
    """These are the matmuls of moe.py's routes."""
    if variant.source is XSource.EXPAND_FP4:
        return
    yield variant.moe_gemv_kernel("moe_gemv", moe_config.MOE_GEMV_STAGES)
    if variant.has_windows:
        return
    yield variant.moe_gemv_kernel("slot_gemv", moe_config.SLOT_GEMV_STAGES[variant.gated])
    if not variant.source.copies:
        return
    tiles = moe_config.TILES + moe_config.FP8_TILES
    if variant.gated:
        for tile in tiles + moe_config.GATHERING_TILES + moe_config.FP8_GATHERING_TILES:
            yield variant.grouped_kernel(tile, tile.decodings[-1], Output.PLAIN_16_BITS)
        return
    outputs = [Output.PLAIN_FLOAT32] + [Output.SLOT_VALUES] * (variant.source is XSource.COPY_BFLOAT16)
    for tile, output in itertools.product(tiles, outputs):
        yield from (variant.grouped_kernel(tile, decoding, output) for decoding in tile.decodings)


def _gemv_stages(variant: variants.Variant, gpu: GpuFacts) -> tuple[int, ...]:
    """gemv gets the more ring only if two CTAs with it can fit an SM."""
    fits = 2 * GEMV_WARPS * GEMV_STAGES[1] * variant.gemv_stage_bytes < gpu.shared_bytes
    return GEMV_STAGES if fits else GEMV_STAGES[:1]
