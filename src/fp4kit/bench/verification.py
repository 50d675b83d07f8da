"""Runs a workload once and holds its result against the reference."""

import contextlib
import math
from collections.abc import Iterator

import torch

from .. import reference
from ..core.problems import Linear, LinearList, MoE
from ..reference import bounds
from ..reference.bounds import Dequantize
from ..reference.verify import WrongResult, judge, moved
from . import sampling
from .workloads import Workload

# Rivals round weights and partial sums to bf16, so the contract is not theirs. This catches a wrong set-up.
_MAX_RELATIVE_ERROR = 0.02


def verify(
    workload: Workload, reference_device: torch.device, dequantize: Dequantize = reference.dequantize
) -> float | None:
    """As `judging.judge`."""
    problem, call = workload.problem, workload.call()
    products = problem if isinstance(problem, LinearList) else [problem]
    outs = [product.out for product in products if isinstance(product, Linear) and product.out is not None]
    for out in outs:
        out.fill_(math.nan)
    with _poisoned_allocations():
        result = call()
    expected = moved(problem, reference_device)
    if outs:
        result = outs if isinstance(problem, LinearList) else outs[0]
    share = judge(expected, result, sampling.parts, dequantize)
    if isinstance(expected, MoE):  # its bound adds up the worst case of every hidden value, so it is wide
        require_close(result, bounds.expect(expected, dequantize=dequantize).value)
    return share


def require_close(result: torch.Tensor, expected: torch.Tensor) -> None:
    error = float((result.to(expected) - expected).norm() / expected.norm())
    if not error <= _MAX_RELATIVE_ERROR:
        raise WrongResult(f"its result is off by {error:.1%}")


@contextlib.contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """In deterministic mode `torch.empty` gives NaN or 0xFF, so an element that is never written shows."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)
