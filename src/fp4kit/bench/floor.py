"""The floor of a case: the time just to read its bytes, or just to do its arithmetic, on this GPU."""

from functools import cache, partial

import torch

from ..backends import cuda
from .operands import Operands
from .timing import replay_us, time_graph

_MATMUL_SIZE = 8192


def floor_us(device: torch.device, nbytes: int, flops: int) -> float:
    return max(_read_us(device, nbytes), flops / matmul_tflops(device) / 1e6)


@cache
def matmul_tflops(device: torch.device) -> float:
    """The rate of a large bf16 product of random data, in bursts too short to meet the power limit."""
    a, b = Operands(device).gaussian(2, _MATMUL_SIZE, _MATMUL_SIZE)
    return 2 * _MATMUL_SIZE**3 / replay_us([partial(torch.nn.functional.linear, a, b)]) / 1e6


@cache
def _read_us(device: torch.device, nbytes: int) -> float:
    operands = Operands(device)
    return time_graph(lambda: partial(cuda.read_only, operands.bytes(nbytes)), nbytes).us
