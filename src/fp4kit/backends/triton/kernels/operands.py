"""How kernels address tensors: any strides and every vendor's layout, as stored.

Pointers are to bytes, and arguments.py has their geometry. A tensor that was not given is null, and its
strides must be zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common import abi
from ..arguments import Addresses, Geometry, Layout, OperandLayout, PerRow

BFLOAT16 = tl.constexpr(abi.Kind.BFLOAT16.value)
FLOAT16 = tl.constexpr(abi.Kind.FLOAT16.value)
FLOAT32 = tl.constexpr(abi.Kind.FLOAT32.value)
NVFP4 = tl.constexpr(abi.Kind.NVFP4.value)
MXFP4 = tl.constexpr(abi.Kind.MXFP4.value)


class Operand(NamedTuple):
    """One matrix of a batch."""

    data: tl.tensor
    scales: tl.tensor
    global_scale: tl.tensor
    layout: OperandLayout


class Projection(NamedTuple):
    weights: Operand
    bias: tl.tensor
    bias_layout: PerRow


class LinearArgs(NamedTuple):
    """One entry of a batch. Unless gated, `up` is absent."""

    x: Operand
    gate: Projection
    up: Projection
    out: tl.tensor
    geometry: Geometry


@triton.constexpr_function
def block_size(format: int) -> int:
    return 16 if format == abi.Kind.NVFP4 else 32


@triton.constexpr_function
def float_type(kind: int) -> tl.dtype:
    return (tl.bfloat16, tl.float16, tl.float32)[kind]


@triton.jit
def operand_at(
    data: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, layout: OperandLayout, batch: tl.tensor
) -> Operand:
    return Operand(
        data + batch * layout.data.batch,
        scales + batch * layout.scales.batch,
        global_scale + batch * layout.global_scale.batch,
        layout,
    )


@triton.jit
def product_at(a: Addresses, g: Geometry, batch: tl.tensor) -> LinearArgs:
    gate = operand_at(a.gate, a.gate_scales, a.gate_global_scale, g.gate, batch)
    up = operand_at(a.up, a.up_scales, a.up_global_scale, g.up, batch)
    return LinearArgs(
        operand_at(a.x, a.x_scales, a.x_global_scale, g.x, batch),
        Projection(gate, a.gate_bias + batch * g.gate_bias.batch, g.gate_bias),
        Projection(up, a.up_bias + batch * g.up_bias.batch, g.up_bias),
        a.out + batch * g.out.batch,
        g,
    )


@triton.jit
def row_offsets(layout: Layout, rows: tl.tensor) -> tl.tensor:
    low = (rows & 15) * layout.row + (rows >> 4 & 1) * layout.rows_16
    return low + (rows >> 5 & 3) * layout.rows_32 + (rows >> 7) * layout.rows_128


@triton.jit
def column_offsets(layout: Layout, columns: tl.tensor) -> tl.tensor:
    low = (columns & 3) * layout.column + (columns >> 2 & 1) * layout.columns_4
    return low + (columns >> 3 & 1) * layout.columns_8 + (columns >> 4) * layout.columns_16


@triton.jit
def pointers(data: tl.tensor, layout: Layout, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (data + row_offsets(layout, rows))[:, None] + column_offsets(layout, columns)[None, :]


@triton.jit
def float_pointers(x: Operand, rows: tl.tensor, columns: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Float tensors always have contiguous rows that start on 16 bytes."""
    starts = tl.multiple_of(x.data + rows * x.layout.data.row, 16)
    return starts.to(tl.pointer_type(float_type(KIND)))[:, None] + columns[None, :]


@triton.jit
def is_given(data: tl.tensor) -> tl.tensor:
    return data.to(tl.int64) != 0


@triton.jit
def load_global_scales(q: Operand, rows: tl.tensor) -> tl.tensor:
    addresses = (q.global_scale + rows * q.layout.global_scale.row).to(tl.pointer_type(tl.float32))
    return tl.load(addresses, is_given(q.global_scale), 1.0)


@triton.jit
def load_biases(projection: Projection, rows: tl.tensor) -> tl.tensor:
    layout = projection.bias_layout
    return load_floats(projection.bias + rows * layout.row, layout.kind, is_given(projection.bias))


@triton.jit
def load_floats(addresses: tl.tensor, kind: tl.tensor, given: tl.tensor) -> tl.tensor:
    """In float32, and 0 where they are not given."""
    wide = tl.load(addresses.to(tl.pointer_type(tl.float32)), given & (kind == FLOAT32), 0.0)
    bits = tl.load(addresses.to(tl.pointer_type(tl.int16)), given & (kind != FLOAT32), 0)
    bfloat, half = bits.to(tl.bfloat16, bitcast=True), bits.to(tl.float16, bitcast=True)
    return tl.where(
        kind == FLOAT32, wide, tl.where(kind == FLOAT16, half.to(tl.float32), bfloat.to(tl.float32))
    )


@triton.jit
def store_floats(
    starts: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    kind: tl.tensor,
    MAY_BE_FLOAT32: tl.constexpr = True,
) -> None:
    """Into the contiguous rows at `starts`."""
    at = columns[None, :]
    if MAY_BE_FLOAT32 and kind == FLOAT32:
        tl.store(starts.to(tl.pointer_type(tl.float32))[:, None] + at, values, inside)
    elif kind == FLOAT16:
        tl.store(starts.to(tl.pointer_type(tl.float16))[:, None] + at, values.to(tl.float16), inside)
    else:
        tl.store(starts.to(tl.pointer_type(tl.bfloat16))[:, None] + at, values.to(tl.bfloat16), inside)


@triton.jit
def clamped_range(first: tl.tensor, COUNT: tl.constexpr, end: tl.tensor) -> tl.tensor:
    """Past the end it repeats the last index, so loads need no mask. Those results are never stored."""
    return tl.minimum(first + tl.arange(0, COUNT), end - 1)
