"""Loading a step of a tile through pointers.

A step starts on a multiple of its size, so in every layout it lies at one offset from the first step.
Past `end_k`, everything reads as zeros: padding may hold NaN. Codes are ALIGNED if they lie in aligned
runs of 16 bytes.
"""

import triton
import triton.language as tl

from ..arguments import Layout
from .operands import Operand, block_size, column_offsets, pointers, row_offsets


@triton.jit
def code_pointers(q: Operand, rows: tl.tensor, ALIGNED: tl.constexpr, STEP_K: tl.constexpr) -> tl.tensor:
    """Of the first step."""
    layout, columns = q.layout.data, tl.arange(0, STEP_K // 2)
    if ALIGNED:  # the same, spelled so that the compiler sees the runs
        starts = tl.multiple_of(q.data + row_offsets(layout, rows), 16)
        run_stride = tl.cast(layout.columns_16, tl.int32) // 16 * 16
        first = starts[:, None] + (columns // 16 * run_stride + columns % 16)[None, :]
    else:
        first = pointers(q.data, layout, rows, columns)
    return first


@triton.jit
def load_code_step(
    first: tl.tensor, layout: Layout, step: tl.tensor, end_k: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = first.shape[1]
    offset, left = step * (BYTES // 16) * layout.columns_16, (end_k >> 1) - step * BYTES
    if ALIGNED:
        offset, left = tl.multiple_of(offset, 16), (end_k >> 5) * 16 - step * BYTES
    return tl.load(first + offset, (tl.arange(0, BYTES) < left)[None, :], 0)


@triton.jit
def load_scale_step(
    first: tl.tensor,
    layout: Layout,
    step: tl.tensor,
    end_k: tl.tensor,
    FORMAT: tl.constexpr,
    STEP_K: tl.constexpr,
) -> tl.tensor:
    """`first` may point at each scale several times in a row."""
    BLOCKS: tl.constexpr = STEP_K // block_size(FORMAT)
    blocks = tl.arange(0, first.numel) // (first.shape[1] // BLOCKS) % BLOCKS
    # Given a matrix of bytes with unknown strides, Triton would deal neighbouring lanes different rows.
    flat = first.reshape(first.numel) + column_offsets(layout, step * BLOCKS)
    inside = blocks < end_k // block_size(FORMAT) - step * BLOCKS
    return tl.load(flat, inside, 0).reshape(first.shape)


@triton.jit
def load_token_step(first: tl.tensor, step: tl.tensor, end_k: tl.tensor) -> tl.tensor:
    """Of floats."""
    STEP_K: tl.constexpr = first.shape[1]
    inside = tl.arange(0, STEP_K) < (end_k >> 4) * 16 - step * STEP_K
    return tl.load(first + step * STEP_K, inside[None, :], 0.0)


@triton.jit
def load_codes(
    q: Operand, rows: tl.tensor, step: tl.tensor, end_k: tl.tensor, STEP_K: tl.constexpr
) -> tl.tensor:
    return load_code_step(code_pointers(q, rows, True, STEP_K), q.layout.data, step, end_k, True)


@triton.jit
def load_scales(
    q: Operand, rows: tl.tensor, step: tl.tensor, end_k: tl.tensor, FORMAT: tl.constexpr, STEP_K: tl.constexpr
) -> tl.tensor:
    first = pointers(q.scales, q.layout.scales, rows, tl.arange(0, STEP_K // block_size(FORMAT)))
    return load_scale_step(first, q.layout.scales, step, end_k, FORMAT, STEP_K)
