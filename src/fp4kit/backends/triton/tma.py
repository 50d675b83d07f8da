"""Blackwell's TMA descriptors: of codes, [batch, row, byte], and of scales in cuBLAS's tiles of 128 x 4."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...core.formats import FORMATS
from ..common import abi
from ..common.abi import Kind
from ..common.counting import ceil_div
from .compiler import Box

_BLOCKS = {abi.KINDS[name]: format.block for name, format in FORMATS.items()}
# Blackwell's drivers can misencode a descriptor of a smaller tensor that is not dense, which then faults.
_SMALLEST_SPARSE_BYTES = 128 * 1024


def is_safe(tensor: abi.Strided, batches: int, rows: int, row_bytes: int) -> bool:
    dense = (rows == 1 or tensor.row == row_bytes) and (batches == 1 or tensor.batch == rows * row_bytes)
    span = (batches - 1) * tensor.batch + (rows - 1) * tensor.row + row_bytes
    return bool(dense or (span >= _SMALLEST_SPARSE_BYTES and (batches == 1 or tensor.batch != 0)))


def scale_tile_k(format: Kind) -> int:
    """The columns of weights that one tile of scales covers."""
    return 4 * _BLOCKS[format]


def code_box(rows: int, step_k: int) -> Box:
    return Box((1, rows, step_k // 2))


def scale_box(format: Kind, rows: int, step_k: int) -> Box:
    # Triton copies scales straight to tensor memory only if they need no cast on the way.
    shape = 1, rows // 128, step_k // scale_tile_k(format), 2, 256
    return Box(shape, "fp8e4nv" if format is Kind.NVFP4 else "u8")


def view(box: Box | None, q: abi.Operand, batches: int, rows: int, k: int) -> Callable[[Any], Any] | None:
    """A function from the tensor of codes or of scales, whichever `box` is for, to its descriptor."""
    if box is None:
        return None
    from triton.tools.tensor_descriptor import TensorDescriptor

    if len(box.shape) == 3:
        shape, strides = [batches, rows, k // 2], [q.values.batch, q.values.row, 1]
    else:
        across = k // scale_tile_k(Kind(q.kind))
        shape = [batches, ceil_div(rows, 128), across, 2, 256]
        strides = [q.scales.batch, 512 * across, 512, 256, 1]
    # An axis of one entry has no stride of its own, so it gets a dense one.
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis] or strides[axis + 1] * shape[axis + 1]
    return partial(TensorDescriptor, shape=shape, strides=strides, block_shape=[*box.shape])
