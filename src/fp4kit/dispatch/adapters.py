"""Plans that add a copy or a quantization before or after the plan for an easier problem."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard, TypeVar

import torch

from ..backends.common import abi, conversions, linear_plans
from ..backends.common.interface import Planner
from ..backends.common.linear_plans import LinearPlan
from ..core.plans import Explanation, Plan
from ..core.problems import (
    Dequantization,
    InputGradient,
    Linear,
    MoE,
    Problem,
    Quantization,
    Unpermute,
    map_operands,
)
from ..core.tensor import FP4Tensor

_HasOut = TypeVar("_HasOut", Linear, MoE, Unpermute)


def quantizing_first(
    problem: Linear, scale_layout: str, plan_quantization: Planner, plan_linear: Planner
) -> LinearPlan:
    if scale_layout != "plain" and problem.x.ndim != 2 + problem.batch_axes:
        # The layout would pad each matrix of x on its own.
        return _flattening_x(problem, plan_linear)
    # The result keeps the dtype of the float x.
    prologue = problem.prologue._replace(activations=None, activation_rule=None)
    epilogue = problem.epilogue._replace(out_dtype=problem.result_dtype)

    def quantization(p: Linear) -> Quantization:
        return p.prologue.quantization(p.x, scale_layout)

    def with_x(p: Linear, x: FP4Tensor) -> Linear:
        return Linear(x, p.projection, p.up, prologue, epilogue, p.offsets, p.out)

    blank_x = conversions.quantization_allocator(quantization(problem))(None)
    multiply = plan_linear(with_x(problem, blank_x))
    quantize = plan_quantization(quantization(problem))
    launches = quantize.explanation.launches or ("the reference's quantize",)
    return Plan(
        lambda p: multiply.run(with_x(p, quantize.run(quantization(p)))),
        _with_launches(multiply.explanation, before=launches),
    )


def copying_first(problem: Problem, planner: Planner) -> Plan[Problem, Any]:
    plan = planner(_with_dense_input(problem))

    def run(problem: Problem) -> Any:
        result = plan.run(_with_dense_input(problem))
        if isinstance(problem, Quantization) and problem.global_scale is not None:
            result.global_scale = problem.global_scale
        return result

    return Plan(run, _with_launches(plan.explanation, before=("a contiguous copy of the input",)))


def shares_scale_tiles(value: object) -> TypeGuard[FP4Tensor]:
    return isinstance(value, FP4Tensor) and value._shares_scale_tiles()


def separating_scales(problem: Any, planner: Planner) -> Plan[Any, Any]:
    """Kernels step from one matrix to the next by a stride, so each must have whole tiles of scales."""

    def separate(q: Any) -> Any:
        return q._like(q.codes, q._scale_bytes(), q.global_scale) if shares_scale_tiles(q) else q

    separated = partial(map_operands, separate)
    plan = planner(separated(problem))
    copy = "a copy of aiter's scales, as their matrices' rows are no multiple of 32"
    explanation = _with_launches(plan.explanation, before=(copy,))
    return Plan(lambda problem: plan.run(separated(problem)), explanation, provisional=plan.provisional)


def quantizing_as_one_matrix(problem: Quantization, planner: Planner) -> Plan[Quantization, FP4Tensor]:
    """aiter's layout pads a stack once, but the kernels would pad each of its matrices."""

    def flat(problem: Quantization) -> Quantization:
        x, global_scale = problem.x.detach(), problem.global_scale
        if global_scale is not None:
            global_scale = global_scale.detach().expand(x.shape[:-1]).flatten()
        return problem._replace(x=x.flatten(0, -2), global_scale=global_scale)

    plan = planner(flat(problem))

    def run(problem: Quantization) -> FP4Tensor:
        q: FP4Tensor = plan.run(flat(problem))
        q.codes = q.codes.unflatten(0, problem.x.shape[:-1])
        if problem.global_scale is not None:
            q.global_scale = problem.global_scale
        return q

    return Plan(run, plan.explanation)


def copying_to_out(problem: _HasOut, planner: Planner) -> Plan[_HasOut, torch.Tensor]:
    plan = planner(problem._replace(out=None))

    def run(problem: _HasOut) -> torch.Tensor:
        assert problem.out is not None
        return problem.out.copy_(plan.run(problem._replace(out=None)))

    return Plan(run, _with_launches(plan.explanation, after=("a copy to out",)))


def guarding_out(problem: Any, plan: Plan[Any, torch.Tensor], plan_apart: Planner) -> Plan[Any, torch.Tensor]:
    """Some thread blocks write while others still read, so an `out` that overlaps an input gets a copy."""
    read_last: Callable[..., Any] = linear_plans.tensors if isinstance(problem, Linear) else _read_last
    out_span, inputs = abi.span(problem.out), enumerate(read_last(problem, None))
    spans = [(at, abi.span(tensor)) for at, tensor in inputs if tensor is not None]

    def run(problem: Any) -> torch.Tensor:
        out: torch.Tensor = problem.out
        tensors, start = read_last(problem, None), out.data_ptr()
        for at, span in spans:
            if -span < tensors[at].data_ptr() - start < out_span:
                apart = problem._replace(out=None)
                return out.copy_(plan_apart(apart).run(apart))
        torch.autograd.graph.increment_version(out)
        return plan.run(problem)

    # `launch` needs no guard here, because its caller checks for overlaps.
    return Plan(run, plan.explanation, launch=plan.launch)


def _read_last(problem: MoE, _: None) -> tuple[torch.Tensor | None, ...]:
    """An MoE layer has read its other inputs before its last kernel, which may be down's, writes `out`."""
    return problem.ids, problem.weights, problem.down.bias, *abi.tensors(problem.down.w)


def _flattening_x(problem: Linear, planner: Planner) -> LinearPlan:
    if problem.out is not None:
        return copying_to_out(problem, planner)
    shape = problem.result_shape

    def flat(problem: Linear) -> Linear:
        assert isinstance(problem.x, torch.Tensor)
        return problem._replace(x=problem.x.reshape(-1, problem.x.shape[-1]))

    plan = planner(flat(problem))
    return Plan(lambda problem: plan.run(flat(problem)).view(shape), plan.explanation)


def _with_dense_input(problem: Any) -> Any:
    if isinstance(problem, Dequantization):
        return problem._replace(q=_dense_fp4(problem.q))
    indices = {"ids", "weights", "offsets"}.intersection(problem._fields)
    problem = problem._replace(
        **{name: value.contiguous() for name in indices if (value := getattr(problem, name)) is not None}
    )
    if isinstance(problem, Unpermute):
        return problem
    if isinstance(problem, InputGradient):
        return problem._replace(gradient=_dense(problem.gradient))
    x = problem.x
    problem = problem._replace(x=_dense_fp4(x) if isinstance(x, FP4Tensor) else _dense(x))
    if isinstance(problem, Quantization) and problem.global_scale is not None:
        return problem._replace(global_scale=_dense(problem.global_scale.expand(x.shape[:-1])))
    return problem


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is contiguous and aligned, whatever the original is."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _dense_fp4(q: FP4Tensor) -> FP4Tensor:
    q = q._plain()
    global_scale = q.global_scale
    if global_scale is not None and global_scale.numel() > 1:
        global_scale = _dense(global_scale.expand(q.shape[:-1]))
    return q._like(_dense(q.codes.view(torch.uint8)), _dense(q.scales.view(torch.uint8)), global_scale)


def _with_launches(
    explanation: Explanation, before: tuple[str, ...] = (), after: tuple[str, ...] = ()
) -> Explanation:
    return dataclasses.replace(explanation, launches=(*before, *explanation.launches, *after))
