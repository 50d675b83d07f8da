"""A workload is one public call with its data, and the problem that the call is meant to solve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..core.plans import Explanation
from ..core.problems import DEFAULT_PROLOGUE, Dequantization, Linear, LinearList, MoE, Prologue, Quantization
from ..core.tensor import FP4Tensor
from ..dispatch import plan_cache
from ..ops import functional

Call = Callable[[], Any]
Weights = tuple[torch.Tensor | FP4Tensor, ...]

_PLAN_CACHES: dict[type, plan_cache.PlanCache[Any, Any]] = {
    Linear: plan_cache.linear,
    LinearList: plan_cache.linear_list,
    MoE: plan_cache.moe,
    Quantization: plan_cache.quantize,
    Dequantization: plan_cache.dequantize,
}


@dataclass(frozen=True)
class Workload:
    problem: Linear | LinearList | MoE | Quantization | Dequantization
    weights: Weights  # the operands that must not be in L2 when a timed call starts
    bind: Callable[..., Call]  # This makes the call on a copy of the weights. For MoE it also takes `ids`.

    def explain(self) -> Explanation:
        return _PLAN_CACHES[type(self.problem)].plan(self.problem).explanation

    def weight_only(self) -> "Workload":
        """The same matmul or MoE layer on the same operands, without `activations`."""
        assert isinstance(self.problem, Linear | MoE)

        def bind(*weights: Any, **routing: torch.Tensor) -> Call:
            call: Callable[..., Any] = self.bind(*weights, **routing)
            return partial(call, activations=None)

        return Workload(self.problem._replace(prologue=DEFAULT_PROLOGUE), self.weights, bind)


def kernel_name(explanation: Explanation) -> str:
    """Only the CUDA and CPU back ends have several kernels for an op, so the others' names are enough."""
    backend = explanation.backend
    name = f"{backend} {explanation.kernel}" if backend in ("cuda", "cpu") else backend
    return f"{name} fp8" if explanation.in_fp8 else name


def options_of(prologue: Prologue) -> dict[str, Any]:
    """Options at their defaults are left out, because passing them would add to the host time."""
    options = {
        "activations": prologue.public_activations,
        "activation_rule": prologue.activation_rule,
        "allow_fp8": prologue.allow_fp8,
    }
    return {name: value for name, value in options.items() if value}


def of(problem: Linear | Quantization | Dequantization) -> Workload:
    """The workload that calls the problem's public function. A `Linear` has no epilogue and no `out`."""
    if isinstance(problem, Dequantization):
        return Workload(problem, (problem.q,), lambda q: partial(functional.dequantize, q, problem.dtype))
    if isinstance(problem, Quantization):
        options = problem._asdict()
        return Workload(problem, (options.pop("x"),), lambda x: partial(functional.quantize, x, **options))
    x, bias, offsets = problem.x, problem.projection.bias, problem.offsets
    options = options_of(problem.prologue)

    def bind(w: FP4Tensor, *up: FP4Tensor) -> Call:
        if problem.up is not None:
            return partial(functional.swiglu, x, w, *up, gate_bias=bias, up_bias=problem.up.bias, **options)
        if offsets is not None:
            return partial(functional.grouped_linear, x, w, offsets, bias, **options)
        return partial(functional.linear, x, w, bias, **options)

    return Workload(problem, tuple(projection.w for projection in problem.projections), bind)
