"""Quantizing and dequantizing, a tile of rows and columns to a program.

Layout. Floats have contiguous, aligned rows. `quantize` writes plain codes, and scales in any layout;
`dequantize` reads any of both.

Bound by memory.
"""

import triton
import triton.language as tl

from ..arguments import Conversion, ConversionAddresses
from .decode import scale_values, scaled_values
from .encode import is_finite, magnitude_bits, quantize_mxfp4, quantize_nvfp4
from .operands import (
    NVFP4,
    Operand,
    block_size,
    clamped_range,
    float_pointers,
    float_type,
    is_given,
    load_global_scales,
    operand_at,
    pointers,
)


@triton.jit
def find_amax(
    a: ConversionAddresses, c: Conversion, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One partial maximum of the finite magnitudes for each program, so that nothing needs atomics."""
    largest = tl.zeros((ROWS, COLUMNS), tl.int32)
    for index in range(tl.program_id(0), c.tiles, tl.num_programs(0)):
        floats, _, first_row, first_k = _tile(a, c, index, ROWS, COLUMNS)
        bits = magnitude_bits(_load_floats(floats, c, first_row, first_k, KIND, ROWS, COLUMNS))
        largest = tl.maximum(largest, tl.where(is_finite(bits), bits, 0))
    tl.store(tl.cast(a.partial_maxima, tl.pointer_type(tl.int32)) + tl.program_id(0), tl.max(largest))


@triton.jit
def quantize(
    a: ConversionAddresses,
    c: Conversion,
    KIND: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_PARTIALS: tl.constexpr,
) -> None:
    """Writes scales straight into their layout. The tiles cover its padding too."""
    BLOCK: tl.constexpr = block_size(FORMAT)
    floats, q, first_row, first_k = _tile(a, c, tl.program_id(0), ROWS, COLUMNS)
    values = _load_floats(floats, c, first_row, first_k, KIND, ROWS, COLUMNS)
    blocks = values.reshape(ROWS, COLUMNS // BLOCK, BLOCK)
    if FORMAT == NVFP4:
        if is_given(a.partial_maxima):
            global_scale = _automatic_global_scale(a.partial_maxima, c.partials, MOST_PARTIALS)
            tl.store(
                tl.cast(a.global_scale, tl.pointer_type(tl.float32)), global_scale, tl.program_id(0) == 0
            )
            global_scales = tl.zeros((ROWS,), tl.float32) + global_scale
        else:
            global_scales = load_global_scales(q, clamped_range(first_row, ROWS, c.rows))
        codes, scales = quantize_nvfp4(blocks, global_scales[:, None])
    else:
        codes, scales = quantize_mxfp4(blocks, c.rule_carry)

    rows, k = first_row + tl.arange(0, ROWS), c.k // 16 * 16
    code_bytes = first_k // 2 + tl.arange(0, COLUMNS // 2)
    row_starts = tl.multiple_of(q.data + rows * q.layout.data.row, 8)
    tl.store(row_starts[:, None] + code_bytes[None, :], codes, _within(rows, c.rows, code_bytes, k // 2))
    columns = first_k // BLOCK + tl.arange(0, COLUMNS // BLOCK)
    scales = tl.where(_within(rows, c.rows, columns, k // BLOCK), scales, tl.cast(c.padding_byte, tl.uint8))
    in_buffer = _within(rows, c.padded_rows, columns, c.padded_blocks)
    tl.store(pointers(q.scales, q.layout.scales, rows, columns), scales, in_buffer)


@triton.jit
def dequantize(
    a: ConversionAddresses,
    c: Conversion,
    KIND: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = block_size(FORMAT)
    floats, q, first_row, first_k = _tile(a, c, tl.program_id(0), ROWS, COLUMNS)
    sources = clamped_range(first_row, ROWS, c.rows)
    code_bytes = clamped_range(first_k // 2, COLUMNS // 2, c.k // 2)
    blocks = clamped_range(first_k // BLOCK, COLUMNS // BLOCK, c.k // BLOCK)
    codes = tl.load(pointers(q.data, q.layout.data, sources, code_bytes))
    scales = scale_values(tl.load(pointers(q.scales, q.layout.scales, sources, blocks)), FORMAT)
    values = scaled_values(codes, scales) * load_global_scales(q, sources)[:, None]

    rows, columns = first_row + tl.arange(0, ROWS), first_k + tl.arange(0, COLUMNS)
    inside = _within(rows, c.rows, columns, c.k // 16 * 16)
    tl.store(float_pointers(floats, rows, columns, KIND), values.to(float_type(KIND)), inside)


@triton.jit
def _tile(
    a: ConversionAddresses, c: Conversion, index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[Operand, Operand, tl.tensor, tl.tensor]:
    """Both matrices, and the first row and column."""
    line = index // c.column_tiles
    batch = line // c.row_tiles
    floats = operand_at(a.floats, a.floats, a.floats, c.floats, batch)
    q = operand_at(a.codes, a.scales, a.global_scale, c.q, batch)
    return floats, q, line % c.row_tiles * ROWS, index % c.column_tiles * COLUMNS


@triton.jit
def _load_floats(
    floats: Operand,
    c: Conversion,
    first_row: tl.tensor,
    first_k: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    rows, columns = first_row + tl.arange(0, ROWS), first_k + tl.arange(0, COLUMNS)
    inside = _within(rows, c.rows, columns, c.k // 16 * 16)
    return tl.load(float_pointers(floats, rows, columns, KIND), inside, 0.0).to(tl.float32)


@triton.jit
def _within(rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, column_count: tl.tensor) -> tl.tensor:
    return (rows < row_count)[:, None] & (columns < column_count)[None, :]


@triton.jit
def _automatic_global_scale(partial_maxima: tl.tensor, count: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, MOST)
    amax = tl.max(tl.load(partial_maxima.to(tl.pointer_type(tl.int32)) + index, index < count, 0))
    ratio = tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0 * 448.0).to(tl.int32, bitcast=True)
    return tl.where(amax == 0, 1.0, tl.maximum(ratio, 1).to(tl.float32, bitcast=True))
