"""A workload is one public call with its data, and the problem that the call is meant to solve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..core import validation
from ..core.problems import Dequantization, Explanation, Linear, LinearList, MoE, Quantization
from ..core.tensor import FP4Tensor
from ..dispatch import plan_cache
from ..ops import functional

Call = Callable[[], Any]
Weights = tuple[torch.Tensor | FP4Tensor, ...]


@dataclass(frozen=True)
class Workload:
    problem: Linear | LinearList | MoE | Quantization | Dequantization
    weights: Weights  # the operands that a timed call must find outside L2
    bind: Callable[..., Call]  # from such weights to the call; a mixture's also takes other `ids`

    def call(self) -> Call:
        return self.bind(*self.weights)

    def explain(self) -> Explanation:
        problem = self.problem
        if isinstance(problem, Linear):
            return plan_cache.linear.plan(problem, validation.check_linear).explanation
        if isinstance(problem, LinearList):
            return plan_cache.linear_list.plan(problem, validation.check_linear_list).explanation
        if isinstance(problem, MoE):
            return plan_cache.moe.plan(problem, validation.check_moe).explanation
        if isinstance(problem, Quantization):
            return plan_cache.quantize.plan(problem, validation.check_quantization).explanation
        return plan_cache.dequantize.plan(problem, validation.check_dequantization).explanation


def kernel_name(explanation: Explanation) -> str:
    """The other back ends have one kernel for each op."""
    backend = explanation.backend
    return f"{backend} {explanation.kernel}" if backend in ("cuda", "cpu") else backend


def product(problem: Linear) -> Workload:
    x, w, bias, up = problem.x, problem.w, problem.bias, problem.up
    options: dict[str, Any] = {
        name: getattr(problem, name)
        for name, default in Linear._field_defaults.items()
        if name not in ("bias", "up", "up_bias", "offsets") and getattr(problem, name) is not default
    }
    if (offsets := problem.offsets) is not None:
        return Workload(
            problem, (w,), lambda w: partial(functional.grouped_linear, x, w, offsets, bias, **options)
        )
    if up is None:
        return Workload(problem, (w,), lambda w: partial(functional.linear, x, w, bias, **options))
    options |= {"gate_bias": bias, "up_bias": problem.up_bias}
    return Workload(problem, (w, up), lambda gate, up: partial(functional.swiglu, x, gate, up, **options))


def quantization(problem: Quantization) -> Workload:
    x, format, rule, global_scale, scale_layout = problem
    options: dict[str, Any] = {"rule": rule, "global_scale": global_scale, "scale_layout": scale_layout}
    return Workload(problem, (x,), lambda x: partial(functional.quantize, x, format, **options))


def dequantization(problem: Dequantization) -> Workload:
    return Workload(problem, (problem.q,), lambda q: partial(functional.dequantize, q, problem.dtype))
