"""Plans linear and swiglu, dense or grouped."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ... import reference
from ...core.plans import Explanation, Sizes
from ...core.problems import Linear
from ...runtime import memory
from ..common import abi, linear_plans
from ..common.interface import NeedsQuantizedTokens
from ..common.linear_plans import LinearPlan, Runner
from . import panels, structs, variants
from .calls import Call

SLAB_BYTES = 8 << 20
_SELF_TEST_SIZES = Sizes(29, 64, 2368)


def plan_linear(problem: Linear) -> LinearPlan:
    if problem.prologue.activations is not None:
        raise NeedsQuantizedTokens
    if problem.offsets is not None:
        return _plan_grouped(problem, variants.chosen().panel_tokens)
    return _plan(problem, by_panels=problem.m >= variants.chosen().panel_tokens)


def _plan(problem: Linear, by_panels: bool) -> LinearPlan:
    p = linear_plans.describe(problem)
    multiply, launches = _multiply(p)
    kernel = "gemv" if p.m <= variants.chosen().gemv_tokens else "gemm"
    if by_panels:
        kernel, (multiply, launches) = "panels", _by_panels(p, problem.gated, multiply)
    sizes = _SELF_TEST_SIZES._replace(m=p.m) if kernel == "gemv" else _SELF_TEST_SIZES
    self_test = variants.self_test(kernel, sizes, partial(_plan, by_panels=by_panels), mode=sizes)
    return linear_plans.plan(
        problem, multiply, Explanation("cpu", kernel, linear_plans.sizes(p), launches), self_test
    )


def _multiply(p: abi.LinearArgs) -> tuple[Runner, tuple[str, ...]]:
    staged, batches, tokens, new_slab = _slab(p, p.batches)
    arguments = structs.Multiplication(p, staged, batches, tokens)
    slots = *arguments.product.pointers, arguments.staged
    call = Call("multiply", "multiply", arguments, slots, batches * tokens * p.n * p.k)
    return lambda *tensors: call(*tensors, new_slab()), (str(call),)


def _by_panels(p: abi.LinearArgs, gated: bool, without_blas: Runner) -> tuple[Runner, tuple[str, ...]]:
    multiply, launches = panels.multiplier(p, gated)

    def run(*tensors: torch.Tensor | None) -> None:
        if not panels.blas_is_exact():
            return without_blas(*tensors)
        multiply(tensors, ((batch, slice(0, p.m)) for batch in range(p.batches)))

    return run, launches


def _plan_grouped(problem: Linear, panel_tokens: int) -> LinearPlan:
    """Groups of `panel_tokens` or more take panels, and one call takes all the others."""
    p = linear_plans.describe(problem)
    staged, _, tokens, new_slab = _slab(p, 1)
    arguments = structs.GroupedMultiplication(p, staged, abi.Strided(column=4), tokens, sys.maxsize)
    slots = *arguments.product.pointers, arguments.offsets, arguments.staged
    call = Call("grouped", "grouped", arguments, slots, p.m * p.n * p.k)
    m, by_panels, launches = p.m, None, [str(call)]
    if m >= panel_tokens:
        by_panels, steps = panels.multiplier(p, problem.gated)
        launches += (f"for each group of {panel_tokens} tokens or more, {step}" for step in steps)

    def run(*tensors: Any) -> None:
        offsets = tensors[-1]
        if by_panels is not None and panels.blas_is_exact():
            groups = reference.groups(offsets, m) or []
            call(*tensors, new_slab(), ending=(panel_tokens,))
            if large := [(group, own) for group, own in groups if own.stop - own.start >= panel_tokens]:
                by_panels(tensors[:-1], large)
            return
        bounds = [0, *offsets.tolist(), m]
        if bounds != sorted(bounds):
            reference.groups(offsets, m)  # raises, but takes too long for every decode step
        call(*tensors, new_slab())

    least = sys.maxsize if by_panels is None else _SELF_TEST_SIZES.m
    self_test = variants.self_test(
        "grouped", _SELF_TEST_SIZES, partial(_plan_grouped, panel_tokens=least), mode=least
    )
    reason = f"{p.batches} groups, {linear_plans.sizes(p)}"
    return linear_plans.plan(problem, run, Explanation("cpu", "grouped", reason, tuple(launches)), self_test)


def _slab(p: abi.LinearArgs, most_batches: int) -> tuple[abi.Strided, int, int, Callable[[], torch.Tensor]]:
    """Of staged tokens: its strides, batches and tokens, and a function that allocates it."""
    pitch = 4 * panels.pitch(p.k)
    tokens = min(p.m, max(1, SLAB_BYTES // pitch))
    batches = min(most_batches, max(1, SLAB_BYTES // (tokens * pitch)))
    allocate = memory.allocator((batches * tokens * pitch // 4,), torch.float32, torch.device("cpu"))
    return abi.Strided(0, tokens * pitch, pitch, 4), batches, tokens, allocate
