"""The TMA descriptors of kernels/blackwell_gemm.py.

Each operand (x, gate and up) has two: `<operand>_codes_desc` views its codes as [batch, row, byte], and
`<operand>_scales_desc` views its scales as cuBLAS's tiles of 128 rows by 4 blocks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...core.formats import FORMATS
from ...core.problems import Linear
from ..common import abi
from ..common.abi import Kind
from ..common.counting import ceil_div
from .compiler import Box, Kernel

_BLOCK_SIZES = {abi.KINDS[name]: format.block for name, format in FORMATS.items()}
# Blackwell's drivers can misencode the descriptor of a smaller tensor that is not dense, which then faults.
_MIN_STRIDED_BYTES = 128 * 1024


def is_safe(tensor: abi.Strided, batches: int, rows: int, row_bytes: int) -> bool:
    """Whether the driver encodes a descriptor of this tensor correctly."""
    dense = (rows == 1 or tensor.row == row_bytes) and (batches == 1 or tensor.batch == rows * row_bytes)
    total_bytes = (batches - 1) * tensor.batch + (rows - 1) * tensor.row + row_bytes
    return bool(dense or (total_bytes >= _MIN_STRIDED_BYTES and (batches == 1 or tensor.batch != 0)))


def scale_tile_k(format: Kind) -> int:
    """The number of columns that one tile of scales covers."""
    return 4 * _BLOCK_SIZES[format]


def boxes(
    operand: str, format: Kind, rows: int, block_k: int, with_scales: bool
) -> tuple[tuple[str, Box], ...]:
    """Returns the entries of `Kernel.boxes` for one operand."""
    codes = f"{operand}_codes_desc", Box((1, rows, block_k // 2))
    if not with_scales:
        return (codes,)
    # Triton copies scales straight to tensor memory only if they need no cast on the way.
    dtype = "fp8e4nv" if format is Kind.NVFP4 else "u8"
    shape = 1, rows // 128, block_k // scale_tile_k(format), 2, 256
    return codes, (f"{operand}_scales_desc", Box(shape, dtype))


def descriptor_maker(
    kernel: Kernel, problem: Linear, args: abi.LinearArgs
) -> Callable[[Linear], tuple[Any, ...]]:
    """Returns a function from a call's problem to the kernel's six descriptors. Unused ones are None."""
    kernel_boxes = dict(kernel.boxes)

    def maker(operand: str, q: abi.Operand, batches: int, rows: int) -> Callable[[Any], tuple[Any, Any]]:
        code_shape = [batches, rows, args.k // 2]
        codes = _view(kernel_boxes[f"{operand}_codes_desc"], code_shape, [q.values.batch, q.values.row, 1])
        if (scale_box := kernel_boxes.get(f"{operand}_scales_desc")) is None:
            return lambda tensor: (codes(tensor.codes), None)
        k_tiles = args.k // scale_tile_k(Kind(q.kind))
        scale_shape = [batches, ceil_div(rows, 128), k_tiles, 2, 256]
        scales = _view(scale_box, scale_shape, [q.scales.batch, 512 * k_tiles, 512, 256, 1])
        return lambda tensor: (codes(tensor.codes), scales(tensor.scales))

    gate_args, up_args = args.projections
    x = maker("x", args.x, args.batches if problem.batch_axes else 1, args.m)
    gate = maker("gate", gate_args.weights, args.batches, args.n)
    if not problem.gated:
        return lambda call: (*x(call.x), *gate(call.w), None, None)
    up = maker("up", up_args.weights, args.batches, args.n)

    def gated(call: Linear) -> tuple[Any, ...]:
        assert call.up is not None
        return *x(call.x), *gate(call.w), *up(call.up.w)

    return gated


def _view(box: Box, shape: list[int], strides: list[int]) -> Callable[[Any], Any]:
    """Returns a function from a tensor to its descriptor."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    # An axis of length 1 has the stride 0 here, so it is given a dense one.
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis] or strides[axis + 1] * shape[axis + 1]
    return partial(TensorDescriptor, shape=shape, strides=strides, block_shape=[*box.shape])
