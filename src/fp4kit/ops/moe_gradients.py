"""The backward pass of an MoE layer. It works on the slots, sorted by expert, and never waits for a GPU.

A slot's result is linear in its routing weight. So the gradients go through the experts without those
weights, which are applied in the sums over the slots.
"""

from collections.abc import Container
from functools import partial

import torch
from torch.nn.functional import silu

from .. import reference
from ..core.problems import (
    DEFAULT_PROLOGUE,
    Dequantization,
    Epilogue,
    Gating,
    InputGradient,
    Linear,
    MoE,
    Permute,
    Permuted,
    Projection,
    Prologue,
    Unpermute,
)
from ..core.tensor import FP4Tensor
from ..dispatch import plan_cache
from . import library
from .unfused_moe import sum_by_group

_IN_FLOAT32 = Epilogue(out_dtype=torch.float32)
_PLAIN_SWIGLU = None, Gating()


def moe_gradients(problem: MoE, gradient: torch.Tensor, trained: Container[str]) -> dict[str, torch.Tensor]:
    """Returns the gradients of the arguments that are named in `trained`."""
    x, ids, x_prologue = problem.x, problem.ids, problem.prologue
    if isinstance(x, FP4Tensor):
        # Quantizing an FP4 x a second time could change it, as the rule "ceil" does.
        x, x_prologue = library.dequantize(Dequantization(x, torch.bfloat16)), DEFAULT_PROLOGUE
    dtype, experts, gating = x.dtype, problem.experts, problem.epilogue.gating
    # A routing weight's gradient is the dot product of the slot's result and its token's gradient. If nothing
    # is rounded or added in between, the same product can be taken before down, which need not run again.
    skips_down = (
        problem.prologue.activations is None and problem.down.bias is None and gradient.dtype == dtype
    )

    def project(rows: torch.Tensor, projection: Projection, prologue: Prologue) -> torch.Tensor:
        step = Linear(rows, projection, prologue=prologue, epilogue=_IN_FLOAT32, offsets=offsets)
        return library.run(step, plan_cache.linear, library.linear)

    def project_back(rows: torch.Tensor, projection: Projection) -> torch.Tensor:
        return library.input_gradient(InputGradient(rows.to(dtype), projection.w, offsets, torch.float32))

    # Sort the slots, and give each its token and that token's gradient. Empty slots come last, in no group.
    x_rows, offsets, positions = _permute(Permute(x, ids, experts))
    d_values = _permute(Permute(gradient, ids, experts)).tokens
    assert isinstance(x_rows, torch.Tensor)
    assert isinstance(d_values, torch.Tensor)

    # Compute the hidden values again, and go back through down and the gating.
    d_hidden = project_back(d_values, problem.down)
    gate, up = (project(x_rows, own, x_prologue) for own in (problem.gate, problem.up))
    hidden, d_gate, d_up = _gating(gate, up, d_hidden, gating, not skips_down and "weights" in trained)
    del x_rows, gate

    results: dict[str, torch.Tensor] = {}
    if "weights" in trained:
        if hidden is None:  # Plain SwiGLU is linear in up, so the product can be taken there too.
            terms = up.mul_(d_up)
        elif skips_down:
            terms = hidden.mul_(d_hidden)
        else:
            terms = project(hidden.to(dtype), problem.down, problem.prologue).mul_(d_values)
        dots = terms.sum(-1, dtype=torch.float32)
        del terms
        results["weights"] = dots.index_select(0, positions).view(ids.shape).to(problem.weights.dtype)
    del up, hidden, d_hidden

    # Add up the slots: by expert for the biases, and by token for x.
    for field, output in ("gate", d_gate), ("up", d_up), ("down", d_values):
        if f"{field}_bias" in trained:
            weights = problem.weights.float().masked_fill(ids < 0, 0).flatten()
            weights = weights.scatter(0, positions.long(), weights)
            sums, bias = sum_by_group(output * weights.unsqueeze(1), offsets), getattr(problem, field).bias
            results[f"{field}_bias"] = sums.sum_to_size(bias.shape).to(bias.dtype)
    if "x" in trained:
        through_gate, through_up = (
            _unpermute(Unpermute(project_back(*own), ids, problem.weights, positions, experts, torch.float32))
            for own in ((d_gate, problem.gate), (d_up, problem.up))
        )
        results["x"] = through_gate.add_(through_up).to(dtype)
    return results


def _gating(
    gate: torch.Tensor, up: torch.Tensor, d_hidden: torch.Tensor, gating: Gating | None, needs_hidden: bool
) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The hidden values, which plain SwiGLU gives only if needed, and the gradients of gate and up."""
    if gating in _PLAIN_SWIGLU:  # It takes a third of the general formula's passes over memory.
        d_gate = torch.ops.aten.silu_backward.default(d_hidden * up, gate)
        activated = silu(gate)
        hidden = activated * up if needs_hidden else None
        return hidden, d_gate, activated.mul_(d_hidden)
    with torch.enable_grad():
        hidden = reference.gated(gate.requires_grad_(), up.requires_grad_(), gating)
    d_gate, d_up = torch.autograd.grad(hidden, (gate, up), d_hidden)
    return hidden.detach(), d_gate, d_up


def _permute(problem: Permute) -> Permuted:
    """Permuting and unpermuting have no operators, so a tracer gets the reference's steps."""
    return library.run(problem, plan_cache.permute, partial(reference.permute, checked=False))


def _unpermute(problem: Unpermute) -> torch.Tensor:
    return library.run(problem, plan_cache.unpermute, reference.unpermute)
