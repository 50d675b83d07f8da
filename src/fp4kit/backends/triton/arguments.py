"""The kernels' arguments. They are named tuples, which Triton flattens, and the annotations give their types.

Addresses change with every call, and all else is fixed when a plan is made. So each kernel takes a tuple of
addresses and, separately, tuples of sizes and strides. No field may be called `values` or `type`, because
Triton's tuples have attributes with those names.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NewType

import torch

from ...core.problems import Gating, Linear, Projection
from ...core.tensor import FP4Tensor
from ..common import abi
from ..common.abi import Kind

Address = NewType("Address", int)  # It is 0 for a tensor that was not given.
Stride = NewType("Stride", int)  # Strides are in bytes.
TRITON_TYPES = {Address: "*u8", Stride: "i64", int: "i32", float: "fp32"}


# The parts of a tensor.


class Layout(NamedTuple):
    """A stride for each group of bits of an index, which can describe plain matrices and vendors' swizzles.

    For example, `rows_32` is the stride of bits 5 and 6 of the row, and `rows_128` that of all higher bits.
    """

    batch: Stride
    row: Stride
    rows_16: Stride
    rows_32: Stride
    rows_128: Stride
    column: Stride
    columns_4: Stride
    columns_8: Stride
    columns_16: Stride


class PerRow(NamedTuple):
    """The strides and dtype of floats that need no column stride: a global scale, a bias, or an output."""

    batch: Stride
    row: Stride
    kind: int


class Matrix(NamedTuple):
    row: Stride
    column: Stride


class OperandAddresses(NamedTuple):
    data: Address  # These are the codes of an FP4 tensor, or the elements of a float one.
    scales: Address
    global_scale: Address


class OperandLayout(NamedTuple):
    data: Layout
    scales: Layout
    global_scale: PerRow


# The arguments of a GEMM.


class ProjectionAddresses(NamedTuple):
    weights: OperandAddresses
    bias: Address


class ProjectionLayout(NamedTuple):
    weights: OperandLayout
    bias: PerRow


class Addresses(NamedTuple):
    """Without gating, `gate` is the only projection, and `up` is null."""

    x: OperandAddresses
    gate: ProjectionAddresses
    up: ProjectionAddresses
    out: Address


class Geometry(NamedTuple):
    """In a grouped GEMM, `batches` counts the groups, and `m` counts the rows of all of them."""

    x: OperandLayout
    gate: ProjectionLayout
    up: ProjectionLayout
    out: PerRow
    batches: int
    m: int
    n: int
    k: int
    gating: Gating  # Only grouped GEMMs read it.


class Schedule(NamedTuple):
    """How programs map to tiles. See kernels/scheduler.py."""

    split_k: int  # So many programs share a tile.
    group_size_m: int
    # The launch computes `n` columns of the output, from `first_n` on. Only a panel's are not all of them.
    first_n: int
    n: int


# The arguments of one entry of a list of GEMMs.


class EntryAddresses(NamedTuple):
    x: Address
    x_scales: Address
    w: Address
    w_scales: Address
    out: Address
    workspace: Address  # All the entries share it.


class EntrySizes(NamedTuple):
    x_stride: Stride
    w_stride: Stride
    out_stride: Stride
    workspace_offset: Stride  # The entry's dequantized activations start here.
    m: int
    n: int
    k: int
    first_program: int


# The arguments of permute and unpermute.


class Routing(NamedTuple):
    """Describes the expert ids, which are [tokens, top_k]."""

    ids: Matrix
    id_bytes: int
    tokens: int
    top_k: int
    experts: int


class CopiedRows(NamedTuple):
    """Describes a tensor that has `size` contiguous bytes for each token. An absent one has the size 0."""

    stride: Stride
    size: int


class PermuteAddresses(NamedTuple):
    ids: Address
    offsets: Address
    positions: Address
    data: Address
    scales: Address
    global_scale: Address
    permuted_data: Address
    permuted_scales: Address
    permuted_global_scale: Address
    workspace: Address


class PermuteSizes(NamedTuple):
    routing: Routing
    chunks: int
    data: CopiedRows
    scales: CopiedRows
    global_scale: CopiedRows


class UnpermuteAddresses(NamedTuple):
    data: Address
    ids: Address
    weights: Address
    positions: Address  # It is null if the rows of `data` are in the order of the slots.
    out: Address


class UnpermuteSizes(NamedTuple):
    routing: Routing
    weights: Matrix
    weight_kind: int
    out: PerRow
    n: int


# The arguments of quantize and dequantize.


class ConversionAddresses(NamedTuple):
    floats: Address
    q: OperandAddresses
    partial_maxima: Address  # If these are given, `quantize` derives the global scale, and writes it.


class ConversionSizes(NamedTuple):
    floats: OperandLayout
    q: OperandLayout
    m: int
    k: int
    # A swizzled layout pads the scales to this shape.
    padded_m: int
    padded_blocks: int
    m_tiles: int
    k_tiles: int
    tiles: int
    partials: int  # There are so many partial maxima.
    rule_carry: int = 0
    padding_byte: int = 0


# The next functions run on every call. They return plain tuples, which are quicker to build than named ones.


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr() or abi.refuse_null(tensor)


def addresses(tensors: Sequence[torch.Tensor | None]) -> tuple[int, ...]:
    """Applies `address` to many tensors, without the cost of a call for each."""
    return tuple([0 if each is None else each.data_ptr() or abi.refuse_null(each) for each in tensors])


def fp4_addresses(q: FP4Tensor) -> tuple[int, int, int]:
    """Returns the fields of `OperandAddresses`."""
    return address(q.codes), address(q.scales), address(q.global_scale)


def gemm_addresses(
    problem: Linear, out: torch.Tensor, dequantized_x: torch.Tensor | None = None
) -> tuple[Any, ...]:
    """Returns the fields of `Addresses`. `dequantized_x` replaces the codes and scales of an FP4 x."""
    x = problem.x
    if not isinstance(x, FP4Tensor):
        x_addresses = address(x), 0, 0
    elif dequantized_x is None:
        x_addresses = fp4_addresses(x)
    else:
        x_addresses = address(dequantized_x), 0, address(x.global_scale)
    up = ((0, 0, 0), 0) if problem.up is None else _projection_addresses(problem.up)
    return x_addresses, _projection_addresses(problem.projection), up, address(out)


def _projection_addresses(projection: Projection) -> tuple[Any, ...]:
    return fp4_addresses(projection.w), address(projection.bias)


# The next functions run once, when a plan is made.


def geometry(args: abi.LinearArgs) -> Geometry:
    gate, up = (
        ProjectionLayout(operand_layout(projection.weights), per_row(projection.bias, projection.bias_kind))
        for projection in args.projections
    )
    return Geometry(
        x=operand_layout(args.x),
        gate=gate,
        up=up,
        out=per_row(args.out, args.out_kind),
        batches=args.batches,
        m=args.m,
        n=args.n,
        k=args.k,
        gating=Gating(args.gating.alpha, args.gating.limit, args.gating.shift),
    )


def operand_layout(x: abi.Operand) -> OperandLayout:
    """A swizzle reorders bytes only within a tile of rows, so the stride between such tiles stays plain."""
    data = _plain(x.values)
    if x.code_layout == abi.Layout.AITER:
        data = _with(data, row=16, columns_16=256)
    scales = _plain(x.scales)
    if x.scale_layout == abi.Layout.CUBLAS:
        scales = _with(scales, row=16, rows_16=256, rows_32=4, columns_4=512, columns_8=1024, columns_16=2048)
    elif x.scale_layout == abi.Layout.AITER:
        scales = _with(scales, row=4, rows_16=1, column=64, columns_4=2, columns_8=256, columns_16=512)
    return OperandLayout(data, scales, per_row(x.global_scale, Kind.FLOAT32))


def per_row(tensor: abi.Strided, kind: int) -> PerRow:
    return PerRow(tensor.batch, tensor.row, int(kind))


def _plain(tensor: abi.Strided) -> Layout:
    row_strides = (tensor.row * rows for rows in (1, 16, 32, 128))
    column_strides = (tensor.column * columns for columns in (1, 4, 8, 16))
    return Layout._make((tensor.batch, *row_strides, *column_strides))


def _with(layout: Layout, **strides: int) -> Layout:
    return layout._replace(**{name: Stride(stride) for name, stride in strides.items()})
