"""The backward passes, to float activations, biases and routing weights. FP4 operands are frozen.

Quantizing the activations counts as the identity, which is the straight-through estimator. Nothing as large
as the weights or the hidden values is saved, so the gated ops compute their projections again.
"""

import itertools
from collections.abc import Container, Iterable
from typing import Any, NoReturn

import torch

from ..core.problems import Epilogue, InputGradient, Linear, MoE, Projection, float_dtype
from ..core.tensor import FP4Tensor
from ..dispatch import plan_cache
from ..dispatch.guards import ORDINARY_TYPES
from . import library, unfused_moe
from .library import LINEAR, MOE
from .moe_gradients import moe_gradients
from .schema import Schema

_Gradients = tuple[torch.Tensor | None, ...]
# These are the first inputs of `_EagerLinear` and `_EagerMoE`, by their names in the operators.
_LINEAR_INPUTS = "x", "projection_bias", "up_bias"
_MOE_INPUTS = "x", "weights", "gate_bias", "up_bias", "down_bias"
_IN_FLOAT32 = Epilogue(out_dtype=torch.float32)


def linear(problem: Linear) -> torch.Tensor:
    """Runs a matmul. An eager one whose x needs a gradient skips the operator too.

    torch.library's autograd takes several times as much host time as an autograd.Function.
    """
    x: Any = problem.x
    if not (type(x) in ORDINARY_TYPES and x.requires_grad and _is_eager_training(problem)):
        return library.run(problem, plan_cache.linear, library.linear)
    bias, up = problem.projection.bias, problem.up
    if up is None and not getattr(bias, "requires_grad", False):
        return _EagerProduct.apply(x, problem)  # type: ignore[no-untyped-call, no-any-return, unused-ignore]
    biases = bias, None if up is None else up.bias
    return _EagerLinear.apply(x, *biases, problem)  # type: ignore[no-untyped-call, no-any-return, unused-ignore]


def moe(problem: MoE) -> torch.Tensor:
    """Does for an MoE layer what `linear` does for a matmul."""
    x: Any = problem.x
    if not (type(x) in ORDINARY_TYPES and x.requires_grad and _is_eager_training(problem)):
        return library.run(problem, plan_cache.moe, library.moe)
    gate, up, down = problem.gate, problem.up, problem.down
    # The global scales are inputs only so that asking for their gradients gets the usual refusal.
    scales = [getattr(own.w, "global_scale", None) for own in (gate, up, down)]
    inputs = x, problem.weights, gate.bias, up.bias, down.bias
    return _EagerMoE.apply(*inputs, problem, *scales)  # type: ignore[no-untyped-call, no-any-return, unused-ignore]


def _is_eager_training(problem: Linear | MoE) -> bool:
    return torch.is_grad_enabled() and problem.out is None and not library.is_traced(problem)


class _EagerProduct(torch.autograd.Function):
    """The usual case of `_EagerLinear`, in much less host time: no gating, and only x needs a gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, problem: Linear) -> torch.Tensor:
        result = library.run(problem, plan_cache.linear, library.linear)
        w = problem.projection.w
        ctx.save_for_backward(_code_bytes(w), w.scales, w.global_scale, problem.offsets)
        ctx.options = x.dtype, w.format, w.scale_layout, w.code_layout
        return result.detach()  # If the plan returned a view, torch would forbid changing it in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:
        codes, scales, global_scale, offsets = ctx.saved_tensors
        dtype, format, scale_layout, code_layout = ctx.options
        if global_scale is not None and global_scale.requires_grad:
            _refuse()
        w = FP4Tensor._unchecked(codes, scales, format, global_scale, scale_layout, code_layout)
        rounded = gradient if gradient.dtype is dtype else gradient.to(dtype)
        return library.input_gradient(InputGradient(rounded, w, offsets, dtype)), None


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: Any, up_bias: Any, problem: Linear) -> torch.Tensor:
        result = library.run(problem, plan_cache.linear, library.linear)
        # The weights are frozen, so a plain matmul needs only the dtype of x.
        _save_projections(ctx, problem.projections, x if problem.gated else x.new_empty(0), problem.offsets)
        ctx.prologue = problem.prologue
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:
        (first, *up), (x, offsets) = _restore_projections(ctx)
        problem = Linear(x, first, up[0] if up else None, ctx.prologue, offsets=offsets)
        trained = list(itertools.compress(_LINEAR_INPUTS, ctx.needs_input_grad))
        return *map(_linear_gradients(problem, gradient, trained).get, _LINEAR_INPUTS), None


class _EagerMoE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        problem: MoE = inputs[len(_MOE_INPUTS)]
        result = library.run(problem, plan_cache.moe, library.moe)
        projections = problem.gate, problem.up, problem.down
        _save_projections(ctx, projections, problem.x, problem.ids, problem.weights)
        ctx.options = problem.prologue, problem.epilogue
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:
        if torch.is_grad_enabled():
            _refuse()
        (gate, up, down), (x, ids, weights) = _restore_projections(ctx)
        problem = MoE(x, gate, up, down, ids, weights, *ctx.options)
        trained = list(itertools.compress(_MOE_INPUTS, ctx.needs_input_grad))
        return *map(moe_gradients(problem, gradient, trained).get, _MOE_INPUTS), None, None, None, None


def _save_projections(ctx: Any, projections: Iterable[Projection], *others: Any) -> None:
    """The weights are saved as tensors, so that torch notices if they change, and its hooks see them."""
    saved: list[torch.Tensor | None] = []
    ctx.packings = []
    for w, bias in projections:
        saved += _code_bytes(w), w.scales, w.global_scale, bias
        ctx.packings.append((w.format, w.scale_layout, w.code_layout))
    ctx.save_for_backward(*saved, *others)


def _code_bytes(w: FP4Tensor) -> torch.Tensor:
    """A hook may copy what is saved, which not every release of torch can do for float4."""
    return w.codes if w.codes.dtype is torch.uint8 else w.codes.view(torch.uint8)


def _restore_projections(ctx: Any) -> tuple[list[Projection], list[Any]]:
    """Returns the projections and the other tensors that `_save_projections` was given."""
    projections, saved = [], ctx.saved_tensors
    for format, scale_layout, code_layout in ctx.packings:
        codes, scales, global_scale, bias, *saved = saved
        if global_scale is not None and global_scale.requires_grad:
            _refuse()
        w = FP4Tensor._unchecked(codes, scales, format, global_scale, scale_layout, code_layout)
        projections.append(Projection(w, bias))
    return projections, saved


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.options = [None if isinstance(value, torch.Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in inputs))


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    problem = LINEAR.unflatten(inputs)
    if not problem.gated and isinstance(problem.x, torch.Tensor):
        # The weights are frozen, so the backward pass needs only the dtype of x.
        inputs = tuple((LINEAR.named(inputs) | {"x": problem.x.new_empty(0)}).values())
    _save(ctx, inputs, output)


def _restore(ctx: Any, schema: Schema[Any]) -> tuple[dict[str, Any], list[str]]:
    """The saved arguments by name, and the names of those that need a gradient."""
    trained = [name for name, needed in schema.named(ctx.needs_input_grad).items() if needed]
    if any(name.endswith("_global_scale") for name in trained):
        _refuse()
    pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
    return schema.named([option if tensor is None else tensor for tensor, option in pairs]), trained


def _linear_backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:
    arguments, trained = _restore(ctx, LINEAR)
    return tuple(map(_linear_gradients(LINEAR.build(arguments), gradient, trained).get, arguments))


def _linear_gradients(
    problem: Linear, gradient: torch.Tensor, trained: Container[str]
) -> dict[str, torch.Tensor]:
    """Returns the gradients of the arguments that are named in `trained`."""
    # The gradient of each projection's output, by the name of its field.
    outputs = {"projection": gradient}
    if problem.gated:
        gate, up = (
            library.run(
                problem._replace(projection=own, up=None, epilogue=_IN_FLOAT32), plan_cache.linear, linear
            )
            for own in problem.projections
        )
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        outputs = {"projection": gradient * up * (sigmoid + silu * (1 - sigmoid)), "up": gradient * silu}
    results: dict[str, torch.Tensor] = {}
    for field, output in outputs.items():
        projection = getattr(problem, field)
        if "x" in trained:
            rounded = output.to(float_dtype(problem.x))
            term = library.input_gradient(
                InputGradient(rounded, projection.w, problem.offsets, rounded.dtype)
            )
            results["x"] = results["x"] + term if "x" in results else term
        if f"{field}_bias" in trained:
            sums = _sum_over_tokens(output, problem)
            results[f"{field}_bias"] = sums.sum_to_size(projection.bias.shape).to(projection.bias.dtype)
    return results


def _sum_over_tokens(gradient: torch.Tensor, problem: Linear) -> torch.Tensor:
    """The result has one sum for each row of the weights."""
    if problem.offsets is not None:
        return unfused_moe.sum_by_group(gradient, problem.offsets)
    tokens = gradient if problem.batch_axes else gradient.unsqueeze(0).flatten(0, -2)
    return tokens.sum(-2, dtype=torch.float32)


def _moe_backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:
    if torch.is_grad_enabled():
        _refuse()
    arguments, trained = _restore(ctx, MOE)
    return tuple(map(moe_gradients(MOE.build(arguments), gradient, trained).get, arguments))


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "fp4kit's ops have no gradients to FP4 tensors' scales, nor of the second order"
    )


torch.library.register_autograd("fp4kit::_linear", _linear_backward, setup_context=_save_linear)
torch.library.register_autograd("fp4kit::_moe", _moe_backward, setup_context=_save)
for _name in "_quantize", "_dequantize", "_input_gradient":
    torch.library.register_autograd(f"fp4kit::{_name}", _refuse)
