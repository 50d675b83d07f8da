"""The ops as torch.library operators, which tracing (torch.compile, export, fake tensors) can see.

`schema` derives their arguments from the problems, and `autograd` gives them their backward passes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import reference
from ..core import swizzles, validation
from ..core.formats import FORMATS, NVFP4
from ..core.plans import Result
from ..core.problems import Dequantization, InputGradient, Linear, MoE, Problem, Quantization, operands
from ..core.tensor import FP4Tensor, exports_e8m0_as_bytes
from ..core.torch_internals import (
    has_dispatch_modes,
    has_functorch_transforms,
    is_jit_tracing,
    may_have_tangents,
)
from ..dispatch import plan_cache
from ..dispatch.plan_cache import PlanCache
from .schema import Schema

LINEAR = Schema(Linear)
MOE = Schema(MoE)
_QUANTIZE = Schema(Quantization)
_DEQUANTIZE = Schema(Dequantization)
_INPUT_GRADIENT = Schema(InputGradient)

_library = torch.library.Library("fp4kit", "DEF")


def run(problem: Problem, plans: PlanCache[Problem, Result], operator: Callable[[Problem], Result]) -> Result:
    """An eager call goes straight to its plan. The operator takes whatever torch must see."""
    if not is_traced(problem):  # type: ignore[arg-type]
        plan = plans.eager_plan(problem)
        if plan is not None:
            return plan.run(problem)
    return operator(problem)


def is_traced(problem: Iterable[Any]) -> bool:
    """Whether something watches torch's dispatcher. Other calls skip it, as it costs as much as a launch."""
    if torch.compiler.is_compiling():
        return True
    if may_have_tangents() and any(map(_has_tangent, operands(problem))):
        raise NotImplementedError("fp4kit's ops have no gradients in forward mode")
    return bool(has_dispatch_modes() or is_jit_tracing() or has_functorch_transforms())


def _has_tangent(value: object) -> bool:
    if isinstance(value, FP4Tensor):
        return any(map(_has_tangent, (value.codes, value.scales, value.global_scale)))
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None


def linear(problem: Linear) -> torch.Tensor:
    validation.check_linear(problem)
    return _call(torch.ops.fp4kit._linear, LINEAR, problem)


def moe(problem: MoE) -> torch.Tensor:
    validation.check_moe(problem)
    return _call(torch.ops.fp4kit._moe, MOE, problem)


def _call(operator: Any, schema: Schema[Any], problem: Linear | MoE) -> torch.Tensor:
    arguments = schema.named(schema.flatten(problem))
    # A graph records the result's dtype, so that must not follow x if autocast later changes the dtype of x.
    arguments["epilogue_out_dtype"] = problem.result_dtype
    result: torch.Tensor = operator(*arguments.values())
    return result if problem.out is None else problem.out.copy_(result)


def quantize(problem: Quantization) -> FP4Tensor:
    validation.check_quantization(problem)
    given = problem.global_scale
    detached = Quantization(
        problem.x.detach(),
        problem.format,
        problem.rule,
        None if given is None else given.detach(),
        problem.scale_layout,
    )
    codes, scales, *automatic = torch.ops.fp4kit._quantize(*_QUANTIZE.flatten(detached))
    if problem.format != "mxfp4" or not exports_e8m0_as_bytes():
        scales = scales.view(FORMATS[problem.format].scale_dtype)
    global_scale = automatic[0] if automatic else given
    return FP4Tensor._unchecked(codes, scales, problem.format, global_scale, problem.scale_layout)


def dequantize(problem: Dequantization) -> torch.Tensor:
    validation.check_dequantization(problem)
    result: torch.Tensor = torch.ops.fp4kit._dequantize(*_DEQUANTIZE.flatten(problem))
    return result


def input_gradient(problem: InputGradient) -> torch.Tensor:
    # With gradients on, the operator is there to refuse a second order.
    if type(problem.gradient) is torch.Tensor and not (torch.is_grad_enabled() or is_traced(problem)):
        return _run_input_gradient(problem)
    result: torch.Tensor = torch.ops.fp4kit._input_gradient(*_INPUT_GRADIENT.flatten(problem))
    return result


def _fake_result(problem: Linear | MoE | InputGradient) -> torch.Tensor:
    return torch.empty(problem.result_shape, dtype=problem.result_dtype, device=problem.device)


def _run_quantize(problem: Quantization) -> list[torch.Tensor]:
    """The codes, the scales, and the global scale if it was computed here."""
    q = plan_cache.quantize.run(problem)
    automatic = [] if q.global_scale is None or problem.global_scale is not None else [q.global_scale]
    return [q.codes, q.scales.view(torch.uint8), *automatic]


def _fake_quantize(problem: Quantization) -> list[torch.Tensor]:
    x, spec = problem.x, FORMATS[problem.format]
    codes = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8)
    scales = x.new_empty(swizzles.scales_shape(x.shape, spec.block, problem.scale_layout), dtype=torch.uint8)
    if spec is NVFP4 and problem.global_scale is None:
        return [codes, scales, x.new_empty((), dtype=torch.float32)]
    return [codes, scales]


def _fake_dequantize(problem: Dequantization) -> torch.Tensor:
    return problem.q.codes.new_empty(problem.q.shape, dtype=problem.dtype)


def _run_input_gradient(problem: InputGradient) -> torch.Tensor:
    """Only groups have a kernel. All else takes the reference's steps, with a kernel to dequantize."""
    if problem.offsets is not None:
        plan = plan_cache.input_gradient.eager_plan(problem) or plan_cache.input_gradient.plan(problem)
        if plan.explanation.backend != "reference":
            return plan.run(problem)
    return reference.input_gradient(problem, _dequantized)


def _dequantized(q: FP4Tensor, dtype: torch.dtype) -> torch.Tensor:
    problem, plans = Dequantization(q, dtype), plan_cache.dequantize
    return (plans.eager_plan(problem) or plans.plan(problem)).run(problem)


def _register(
    name: str,
    schema: Schema[Problem],
    real: Callable[[Problem], Any],
    fake: Callable[[Problem], Any],
    returns: str = "Tensor",
) -> None:
    _library.define(f"{name}{schema} -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, lambda *arguments: real(schema.unflatten(arguments)), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"fp4kit::{name}", lambda *arguments: fake(schema.unflatten(arguments)), lib=_library
    )


_register("_linear", LINEAR, plan_cache.linear.run, _fake_result)
_register("_moe", MOE, plan_cache.moe.run, _fake_result)
_register("_quantize", _QUANTIZE, _run_quantize, _fake_quantize, returns="Tensor[]")
_register("_dequantize", _DEQUANTIZE, plan_cache.dequantize.run, _fake_dequantize)
_register("_input_gradient", _INPUT_GRADIENT, _run_input_gradient, _fake_result)
