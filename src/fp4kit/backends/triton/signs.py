"""Sets up kernels/signs.py, which follows every NVFP4 product on FP4 tensor cores."""

from collections.abc import Sequence

import torch

from ...core.problems import Linear
from ..common import abi
from ..common.abi import Layout
from ..common.counting import ceil_div, most_token_tiles
from . import arguments
from .compiler import Kernel, constants
from .launch import Launch

STRIP, REGISTERS = 16, 255
_GROUPED_ROWS = 128  # experts are many, and their rows short


class Repair:
    def __init__(self, problem: Linear, p: abi.LinearArgs) -> None:
        if grouped := problem.offsets is not None:
            row_strips = min(p.batches, p.m) * ceil_div(p.n, _GROUPED_ROWS)
            programs = most_token_tiles(p.m, p.batches + 1, STRIP) + row_strips
        else:
            programs = p.batches * strips(p)
        self._launch = Launch(
            kernel(problem.gated, grouped), problem.w.device, programs, arguments.geometry(p)
        )

    def __str__(self) -> str:
        return str(self._launch)

    def __call__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        """`tensors` are those that a runner takes."""
        self._launch(arguments.product_addresses(tensors))


def strips(p: abi.LinearArgs) -> int:
    """Of one entry of a batch."""
    return ceil_div(p.m, STRIP) + ceil_div(p.n, STRIP)


def kernel(gated: bool, grouped: bool) -> Kernel:
    values = constants(gated=gated, grouped=grouped, strip=STRIP, rows=_GROUPED_ROWS if grouped else STRIP)
    return Kernel("signs", "repair_signs", values, registers=REGISTERS)


def can_scan(q: abi.Operand, k: int) -> bool:
    return bool(k % 64 == 0 and q.scale_layout != Layout.AITER and q.scales.rows_aligned(4))
