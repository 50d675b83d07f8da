"""Loads one step of a tile (BLOCK_K columns) through pointers.

A step starts at a multiple of its own size. So in every layout, its pointers are those of step 0 plus one
offset, and a main loop computes the pointers only once. Columns from `end_k` on read as zeros, because a
layout's padding may hold NaN.

ALIGNED_CODES promises that the codes lie in aligned runs of 16 bytes, so that their loads can be vectorized.
"""

import triton
import triton.language as tl

from ..arguments import Layout
from .operands import Operand, block_size, byte_pointers, column_offsets, row_offsets


@triton.jit
def code_pointers(
    q: Operand, rows: tl.tensor, ALIGNED_CODES: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Returns [rows, BLOCK_K / 2] pointers to the code bytes of step 0."""
    layout = q.layout.data
    columns = tl.arange(0, BLOCK_K // 2)
    if ALIGNED_CODES:
        # These are the pointers of the other branch, written so that the compiler sees the aligned runs.
        row_ptrs = tl.multiple_of(q.data + row_offsets(layout, rows), 16)
        run_stride = tl.cast(layout.columns_16, tl.int32) // 16 * 16
        ptrs = row_ptrs[:, None] + (columns // 16 * run_stride + columns % 16)[None, :]
    else:
        ptrs = byte_pointers(q.data, layout, rows, columns)
    return ptrs


@triton.jit
def load_code_step(
    ptrs: tl.tensor, layout: Layout, step: tl.tensor, end_k: tl.tensor, ALIGNED_CODES: tl.constexpr
) -> tl.tensor:
    """`ptrs` point to the codes of step 0."""
    BYTES: tl.constexpr = ptrs.shape[1]
    offset = step * (BYTES // 16) * layout.columns_16
    bytes_left = (end_k >> 1) - step * BYTES
    if ALIGNED_CODES:
        # Both keep their values, and the compiler learns that they are multiples of 16.
        offset = tl.multiple_of(offset, 16)
        bytes_left = (end_k >> 5) * 16 - step * BYTES
    return tl.load(ptrs + offset, (tl.arange(0, BYTES) < bytes_left)[None, :], 0)


@triton.jit
def load_scale_step(
    ptrs: tl.tensor,
    layout: Layout,
    step: tl.tensor,
    end_k: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`ptrs` point to the scales of step 0. Neighbouring columns of `ptrs` may repeat a scale."""
    BLOCKS: tl.constexpr = BLOCK_K // block_size(FORMAT)
    blocks = tl.arange(0, ptrs.numel) // (ptrs.shape[1] // BLOCKS) % BLOCKS
    # The load is flat. For a matrix of unknown strides, Triton would give neighbouring lanes different rows.
    flat_ptrs = ptrs.reshape(ptrs.numel) + column_offsets(layout, step * BLOCKS)
    mask = blocks < end_k // block_size(FORMAT) - step * BLOCKS
    return tl.load(flat_ptrs, mask, 0).reshape(ptrs.shape)


@triton.jit
def load_float_step(ptrs: tl.tensor, step: tl.tensor, end_k: tl.tensor) -> tl.tensor:
    """`ptrs` point to the float activations of step 0."""
    BLOCK_K: tl.constexpr = ptrs.shape[1]
    # K is always a multiple of 16. The compiler must see that to vectorize a masked load.
    mask = tl.arange(0, BLOCK_K) < (end_k >> 4) * 16 - step * BLOCK_K
    return tl.load(ptrs + step * BLOCK_K, mask[None, :], 0.0)


@triton.jit
def load_codes(
    q: Operand, rows: tl.tensor, step: tl.tensor, end_k: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Returns [rows, BLOCK_K / 2] code bytes, which must lie in aligned runs."""
    return load_code_step(code_pointers(q, rows, True, BLOCK_K), q.layout.data, step, end_k, True)


@triton.jit
def load_scales(
    q: Operand,
    rows: tl.tensor,
    step: tl.tensor,
    end_k: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, blocks] scale bytes, from any layout and alignment."""
    ptrs = byte_pointers(q.scales, q.layout.scales, rows, tl.arange(0, BLOCK_K // block_size(FORMAT)))
    return load_scale_step(ptrs, q.layout.scales, step, end_k, FORMAT, BLOCK_K)
