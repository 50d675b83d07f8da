"""A workload is one public call with its data, and the problem that the call is meant to solve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..core.plans import Explanation
from ..core.problems import Dequantization, Linear, LinearList, MoE, Quantization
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
            return plan_cache.linear.plan(problem).explanation
        if isinstance(problem, LinearList):
            return plan_cache.linear_list.plan(problem).explanation
        if isinstance(problem, MoE):
            return plan_cache.moe.plan(problem).explanation
        if isinstance(problem, Quantization):
            return plan_cache.quantize.plan(problem).explanation
        return plan_cache.dequantize.plan(problem).explanation


def kernel_name(explanation: Explanation) -> str:
    """The other back ends have one kernel for each op."""
    backend = explanation.backend
    return f"{backend} {explanation.kernel}" if backend in ("cuda", "cpu") else backend


def linear(problem: Linear) -> Workload:
    x, w, bias = problem.x, problem.w, problem.projection.bias
    options: dict[str, Any] = {"out_dtype": problem.epilogue.out_dtype, "out": problem.out}
    if (offsets := problem.offsets) is not None:
        options["activations"] = problem.prologue.activations
        return Workload(
            problem, (w,), lambda w: partial(functional.grouped_linear, x, w, offsets, bias, **options)
        )
    options |= problem.prologue._asdict()
    if problem.up is None:
        return Workload(problem, (w,), lambda w: partial(functional.linear, x, w, bias, **options))
    options |= {"gate_bias": bias, "up_bias": problem.up.bias}
    return Workload(
        problem, (w, problem.up.w), lambda gate, up: partial(functional.swiglu, x, gate, up, **options)
    )


def quantization(problem: Quantization) -> Workload:
    x, format, rule = problem.x, problem.format, problem.rule
    global_scale, scale_layout = problem.global_scale, problem.scale_layout
    options: dict[str, Any] = {"rule": rule, "global_scale": global_scale, "scale_layout": scale_layout}
    return Workload(problem, (x,), lambda x: partial(functional.quantize, x, format, **options))


def dequantization(problem: Dequantization) -> Workload:
    return Workload(problem, (problem.q,), lambda q: partial(functional.dequantize, q, problem.dtype))
