"""Sets up the matmuls without tensor cores, which are built on kernels/gemm/generic.cuh."""

import ctypes

import torch

from ...common import abi
from ...common.counting import ceil_div
from ..jit.compiler import Kernel
from ..jit.driver import Launch

TILE = 64
THREADS = 256


def tile_count(p: abi.LinearArgs, gated: bool) -> int:
    return int(p.batches * ceil_div(p.m, TILE) * ceil_div(p.n, TILE // (1 + gated)))


def generic(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    arguments = p, ctypes.c_int(gated)
    blocks = tile_count(p, gated)
    return Launch(Kernel.of("generic"), device, arguments, p.pointers, blocks=blocks, threads=THREADS)
