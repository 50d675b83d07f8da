"""The operators' backward passes: to float tokens, biases and routing weights. FP4 operands are frozen.

Quantizing the tokens on the way counts as the identity. Nothing as large as the weights or the hidden values
is saved, so the gated ops compute their projections again.
"""

from typing import Any, NoReturn

import torch

from ..core.problems import Linear, float_dtype
from ..core.tensor import FP4Tensor
from ..reference import gated
from . import library, unfused_moe
from .functional import dequantize, grouped_linear

# Places among the operators' arguments, where an operand takes four.
_TOKENS, _GLOBAL_SCALE, _BIAS, _UP_BIAS = 0, 2, 12, 13


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.options = [None if isinstance(value, torch.Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in inputs))


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, up = library.as_product(*inputs).x, inputs[8]
    if up is None and isinstance(x, torch.Tensor):
        inputs = x.new_empty(0), *inputs[1:]  # only their dtype matters
    _save(ctx, inputs, output)


def _restore(ctx: Any, operands: int) -> list[Any]:
    if any(ctx.needs_input_grad[_GLOBAL_SCALE : 4 * operands : 4]):
        _refuse()
    return [
        option if tensor is None else tensor
        for tensor, option in zip(ctx.saved_tensors, ctx.options, strict=True)
    ]


def _product_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    problem = library.as_product(*_restore(ctx, 3))
    x, w, bias, up, up_bias = problem[:5]
    projections = [(w, bias, _BIAS, gradient)]
    if up is not None:
        alone = problem._replace(up=None, up_bias=None, out_dtype=torch.float32)
        gate_values, up_values = library.linear(alone), library.linear(alone._replace(w=up, bias=up_bias))
        sigmoid = gate_values.sigmoid()
        silu = gate_values * sigmoid
        projections = [
            (w, bias, _BIAS, gradient * up_values * (sigmoid + silu * (1 - sigmoid))),
            (up, up_bias, _UP_BIAS, gradient * silu),
        ]
    results: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
    for weights, own_bias, place, own in projections:
        if ctx.needs_input_grad[_TOKENS]:
            share = library.input_gradient(own.to(float_dtype(x)), weights, problem.offsets)
            results[_TOKENS] = share if (earlier := results[_TOKENS]) is None else earlier + share
        if own_bias is not None and ctx.needs_input_grad[place]:
            results[place] = _sum_over_tokens(own, problem).sum_to_size(own_bias.shape).to(own_bias.dtype)
    return tuple(results)


def _sum_over_tokens(gradient: torch.Tensor, problem: Linear) -> torch.Tensor:
    """One sum for each row of the weights."""
    if problem.offsets is not None:
        groups = unfused_moe.group_of_each(gradient.shape[0], problem.offsets)
        members = groups == torch.arange(problem.w.shape[0], device=groups.device).unsqueeze(1)
        # A product has a fixed order, unlike index_add, and neither TF32 nor autocast degrades float64.
        return members.double() @ gradient.double()
    tokens = gradient if problem.batch_axes else gradient.unsqueeze(0).flatten(0, -2)
    return tokens.sum(-2, dtype=torch.float32)


def _mixture_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():
        _refuse()
    arguments = _restore(ctx, 4)
    trained = [place for place, needed in enumerate(ctx.needs_input_grad) if needed]
    for place in trained:
        arguments[place] = arguments[place].detach().requires_grad_()
    p = library.as_mixture(*arguments)
    x = dequantize(p.x, torch.bfloat16) if isinstance(p.x, FP4Tensor) else p.x

    def mlp(rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        def project(x: torch.Tensor, w: FP4Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            return grouped_linear(x, w, offsets, bias, activations=p.activations, out_dtype=torch.float32)

        hidden = gated(project(rows, p.gate, p.gate_bias), project(rows, p.up, p.up_bias), p.gating)
        return project(hidden.to(x.dtype), p.down, p.down_bias)

    with torch.enable_grad():
        result = unfused_moe.moe(x, p.ids, p.weights, len(p.gate), mlp)
    gradients = torch.autograd.grad(result, [arguments[place] for place in trained], gradient.float())
    by_place = dict(zip(trained, gradients, strict=True))
    return tuple(by_place.get(place) for place in range(len(arguments)))


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "fp4kit's ops have no gradients to FP4 tensors' scales, nor of the second order"
    )


torch.library.register_autograd("fp4kit::_product", _product_backward, setup_context=_save_product)
torch.library.register_autograd("fp4kit::_mixture", _mixture_backward, setup_context=_save)
for _name in "_quantize", "_dequantize", "_input_gradient":
    torch.library.register_autograd(f"fp4kit::{_name}", _refuse)
