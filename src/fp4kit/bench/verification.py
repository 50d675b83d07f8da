"""Runs a workload once, and verifies its result against the reference."""

import contextlib
import math
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from .. import reference
from ..core.problems import Linear, LinearList, MoE
from ..reference import bounds
from ..reference.bounds import ALL, Dequantize, Expected, Index, Standard
from ..reference.decoding import decoded
from ..reference.verify import WrongResult, moved, verify_result
from .workloads import Workload

# Baselines round weights and partial results to bf16, so they get this limit, which catches a wrong set-up.
_MAX_RELATIVE_ERROR = 0.02
# Rounding one operand to FP8 costs 2.7% in norm. An MoE layer with NVFP4 weights rounds six, for about 7%.
_MAX_FP8_RELATIVE_ERROR = 0.1
_MAX_WHOLE_ELEMENTS = 1 << 24  # Of a larger result, only a sample is checked.
_EDGE = 16
_RUN = 64  # The sample crosses every tile that is at least this tall or this wide.
# Every expert of a checked token must be dequantized, so the benchmark checks few tokens of an MoE layer.
_MOE_TOKENS, _MOE_EDGE = 32, 4


class MoESample(NamedTuple):
    """Some tokens of an MoE layer with their exact results, against which every implementation is checked."""

    rows: Index
    expected: Expected

    @classmethod
    def of(cls, problem: MoE, in_fp8: bool = False) -> "MoESample":
        """Takes the first and the last tokens, and random ones between them."""
        tokens = range(len(problem.ids))
        rows: Index = ALL
        if len(tokens) > _MOE_TOKENS:
            inner = random.Random(len(tokens)).sample(
                tokens[_MOE_EDGE:-_MOE_EDGE], _MOE_TOKENS - 2 * _MOE_EDGE
            )
            rows = torch.tensor([*tokens[:_MOE_EDGE], *sorted(inner), *tokens[-_MOE_EDGE:]])
        # One expert is small enough to decode at once. In panels, it would take many times the launches.
        dequantize, standard = partial(decoded, dtype=torch.float32), Standard.tightest(problem, in_fp8)
        return cls(rows, bounds.expect(problem, rows, dequantize=dequantize, standard=standard))


def verify(
    workload: Workload,
    reference_device: torch.device,
    dequantize: Dequantize = reference.dequantize,
    sample: MoESample | None = None,
) -> float | None:
    """Returns the worst error as a share of its bound, or None for a bit-exact op. Raises WrongResult.

    Without a `sample`, every token of an MoE layer is checked.
    """
    problem, in_fp8 = workload.problem, workload.explain().in_fp8
    call = workload.bind(*workload.weights)
    linears = problem if isinstance(problem, LinearList) else [problem]
    outs = [linear.out for linear in linears if isinstance(linear, Linear) and linear.out is not None]
    for out in outs:
        out.fill_(math.nan)
    with _poisoned_allocations():
        result = call()
    expected = moved(problem, reference_device)
    if outs:
        result = outs if isinstance(problem, LinearList) else outs[0]
    if isinstance(expected, MoE):
        if sample is None:
            sample = MoESample(ALL, bounds.expect(expected, standard=Standard.tightest(expected, in_fp8)))
        return _verify_moe(expected, result, sample, in_fp8)
    return verify_result(expected, result, checked_parts, dequantize, in_fp8=in_fp8)


def _verify_moe(problem: MoE, result: torch.Tensor, sample: MoESample, in_fp8: bool) -> float:
    if (result.shape, result.dtype) != (problem.result_shape, problem.result_dtype):
        raise WrongResult(f"the result is {result.dtype} {tuple(result.shape)}, which is not the layer's")
    if unwritten := int((~result.isfinite()).sum()):
        raise WrongResult(f"{unwritten} of {result.numel()} elements are NaN, infinite or unwritten")
    share = sample.expected.worst_share(result[sample.rows])
    if not share <= 1:
        raise WrongResult(f"the worst error is {share:.3g} times the bound")
    # The bound is wide, since it adds up every hidden value's worst case.
    require_close(result[sample.rows], sample.expected.value, in_fp8)
    return share


def require_close(result: torch.Tensor, expected: torch.Tensor, in_fp8: bool = False) -> float:
    """Returns the relative error in norm."""
    error = float((result.to(expected) - expected).norm() / expected.norm())
    if not error <= (_MAX_FP8_RELATIVE_ERROR if in_fp8 else _MAX_RELATIVE_ERROR):
        raise WrongResult(f"its result is off by {error:.1%}")
    return error


def checked_parts(m: int, n: int) -> list[tuple[Index, Index]]:
    """The rows and columns to check of an [m, n] result. The first part always consists of whole rows."""
    return [(ALL, ALL)] if m * n <= _MAX_WHOLE_ELEMENTS else [(_sample(m), ALL), (ALL, _sample(n))]


def _sample(size: int) -> torch.Tensor:
    """Takes both edges, and a random index from each run. A fixed stride would always meet the same lane."""
    generator = random.Random(size)
    inner = (generator.randrange(start, min(start + _RUN, size)) for start in range(0, size, _RUN))
    return torch.tensor(sorted({*range(size)[:_EDGE], *inner, *range(size)[-_EDGE:]}))


@contextlib.contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """In deterministic mode `torch.empty` gives NaN or 0xFF, so an element that is never written shows."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)
