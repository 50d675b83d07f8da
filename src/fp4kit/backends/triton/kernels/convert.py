"""The kernels of quantize and dequantize. A program converts one tile of BLOCK_M rows by BLOCK_K columns.

Layout. The float tensor has contiguous, 16-byte aligned rows. `quantize` writes plain codes, and scales in
any layout. `dequantize` reads codes and scales in any layout. K is always a multiple of 16, and
`k // 16 * 16` shows that to the compiler, so that it vectorizes masked loads and stores.

Bounds. All three kernels are bound by memory.
"""

import triton
import triton.language as tl

from ..arguments import ConversionAddresses, ConversionSizes, OperandAddresses
from .decode import decode_and_scale, decode_scales
from .encode import is_finite, magnitude_bits, quantize_mxfp4, quantize_nvfp4
from .operands import (
    NVFP4,
    Operand,
    block_size,
    byte_pointers,
    clamped_range,
    float_pointers,
    float_type,
    int32_pointer,
    is_given,
    load_global_scales,
    operand_at,
)


@triton.jit
def find_amax(
    ptrs: ConversionAddresses,
    sizes: ConversionSizes,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The first pass for an automatic NVFP4 global scale, which depends on the largest finite magnitude.

    Each program loops over tiles and writes one partial maximum, as float32 bits, so it needs no atomics.
    """
    largest = tl.zeros((BLOCK_M, BLOCK_K), tl.int32)
    for tile in range(tl.program_id(0), sizes.tiles, tl.num_programs(0)):
        floats, _, first_m, first_k = _find_tile(ptrs, sizes, tile, BLOCK_M, BLOCK_K)
        bits = magnitude_bits(_load_tile(floats, sizes, first_m, first_k, KIND, BLOCK_M, BLOCK_K))
        largest = tl.maximum(largest, tl.where(is_finite(bits), bits, 0))
    tl.store(int32_pointer(ptrs.partial_maxima) + tl.program_id(0), tl.max(largest))


@triton.jit
def quantize(
    ptrs: ConversionAddresses,
    sizes: ConversionSizes,
    KIND: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MAX_PARTIALS: tl.constexpr,
) -> None:
    """Writes the scales straight into their layout. The grid covers that layout's padding too."""
    BLOCK_SIZE: tl.constexpr = block_size(FORMAT)

    # Load the tile.
    floats, q, first_m, first_k = _find_tile(ptrs, sizes, tl.program_id(0), BLOCK_M, BLOCK_K)
    values = _load_tile(floats, sizes, first_m, first_k, KIND, BLOCK_M, BLOCK_K)
    blocks = values.reshape(BLOCK_M, BLOCK_K // BLOCK_SIZE, BLOCK_SIZE)

    # Quantize it.
    if FORMAT == NVFP4:
        if is_given(ptrs.partial_maxima):
            # Every program derives the global scale for itself, and the first one stores it.
            global_scale = _automatic_global_scale(ptrs.partial_maxima, sizes.partials, MAX_PARTIALS)
            global_scale_ptr = tl.cast(ptrs.q.global_scale, tl.pointer_type(tl.float32))
            tl.store(global_scale_ptr, global_scale, tl.program_id(0) == 0)
            global_scales = tl.zeros((BLOCK_M,), tl.float32) + global_scale
        else:
            global_scales = load_global_scales(q, clamped_range(first_m, BLOCK_M, sizes.m))
        codes, scales = quantize_nvfp4(blocks, global_scales[:, None])
    else:
        codes, scales = quantize_mxfp4(blocks, sizes.rule_carry)

    # Store the codes.
    offs_m = first_m + tl.arange(0, BLOCK_M)
    k = sizes.k // 16 * 16
    offs_bytes = first_k // 2 + tl.arange(0, BLOCK_K // 2)
    row_ptrs = tl.multiple_of(q.data + offs_m * q.layout.data.row, 8)
    tl.store(row_ptrs[:, None] + offs_bytes[None, :], codes, _mask(offs_m, sizes.m, offs_bytes, k // 2))

    # Store the scales, and the padding byte wherever their layout reaches past the tensor.
    offs_blocks = first_k // BLOCK_SIZE + tl.arange(0, BLOCK_K // BLOCK_SIZE)
    in_tensor = _mask(offs_m, sizes.m, offs_blocks, k // BLOCK_SIZE)
    scales = tl.where(in_tensor, scales, tl.cast(sizes.padding_byte, tl.uint8))
    in_buffer = _mask(offs_m, sizes.padded_m, offs_blocks, sizes.padded_blocks)
    tl.store(byte_pointers(q.scales, q.layout.scales, offs_m, offs_blocks), scales, in_buffer)


@triton.jit
def dequantize(
    ptrs: ConversionAddresses,
    sizes: ConversionSizes,
    KIND: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    BLOCK_SIZE: tl.constexpr = block_size(FORMAT)

    # Load the tile, and decode it to float32.
    floats, q, first_m, first_k = _find_tile(ptrs, sizes, tl.program_id(0), BLOCK_M, BLOCK_K)
    clamped_m = clamped_range(first_m, BLOCK_M, sizes.m)
    offs_bytes = clamped_range(first_k // 2, BLOCK_K // 2, sizes.k // 2)
    offs_blocks = clamped_range(first_k // BLOCK_SIZE, BLOCK_K // BLOCK_SIZE, sizes.k // BLOCK_SIZE)
    codes = tl.load(byte_pointers(q.data, q.layout.data, clamped_m, offs_bytes))
    scales = decode_scales(tl.load(byte_pointers(q.scales, q.layout.scales, clamped_m, offs_blocks)), FORMAT)
    values = decode_and_scale(codes, scales) * load_global_scales(q, clamped_m)[:, None]

    # Round and store.
    offs_m = first_m + tl.arange(0, BLOCK_M)
    offs_k = first_k + tl.arange(0, BLOCK_K)
    mask = _mask(offs_m, sizes.m, offs_k, sizes.k // 16 * 16)
    tl.store(float_pointers(floats, offs_m, offs_k, KIND), values.to(float_type(KIND)), mask)


@triton.jit
def _find_tile(
    ptrs: ConversionAddresses,
    sizes: ConversionSizes,
    tile: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[Operand, Operand, tl.tensor, tl.tensor]:
    """Returns the tile's float matrix, its FP4 matrix, its first row and its first column."""
    batch_and_m_tile = tile // sizes.k_tiles
    batch = batch_and_m_tile // sizes.m_tiles
    # A float matrix has no scales, so its other two pointers are never used.
    floats = operand_at(OperandAddresses(ptrs.floats, ptrs.floats, ptrs.floats), sizes.floats, batch)
    q = operand_at(ptrs.q, sizes.q, batch)
    return floats, q, batch_and_m_tile % sizes.m_tiles * BLOCK_M, tile % sizes.k_tiles * BLOCK_K


@triton.jit
def _load_tile(
    floats: Operand,
    sizes: ConversionSizes,
    first_m: tl.tensor,
    first_k: tl.tensor,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    offs_m = first_m + tl.arange(0, BLOCK_M)
    offs_k = first_k + tl.arange(0, BLOCK_K)
    mask = _mask(offs_m, sizes.m, offs_k, sizes.k // 16 * 16)
    return tl.load(float_pointers(floats, offs_m, offs_k, KIND), mask, 0.0).to(tl.float32)


@triton.jit
def _mask(rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, column_count: tl.tensor) -> tl.tensor:
    return (rows < row_count)[:, None] & (columns < column_count)[None, :]


@triton.jit
def _automatic_global_scale(
    partial_maxima: tl.tensor, count: tl.tensor, MAX_COUNT: tl.constexpr
) -> tl.tensor:
    """Returns the scale that maps the largest magnitude to the largest code, 6, times the largest scale, 448.

    A tensor of zeros gets 1, and a ratio that underflows becomes the smallest subnormal.
    """
    indices = tl.arange(0, MAX_COUNT)
    amax = tl.max(tl.load(int32_pointer(partial_maxima) + indices, indices < count, 0))
    ratio_bits = tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0 * 448.0).to(tl.int32, bitcast=True)
    return tl.where(amax == 0, 1.0, tl.maximum(ratio_bits, 1).to(tl.float32, bitcast=True))
