"""The parts of planning quantize and dequantize that no kernel changes."""

import math
from collections.abc import Callable

import torch

from ...core import swizzles
from ...core.formats import FORMATS, NVFP4
from ...core.plans import Sizes
from ...core.problems import Quantization
from ...core.tensor import FP4Tensor
from ...runtime import memory
from . import abi

SELF_TEST_SIZES = Sizes(0, 48, 320)


def quantization_allocator(problem: Quantization) -> Callable[[torch.Tensor | None], FP4Tensor]:
    """A function from the given global scale, if any, to an unfilled result."""
    x, format, scale_layout = problem.x, problem.format, problem.scale_layout
    spec, device = FORMATS[format], x.device
    scales_shape = swizzles.scales_shape(x.shape, spec.block, scale_layout)
    new_codes = memory.allocator((*x.shape[:-1], x.shape[-1] // 2), torch.uint8, device)
    new_scales = memory.allocator(scales_shape, spec.scale_dtype, device)
    new_global_scale = memory.allocator((), torch.float32, device)

    def allocate(global_scale: torch.Tensor | None) -> FP4Tensor:
        if global_scale is None and spec is NVFP4:
            global_scale = new_global_scale()
        return FP4Tensor._unchecked(new_codes(), new_scales(), format, global_scale, scale_layout)

    return allocate


def padding_byte(scale_layout: str) -> int:
    return 0 if scale_layout == "plain" else swizzles.SCALE_SWIZZLES[scale_layout].fill


def matrices(x: torch.Tensor | FP4Tensor) -> abi.Operand:
    """Describes x as a batch of matrices, which are its last two axes."""
    return abi.operand(x, max(0, x.ndim - 2))


def extent(shape: tuple[int, ...], columns_per_item: int) -> abi.Extent:
    return abi.Extent(math.prod(shape[:-2]), math.prod(shape[-2:-1]), shape[-1] // columns_per_item)
