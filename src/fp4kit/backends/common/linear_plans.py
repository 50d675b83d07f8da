"""The parts of planning a product that no kernel changes."""

import math
from collections.abc import Callable

import torch

from ...core.problems import Explanation, Gating, Linear, Plan, SelfTest, Unpermute
from ...core.tensor import FP4Tensor
from ...runtime import memory
from . import abi
from .interface import Declined, NeedsCopy, NeedsOwnResult

LinearPlan = Plan[Linear, torch.Tensor]
# Takes the tensors of `abi.LinearArgs.slots`, and then a grouped product's offsets.
Runner = Callable[..., None]

MAX_SIZE = 2**29  # the kernels count tokens, rows and columns in 32 bits; their addresses have 64


def require_one_format(problem: Linear) -> None:
    if problem.tokens_format != problem.w.format:
        raise Declined("FP4 tensor cores need tokens in the weights' format")


def describe(problem: Linear) -> abi.LinearArgs:
    *batch, rows, k = shape = problem.w.shape
    if max(math.prod(problem.x.shape[:-1]), *shape) >= MAX_SIZE:
        raise Declined(f"L, M, N or K is {MAX_SIZE} or more")
    if problem.offsets is not None and not problem.offsets.is_contiguous():
        raise NeedsCopy
    x = abi.operand(problem.x, problem.batch_axes)
    projections = tuple(
        abi.Projection(
            abi.operand(w, len(batch)),
            abi.per_row(bias, shape, len(batch)),
            0 if bias is None else abi.KINDS[bias.dtype],
        )
        for w, bias in ((problem.w, problem.bias), (problem.up, problem.up_bias))
        if w is not None
    )
    out, out_kind = output(problem, problem.batch_axes), abi.KINDS[problem.result_dtype]
    gating = abi.Gating(*problem.gating or Gating())
    return abi.LinearArgs(
        x, projections, out, out_kind, math.prod(batch), problem.token_count, rows, k, gating
    )


def sizes(p: abi.LinearArgs) -> str:
    return f"M = {p.tokens}, N = {p.rows}, K = {p.k}"


def plan(problem: Linear, runner: Runner, explanation: Explanation, self_test: SelfTest | None) -> LinearPlan:
    allocate = memory.allocator(problem.result_shape, problem.result_dtype, problem.w.device)

    def run(problem: Linear) -> torch.Tensor:
        result = problem.out
        if result is None:
            result = allocate()
        runner(*tensors(problem, result))
        return result

    return Plan(run, explanation, self_test)


def tensors(problem: Linear, out: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """What a runner takes. Spelled out, as every call pays for it."""
    x, w, bias, up, up_bias, _, _, _, _, offsets, _ = problem
    x_tensors = (x.codes, x.scales, x.global_scale) if isinstance(x, FP4Tensor) else (x, None, None)
    w_tensors = w.codes, w.scales, w.global_scale, bias
    up_tensors = (None,) * 4 if up is None else (up.codes, up.scales, up.global_scale, up_bias)
    return x_tensors + w_tensors + up_tensors + ((out,) if offsets is None else (out, offsets))


def output(problem: Linear | Unpermute, batch_axes: int) -> abi.Strided:
    shape, size = problem.result_shape, problem.result_dtype.itemsize
    if problem.out is None:
        row = shape[-1] * size
        return abi.Strided(0, row * shape[1] if batch_axes else 0, row, size)
    try:
        return abi.strided(problem.out, shape, batch_axes)
    except NeedsCopy:
        raise NeedsOwnResult from None
