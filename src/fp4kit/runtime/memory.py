"""Allocates results and scratch, in half the host time of `torch.empty`."""

import math
from collections.abc import Callable, Sequence

import torch

from ..core.torch_internals import current_device
from ..core.torch_internals import empty_strided_cpu as _empty_strided_cpu
from ..core.torch_internals import empty_strided_cuda as _empty_strided_cuda


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that gives a new contiguous tensor, as `torch.empty` would."""
    sizes = tuple(shape)
    strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    on_gpu, index = device.type == "cuda", device.index
    only_gpu = on_gpu and torch.cuda.device_count() == 1

    def allocate_on_cpu() -> torch.Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return allocate()
        return _empty_strided_cpu(sizes, strides, dtype)

    def allocate() -> torch.Tensor:
        # The fast way knows only the current device, and skips deterministic mode's fill.
        is_current = only_gpu or (on_gpu and current_device() == index)
        if is_current and not torch.are_deterministic_algorithms_enabled():
            return _empty_strided_cuda(sizes, strides, dtype)
        # torch parses a shape that comes by keyword faster than a positional one.
        return torch.empty(size=sizes, dtype=dtype, device=device)

    return allocate_on_cpu if device.type == "cpu" else allocate
