"""How the kernels address tensors as they are stored, with any strides and in every vendor's layout.

Pointers are to bytes, and ../arguments.py describes the strides. A tensor that was not given has a null
pointer, and its strides must be zero so that the pointer stays null.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common import abi
from ..arguments import Addresses, Geometry, Layout, OperandAddresses, OperandLayout, PerRow

BFLOAT16 = tl.constexpr(abi.Kind.BFLOAT16.value)
FLOAT16 = tl.constexpr(abi.Kind.FLOAT16.value)
FLOAT32 = tl.constexpr(abi.Kind.FLOAT32.value)
NVFP4 = tl.constexpr(abi.Kind.NVFP4.value)
MXFP4 = tl.constexpr(abi.Kind.MXFP4.value)


class Operand(NamedTuple):
    """One matrix of a batch. `data` points to its codes, or to its floats."""

    data: tl.tensor
    scales: tl.tensor
    global_scale: tl.tensor
    layout: OperandLayout


class Projection(NamedTuple):
    weights: Operand
    bias: tl.tensor
    bias_layout: PerRow


class Gemm(NamedTuple):
    """The tensors of one entry of a batch, or of one group. Without gating, `gate` is the only projection."""

    x: Operand
    gate: Projection
    up: Projection
    out: tl.tensor
    geometry: Geometry


@triton.constexpr_function
def block_size(format: int) -> int:
    """The number of columns that share a scale."""
    return 16 if format == abi.Kind.NVFP4 else 32


@triton.constexpr_function
def float_type(kind: int) -> tl.dtype:
    return (tl.bfloat16, tl.float16, tl.float32)[kind]


@triton.jit
def operand_at(ptrs: OperandAddresses, layout: OperandLayout, batch: tl.tensor) -> Operand:
    return Operand(
        ptrs.data + batch * layout.data.batch,
        ptrs.scales + batch * layout.scales.batch,
        ptrs.global_scale + batch * layout.global_scale.batch,
        layout,
    )


@triton.jit
def gemm_at(ptrs: Addresses, geometry: Geometry, batch: tl.tensor) -> Gemm:
    gate = operand_at(ptrs.gate.weights, geometry.gate.weights, batch)
    up = operand_at(ptrs.up.weights, geometry.up.weights, batch)
    return Gemm(
        operand_at(ptrs.x, geometry.x, batch),
        Projection(gate, ptrs.gate.bias + batch * geometry.gate.bias.batch, geometry.gate.bias),
        Projection(up, ptrs.up.bias + batch * geometry.up.bias.batch, geometry.up.bias),
        ptrs.out + batch * geometry.out.batch,
        geometry,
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
def byte_pointers(data: tl.tensor, layout: Layout, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Returns [rows, columns] pointers into a matrix of code bytes or of scale bytes."""
    return (data + row_offsets(layout, rows))[:, None] + column_offsets(layout, columns)[None, :]


@triton.jit
def float_pointers(x: Operand, rows: tl.tensor, columns: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Returns [rows, columns] pointers into a float matrix. Its rows are contiguous and 16-byte aligned."""
    row_ptrs = tl.multiple_of(x.data + rows * x.layout.data.row, 16)
    return row_ptrs.to(tl.pointer_type(float_type(KIND)))[:, None] + columns[None, :]


@triton.jit
def int32_pointer(address: tl.tensor) -> tl.tensor:
    return tl.cast(address, tl.pointer_type(tl.int32))


@triton.jit
def is_given(data: tl.tensor) -> tl.tensor:
    return data.to(tl.int64) != 0


@triton.jit
def load_global_scales(q: Operand, rows: tl.tensor) -> tl.tensor:
    """An operand without a global scale gives ones."""
    ptrs = (q.global_scale + rows * q.layout.global_scale.row).to(tl.pointer_type(tl.float32))
    return tl.load(ptrs, is_given(q.global_scale), 1.0)


@triton.jit
def load_biases(projection: Projection, rows: tl.tensor) -> tl.tensor:
    layout = projection.bias_layout
    return load_floats(projection.bias + rows * layout.row, layout.kind, is_given(projection.bias))


@triton.jit
def load_floats(ptrs: tl.tensor, kind: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads floats whose dtype is known only at run time, and returns them as float32. Masked ones are 0."""
    as_float32 = tl.load(ptrs.to(tl.pointer_type(tl.float32)), mask & (kind == FLOAT32), 0.0)
    bits = tl.load(ptrs.to(tl.pointer_type(tl.int16)), mask & (kind != FLOAT32), 0)
    as_bfloat16 = bits.to(tl.bfloat16, bitcast=True)
    as_float16 = bits.to(tl.float16, bitcast=True)
    return tl.where(
        kind == FLOAT32,
        as_float32,
        tl.where(kind == FLOAT16, as_float16.to(tl.float32), as_bfloat16.to(tl.float32)),
    )


@triton.jit
def store_floats(
    row_ptrs: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    kind: tl.tensor,
    MAY_BE_FLOAT32: tl.constexpr = True,
) -> None:
    """Stores float32 `values` into contiguous rows whose dtype is known only at run time."""
    offsets = columns[None, :]
    if MAY_BE_FLOAT32 and kind == FLOAT32:
        tl.store(row_ptrs.to(tl.pointer_type(tl.float32))[:, None] + offsets, values, mask)
    elif kind == FLOAT16:
        tl.store(row_ptrs.to(tl.pointer_type(tl.float16))[:, None] + offsets, values.to(tl.float16), mask)
    else:
        tl.store(row_ptrs.to(tl.pointer_type(tl.bfloat16))[:, None] + offsets, values.to(tl.bfloat16), mask)


@triton.jit
def clamped_range(first: tl.tensor, COUNT: tl.constexpr, end: tl.tensor) -> tl.tensor:
    """Returns COUNT indices from `first`, with `end - 1` in the place of any that would be out of range.

    Loads then need no mask. The results for the repeated index are never stored.
    """
    return tl.minimum(first + tl.arange(0, COUNT), end - 1)
