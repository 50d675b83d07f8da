"""The kernels' arguments, as tuples that Triton flattens. The annotations give their types there.

Triton's tuples hide a field called `values` or `type`.
"""

from collections.abc import Sequence
from typing import NamedTuple, NewType

import torch

from ...core.problems import Gating
from ..common import abi
from ..common.abi import Kind

Address = NewType("Address", int)
Stride = NewType("Stride", int)  # in bytes
TRITON_TYPES = {Address: "*u8", Stride: "i64", int: "i32", float: "fp32"}


class Layout(NamedTuple):
    """Strides for each group of an index's bits. That describes plain matrices and every vendor's shuffle."""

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
    batch: Stride
    row: Stride
    kind: int


class OperandLayout(NamedTuple):
    data: Layout  # codes or floats
    scales: Layout
    global_scale: PerRow


class Addresses(NamedTuple):
    """Those of `abi.LinearArgs.pointers`, and that of any workspace, or of a grouped product's offsets."""

    x: Address
    x_scales: Address
    x_global_scale: Address
    gate: Address
    gate_scales: Address
    gate_global_scale: Address
    gate_bias: Address
    up: Address
    up_scales: Address
    up_global_scale: Address
    up_bias: Address
    out: Address
    workspace: Address


class Geometry(NamedTuple):
    x: OperandLayout
    gate: OperandLayout
    gate_bias: PerRow
    up: OperandLayout
    up_bias: PerRow
    out: PerRow  # its rows are contiguous
    batches: int
    tokens: int
    rows: int
    k: int
    gating: Gating  # only if grouped


class Schedule(NamedTuple):
    splits: int  # programs to a tile
    band: int  # tiles of tokens
    first_row: int  # of those that the launch takes
    rows: int


class ListedAddresses(NamedTuple):
    x: Address
    x_scales: Address
    w: Address
    w_scales: Address
    out: Address
    workspace: Address


class ListedSizes(NamedTuple):
    x_pitch: Stride
    w_pitch: Stride
    out_pitch: Stride
    expanded: Stride  # where its tokens lie in the workspace, in bfloat16
    tokens: int
    rows: int
    k: int
    first_program: int


class Matrix(NamedTuple):
    row: Stride
    column: Stride


class Slots(NamedTuple):
    ids: Matrix
    id_bytes: int
    tokens: int
    top_k: int
    experts: int


class GatheringAddresses(NamedTuple):
    ids: Address
    offsets: Address
    positions: Address
    data: Address
    scales: Address
    global_scale: Address
    sorted_data: Address
    sorted_scales: Address
    sorted_global_scale: Address
    workspace: Address


class Part(NamedTuple):
    """Of one of the tokens' tensors."""

    pitch: Stride
    size: int  # of a row, in bytes


class Gathering(NamedTuple):
    slots: Slots
    chunks: int
    data: Part
    scales: Part
    global_scale: Part


class CombiningAddresses(NamedTuple):
    data: Address
    ids: Address
    weights: Address
    positions: Address
    out: Address


class Combining(NamedTuple):
    slots: Slots
    weights: Matrix
    weight_kind: int
    out: PerRow
    columns: int


class ConversionAddresses(NamedTuple):
    floats: Address
    codes: Address
    scales: Address
    global_scale: Address
    partial_maxima: Address  # if given, the global scale is computed from them and written, instead of read


class Conversion(NamedTuple):
    floats: OperandLayout
    q: OperandLayout
    rows: int
    k: int
    padded_rows: int
    padded_blocks: int
    row_tiles: int
    column_tiles: int
    tiles: int
    partials: int
    rule_carry: int
    padding_byte: int


def addresses(tensors: Sequence[torch.Tensor | None]) -> tuple[int, ...]:
    return tuple([0 if each is None else each.data_ptr() or abi.refuse_null(each) for each in tensors])


def product_addresses(
    tensors: Sequence[torch.Tensor | None], workspace: torch.Tensor | None = None
) -> tuple[int, ...]:
    """Of the tensors that a runner takes, among which offsets have the place of the workspace."""
    return addresses(tensors if len(tensors) == len(Addresses._fields) else (*tensors, workspace))


def geometry(p: abi.LinearArgs) -> Geometry:
    gate, up = p.projections
    return Geometry(
        operand_layout(p.x),
        operand_layout(gate.weights),
        per_row(gate.bias, gate.bias_kind),
        operand_layout(up.weights),
        per_row(up.bias, up.bias_kind),
        per_row(p.out, p.out_kind),
        p.batches,
        p.m,
        p.n,
        p.k,
        Gating(p.gating.alpha, p.gating.limit, p.gating.shift),
    )


def operand_layout(x: abi.Operand) -> OperandLayout:
    values, scales = _plain(x.values), _plain(x.scales)
    if x.code_layout == abi.Layout.AITER:
        values = _with(values, row=16, columns_16=256)
    if x.scale_layout == abi.Layout.CUBLAS:
        scales = _with(scales, row=16, rows_16=256, rows_32=4, columns_4=512, columns_8=1024, columns_16=2048)
    elif x.scale_layout == abi.Layout.AITER:
        scales = _with(scales, row=4, rows_16=1, column=64, columns_4=2, columns_8=256, columns_16=512)
    return OperandLayout(values, scales, per_row(x.global_scale, Kind.FLOAT32))


def _plain(tensor: abi.Strided) -> Layout:
    rows, columns = (tensor.row * n for n in (1, 16, 32, 128)), (tensor.column * n for n in (1, 4, 8, 16))
    return Layout._make((tensor.batch, *rows, *columns))


def _with(layout: Layout, **strides: int) -> Layout:
    return layout._replace(**{name: Stride(stride) for name, stride in strides.items()})


def per_row(tensor: abi.Strided, kind: int) -> PerRow:
    return PerRow(tensor.batch, tensor.row, int(kind))
