"""The parts of planning a `Linear` problem that no kernel changes."""

import itertools
import math
import operator
from collections.abc import Callable

import torch

from ...core.plans import Explanation, Plan, SelfTest
from ...core.problems import Gating, Linear, MoE, Unpermute
from ...core.tensor import FP4Tensor
from ...runtime import memory
from . import abi
from .interface import Declined, NeedsCopy, NeedsOwnResult

LinearPlan = Plan[Linear, torch.Tensor]
# A runner launches a plan's kernels. It takes a tensor for each of `abi.LinearArgs.pointers`, and in a
# grouped GEMM the offsets after those.
Runner = Callable[..., None]

MAX_SIZE = 2**29  # The kernels count M, N and K in 32 bits. Their addresses have 64.


def require_one_format(problem: Linear) -> None:
    if problem.x_format != problem.w.format:
        raise Declined("FP4 tensor cores need tokens in the weights' format")


def describe(problem: Linear) -> abi.LinearArgs:
    """The kernels' argument for this problem, with no addresses yet."""
    *batch, n, k = shape = problem.w.shape
    if max(math.prod(problem.x.shape[:-1]), *shape) >= MAX_SIZE:
        raise Declined(f"L, M, N or K is {MAX_SIZE} or more")
    if problem.offsets is not None and not problem.offsets.is_contiguous():
        raise NeedsCopy
    return abi.LinearArgs(
        x=abi.operand(problem.x, problem.batch_axes),
        projections=tuple(
            abi.Projection(
                weights=abi.operand(own.w, len(batch)),
                bias=abi.per_row(own.bias, shape, len(batch)),
                bias_kind=0 if own.bias is None else abi.KINDS[own.bias.dtype],
            )
            for own in problem.projections
        ),
        out=output(problem, problem.batch_axes),
        out_kind=abi.KINDS[problem.result_dtype],
        batches=math.prod(batch),
        m=problem.m,
        n=n,
        k=k,
        gating=abi.Gating(**(problem.epilogue.gating or Gating())._asdict()),
    )


def sizes(p: abi.LinearArgs) -> str:
    return f"M = {p.m}, N = {p.n}, K = {p.k}"


def plan(problem: Linear, runner: Runner, explanation: Explanation, self_test: SelfTest | None) -> LinearPlan:
    allocate = memory.allocator(problem.result_shape, problem.result_dtype, problem.w.device)

    def run(problem: Linear) -> torch.Tensor:
        result = problem.out
        if result is None:
            result = allocate()
        runner(*tensors(problem, result))
        return result

    if problem.out is None or problem.grouped:
        return Plan(run, explanation, self_test)
    # The runner needs None in the place of each absent tensor, so `launch` appends one to pick from.
    places = itertools.count()
    spread = operator.itemgetter(*(-1 if t is None else next(places) for t in tensors(problem, problem.out)))
    return Plan(run, explanation, self_test, launch=lambda *given: runner(*spread((*given, None))))


def tensors(problem: Linear, out: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """The arguments of a `Runner`. They are spelled out, since every call would pay for a loop."""
    x, first, up = problem.x, problem.projection, problem.up
    w, offsets = first.w, problem.offsets
    x_tensors = (x.codes, x.scales, x.global_scale) if isinstance(x, FP4Tensor) else (x, None, None)
    rest: tuple[torch.Tensor | None, ...]
    if up is None:
        rest = w.codes, w.scales, w.global_scale, first.bias, None, None, None, None, out
    else:
        u = up.w
        rest = w.codes, w.scales, w.global_scale, first.bias, u.codes, u.scales, u.global_scale, up.bias, out
    return x_tensors + rest if offsets is None else (*x_tensors, *rest, offsets)


def output(problem: Linear | MoE | Unpermute, batch_axes: int) -> abi.Strided:
    shape, size = problem.result_shape, problem.result_dtype.itemsize
    if problem.out is None:
        row = shape[-1] * size
        return abi.Strided(0, row * shape[1] if batch_axes else 0, row, size)
    try:
        return abi.strided(problem.out, shape, batch_axes)
    except NeedsCopy:
        raise NeedsOwnResult from None
