"""How every back end sees its tensors, in the structures that the CUDA and C kernels declare."""

import ctypes
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NoReturn

import torch

from ...core.tensor import FP4Tensor
from .interface import NeedsCopy


class Kind(IntEnum):
    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2
    NVFP4 = 3
    MXFP4 = 4
    E4M3 = 5
    E5M2 = 6


class Layout(IntEnum):
    PLAIN = 0
    CUBLAS = 1
    AITER = 2


FLOAT_KINDS = Kind.BFLOAT16, Kind.FLOAT16, Kind.FLOAT32
FP4_KINDS = Kind.NVFP4, Kind.MXFP4
KINDS: dict[torch.dtype | str, Kind] = {
    torch.bfloat16: Kind.BFLOAT16,
    torch.float16: Kind.FLOAT16,
    torch.float32: Kind.FLOAT32,
    "nvfp4": Kind.NVFP4,
    "mxfp4": Kind.MXFP4,
}


def fields(type_: type, names: str) -> list[tuple[str, type]]:
    return [(name, type_) for name in names.split()]


class Strided(ctypes.Structure):
    """A tensor as [batch, row, column]: its address, and its strides in bytes.

    Until a launch binds `data`, it holds only the address's low bits, since a plan may depend on alignment.
    """

    _fields_ = (("data", ctypes.c_uint64), *fields(ctypes.c_int64, "batch row column"))

    @property
    def has_narrow_pitch(self) -> bool:
        """Whether the row stride fits the 32 bits that the CUDA kernels' main loops keep for it."""
        return bool(self.row < 2**32)

    def rows_aligned(self, alignment: int, element_size: int = 1) -> bool:
        """Whether every row is contiguous and starts on a multiple of `alignment` bytes."""
        return bool(self.column == element_size and (self.data | self.batch | self.row) % alignment == 0)

    def suits_tma(self, element_size: int, batches: int, rows: int) -> bool:
        broadcast = (batches > 1 and self.batch == 0) or (rows > 1 and self.row == 0)
        return self.rows_aligned(16, element_size) and not broadcast


class Operand(ctypes.Structure):
    _fields_ = (
        *fields(Strided, "values scales global_scale"),
        *fields(ctypes.c_int, "kind code_layout scale_layout vectorized"),
    )

    @property
    def pointers(self) -> tuple[Strided, Strided, Strided]:
        return self.values, self.scales, self.global_scale


class Extent(ctypes.Structure):
    _fields_ = tuple(fields(ctypes.c_int64, "batches rows columns"))

    @property
    def size(self) -> int:
        return int(self.batches * self.rows * self.columns)


class Projection(ctypes.Structure):
    _fields_ = (("weights", Operand), ("bias", Strided), ("bias_kind", ctypes.c_int))


class Gating(ctypes.Structure):
    _fields_ = tuple(fields(ctypes.c_float, "alpha limit shift"))


class LinearArgs(ctypes.Structure):
    """A `Linear` problem as the kernels see it.

    In a grouped GEMM, `batches` counts the groups, `m` counts the rows of all of them, and x and out have no
    batch stride.
    """

    _fields_ = (
        ("x", Operand),
        ("projections", Projection * 2),
        ("out", Strided),
        *fields(ctypes.c_int, "out_kind batches m n k"),
        ("gating", Gating),
    )

    @property
    def pointers(self) -> tuple[Strided, ...]:
        first, second = self.projections
        return (
            *self.x.pointers,
            *first.weights.pointers,
            first.bias,
            *second.weights.pointers,
            second.bias,
            self.out,
        )


class Routing(ctypes.Structure):
    """A layer's choices of experts: `ids` are [tokens, top_k], of `id_bytes` each."""

    _fields_ = (("ids", Strided), *fields(ctypes.c_int, "id_bytes tokens top_k experts"))


def strided(tensor: torch.Tensor | None, shape: Sequence[int], batch_axes: int) -> Strided:
    """`tensor`, broadcast to `shape`, as [the first batch_axes axes, the axes up to the last, the last].

    Raises NeedsCopy if one of those groups cannot be walked with one stride.
    """
    if tensor is None:
        return Strided()
    strides = (tensor if tensor.shape == shape else tensor.expand(*shape)).stride()
    axes = list(zip(shape, strides, strict=True))
    size = tensor.element_size()
    batch, row = _merged_stride(axes[:batch_axes]), _merged_stride(axes[batch_axes:-1])
    column = axes[-1][1] if shape[-1] > 1 else 1
    return Strided(tensor.data_ptr() % 16, batch * size, row * size, column * size)


def per_row(tensor: torch.Tensor | None, shape: Sequence[int], batch_axes: int) -> Strided:
    """Describes a global scale or a bias, which has one value for each row of a tensor of `shape`."""
    return strided(None if tensor is None else tensor.unsqueeze(-1), (*shape[:-1], 1), batch_axes)


def operand(x: torch.Tensor | FP4Tensor, batch_axes: int) -> Operand:
    if isinstance(x, torch.Tensor):
        values = strided(x, x.shape, batch_axes)
        return Operand(values, kind=KINDS[x.dtype], vectorized=values.rows_aligned(16, x.element_size()))
    shuffled = x.scale_layout != "plain" or x.code_layout != "plain"
    if shuffled and math.prod(x.shape[batch_axes:-2]) > 1:
        raise NeedsCopy
    values, scale_bytes = strided(x.codes, x.codes.shape, batch_axes), x._scale_bytes()
    return Operand(
        values,
        strided(scale_bytes, scale_bytes.shape, batch_axes),
        per_row(x.global_scale, x.shape, batch_axes),
        kind=KINDS[x.format],
        code_layout=Layout[x.code_layout.upper()],
        scale_layout=Layout[x.scale_layout.upper()],
        vectorized=values.rows_aligned(4),
    )


def tensors(x: torch.Tensor | FP4Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """The tensors that are bound to `Operand.pointers`, in that order."""
    return (x.codes, x.scales, x.global_scale) if isinstance(x, FP4Tensor) else (x, None, None)


def span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def refuse_null(tensor: torch.Tensor) -> NoReturn:
    """A kernel would take a tensor with a null address for absent, and drop a bias or a scale."""
    raise ValueError(
        f"every tensor must have memory of its own, got one of shape {tuple(tensor.shape)} without"
    )


def _merged_stride(axes: list[tuple[int, int]]) -> int:
    merged = None
    for size, stride in axes:
        if size > 1:
            if merged is not None and merged != size * stride:
                raise NeedsCopy
            merged = stride
    return merged or 0
