"""The benchmark's yardstick for kernels that are bound by memory."""

import torch

from ...runtime.device import gpu_facts
from ..common import abi
from .jit.compiler import Kernel
from .jit.driver import Launch

_BLOCKS_PER_SM = 4  # This is half of what fits, so that two calls can overlap.


def read_only(buffer: torch.Tensor) -> None:
    """Read a contiguous, 16-byte aligned uint8 buffer on the current stream, and do nothing with it."""
    source = abi.Strided()
    blocks = _BLOCKS_PER_SM * gpu_facts(buffer.device).multiprocessors
    arguments = source, abi.Extent(1, 1, buffer.numel() // 16)
    Launch(Kernel.of("read_only"), buffer.device, arguments, (source,), blocks=blocks, threads=256)(buffer)
