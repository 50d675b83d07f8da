"""Plans linear and swiglu, dense or grouped: kernels/linear.c and kernels/grouped.c, bf16_gemm or panels."""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ... import reference
from ...core.plans import Explanation, Plan, SelfTest, Sizes
from ...core.problems import Linear
from ...runtime import memory
from ..common import abi, linear_plans
from ..common.interface import NeedsQuantizedX
from ..common.linear_plans import LinearPlan
from . import bf16_gemm, panels, structs, variants
from .calls import Call

PACK_BYTES = 8 << 20  # This limits the buffer of packed activations, unless a single row is larger.
_DOUBLE_STEP = 128  # kernels/gemv_fixed.h packs so many columns at a time.
_SELF_TEST_SIZES = Sizes(29, 64, 2368)


class _PackingBuffer(NamedTuple):
    strides: abi.Strided
    batches: int
    m: int
    allocate: Callable[[], torch.Tensor]


def plan_linear(problem: Linear) -> LinearPlan:
    if problem.prologue.activations is not None:
        raise NeedsQuantizedX
    if unit := bf16_gemm.unit_for(problem):
        return (_plan_grouped_bf16 if problem.grouped else _plan_dense_bf16)(problem, unit)
    if problem.grouped:
        return _plan_grouped(problem, variants.chosen().panel_min_m)
    return _plan_dense(problem, in_panels=problem.m >= variants.chosen().panel_min_m)


def _plan_dense(problem: Linear, in_panels: bool) -> LinearPlan:
    args = linear_plans.describe(problem)
    packed = _packing_buffer(args, args.batches)
    arguments = structs.Linear(args, packed.strides, pack_batches=packed.batches, pack_m=packed.m)
    pointers = *arguments.linear.pointers, arguments.packed
    call = Call("linear", "linear", arguments, pointers, packed.batches * packed.m * args.n * args.k)
    new_packed = packed.allocate

    def runner(*tensors: torch.Tensor | None) -> None:
        call(*tensors, new_packed())

    # The C code chooses between gemv and gemm by the same rule, so gemv's self-test must keep this M.
    kernel = "panels" if in_panels else "gemv" if args.m <= variants.chosen().gemv_max_m else "gemm"
    sizes = _SELF_TEST_SIZES._replace(m=args.m) if kernel == "gemv" else _SELF_TEST_SIZES
    self_test = variants.self_test(kernel, sizes, partial(_plan_dense, in_panels=in_panels), mode=sizes)
    explanation = partial(Explanation, "cpu", kernel, linear_plans.sizes(args))
    if not in_panels:
        return linear_plans.plan(problem, runner, explanation((str(call),)), self_test)
    panel_gemm = panels.PanelGemm(args, problem.gated)

    def matmul(problem: Linear, out: torch.Tensor) -> None:
        if panels.blas_is_exact():
            panel_gemm(problem, out, ((batch, slice(0, args.m)) for batch in range(args.batches)))
        else:
            runner(*linear_plans.tensors(problem, out))

    return _plan(problem, matmul, explanation(panel_gemm.launches), self_test)


def _plan_grouped(problem: Linear, panel_min_m: int) -> LinearPlan:
    """Groups of `panel_min_m` rows or more take panels, and one call into C takes all the others."""
    args = linear_plans.describe(problem)
    m = args.m
    call, new_packed = _grouped_call(args)
    panel_gemm = panels.PanelGemm(args, problem.gated) if m >= panel_min_m else None

    def matmul(problem: Linear, out: torch.Tensor) -> None:
        offsets = problem.offsets
        assert offsets is not None
        tensors = linear_plans.tensors(problem, out)
        if panel_gemm is not None and panels.blas_is_exact():
            groups = reference.groups(offsets, m) or []
            call(*tensors, new_packed(), panel_min_m=panel_min_m)
            if large := [(group, rows) for group, rows in groups if rows.stop - rows.start >= panel_min_m]:
                panel_gemm(problem._replace(offsets=None), out, large)
            return
        _check_offsets(offsets, m)
        call(*tensors, new_packed())

    launches = [str(call)]
    self_test_min_m = sys.maxsize
    if panel_gemm is not None:
        launches += (f"for each group of {panel_min_m} rows or more, {step}" for step in panel_gemm.launches)
        self_test_min_m = _SELF_TEST_SIZES.m
    replan = partial(_plan_grouped, panel_min_m=self_test_min_m)
    self_test = variants.self_test("grouped", _SELF_TEST_SIZES, replan, mode=self_test_min_m)
    reason = f"{args.batches} groups, {linear_plans.sizes(args)}"
    return _plan(problem, matmul, Explanation("cpu", "grouped", reason, tuple(launches)), self_test)


def _plan_dense_bf16(problem: Linear, unit: variants.Bf16Unit) -> LinearPlan:
    args = linear_plans.describe(problem)
    gemm = bf16_gemm.Bf16Gemm(problem, args, unit)
    explanation = Explanation("cpu", "bf16_gemm", linear_plans.sizes(args), (str(gemm),))
    self_test = variants.self_test("bf16_gemm", _SELF_TEST_SIZES, partial(_plan_dense_bf16, unit=unit))
    return _plan(problem, gemm, explanation, self_test)


def _plan_grouped_bf16(problem: Linear, unit: variants.Bf16Unit) -> LinearPlan:
    """One call into C takes the groups that are too small for bf16_gemm, and another takes the rest."""
    args = linear_plans.describe(problem)
    call, new_packed = _grouped_call(args)
    gemm = bf16_gemm.Bf16Gemm(problem, args, unit)

    def matmul(problem: Linear, out: torch.Tensor) -> None:
        assert problem.offsets is not None
        _check_offsets(problem.offsets, args.m)
        call(*linear_plans.tensors(problem, out), new_packed(), panel_min_m=unit.min_m)
        gemm(problem, out)

    launches = str(call), f"for the groups of {unit.min_m} rows or more, {gemm}"
    reason = f"{args.batches} groups, {linear_plans.sizes(args)}"
    self_test = variants.self_test("grouped", _SELF_TEST_SIZES, partial(_plan_grouped_bf16, unit=unit), unit)
    return _plan(problem, matmul, Explanation("cpu", "grouped", reason, launches), self_test)


def _grouped_call(args: abi.LinearArgs) -> tuple[Call, Callable[[], torch.Tensor]]:
    """Returns the call of kernels/grouped.c, and the allocator of its packing buffer."""
    packed = _packing_buffer(args, 1)
    arguments = structs.Grouped(
        args, packed.strides, offsets=abi.Strided(column=4), pack_m=packed.m, panel_min_m=sys.maxsize
    )
    pointers = *arguments.linear.pointers, arguments.offsets, arguments.packed
    return Call("grouped", "grouped", arguments, pointers, args.m * args.n * args.k), packed.allocate


def _check_offsets(offsets: torch.Tensor, m: int) -> None:
    # `reference.groups` raises the error for bad offsets, but is too slow to call in every decode step.
    bounds = [0, *offsets.tolist(), m]
    if bounds != sorted(bounds):
        reference.groups(offsets, m)


def _plan(
    problem: Linear,
    matmul: Callable[[Linear, torch.Tensor], None],
    explanation: Explanation,
    self_test: SelfTest | None,
) -> LinearPlan:
    new_result = memory.allocator(problem.result_shape, problem.result_dtype, problem.device)

    def run(problem: Linear) -> torch.Tensor:
        out = new_result() if problem.out is None else problem.out
        matmul(problem, out)
        return out

    return Plan(run, explanation, self_test)


def _packing_buffer(args: abi.LinearArgs, max_batches: int) -> _PackingBuffer:
    """Sizes the buffer for as many rows of x, and then as many entries of the batch, as fit PACK_BYTES."""
    row_bytes = 4 * panels.pitch(args.k + -args.k % _DOUBLE_STEP)
    m = min(args.m, max(1, PACK_BYTES // row_bytes))
    batches = min(max_batches, max(1, PACK_BYTES // (m * row_bytes)))
    allocate = memory.allocator((batches * m * row_bytes // 4,), torch.float32, torch.device("cpu"))
    return _PackingBuffer(abi.Strided(batch=m * row_bytes, row=row_bytes, column=4), batches, m, allocate)
