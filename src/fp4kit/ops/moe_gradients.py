"""The backward pass of an MoE layer. It works on the slots, sorted by expert, and never waits for a GPU.

A slot's result is linear in its routing weight. So the gradients go through the experts without those
weights, which are applied in the sums over the slots.
"""

import math
from collections.abc import Container

import torch
from torch.nn.functional import embedding_bag, silu

from .. import reference
from ..core.problems import (
    DEFAULT_PROLOGUE,
    Dequantization,
    Epilogue,
    Gating,
    InputGradient,
    Linear,
    MoE,
    Projection,
    Prologue,
)
from ..core.tensor import FP4Tensor
from ..dispatch import plan_cache
from . import library
from .unfused_moe import sum_by_group

_IN_FLOAT32 = Epilogue(out_dtype=torch.float32)


def moe_gradients(problem: MoE, gradient: torch.Tensor, trained: Container[str]) -> dict[str, torch.Tensor]:
    """Returns the gradients of the arguments that are named in `trained`."""
    x, ids, x_prologue = problem.x, problem.ids, problem.prologue
    if isinstance(x, FP4Tensor):
        # Quantizing an FP4 x a second time could change it, as the rule "ceil" does.
        x, x_prologue = library.dequantize(Dequantization(x, torch.bfloat16)), DEFAULT_PROLOGUE
    dtype = x.dtype

    def project(rows: torch.Tensor, projection: Projection, prologue: Prologue) -> torch.Tensor:
        step = Linear(rows, projection, prologue=prologue, epilogue=_IN_FLOAT32, offsets=offsets)
        return library.run(step, plan_cache.linear, library.linear)

    def project_back(rows: torch.Tensor, projection: Projection) -> torch.Tensor:
        return library.input_gradient(InputGradient(rows.to(dtype), projection.w, offsets, torch.float32))

    # Sort the slots, and give each its token and that token's gradient.
    order, offsets, positions = reference.sort_slots(ids, problem.experts)
    tokens = order // max(ids.shape[-1], 1)
    x_rows, d_values = (torch.atleast_2d(own).flatten(0, -2).index_select(0, tokens) for own in (x, gradient))

    # Compute the hidden values again, and go back through down and the gating.
    gate, up = (project(x_rows, own, x_prologue).requires_grad_() for own in (problem.gate, problem.up))
    del x_rows
    with torch.enable_grad():
        hidden = _gated(gate, up, problem.epilogue.gating)
    d_hidden = project_back(d_values, problem.down)
    d_gate, d_up = torch.autograd.grad(hidden, (gate, up), d_hidden)
    del gate, up

    results: dict[str, torch.Tensor] = {}
    is_empty = (ids < 0) | (ids >= problem.experts)
    if "weights" in trained:
        # A weight's gradient is the dot product of the slot's result and `d_values`. If nothing is rounded or
        # added in between, the same product can be taken before down, which then need not run again.
        if problem.prologue.activations is None and problem.down.bias is None and gradient.dtype == dtype:
            dots = (hidden * d_hidden).sum(-1)
        else:
            dots = project(hidden.detach().to(dtype), problem.down, problem.prologue).mul_(d_values).sum(-1)
        dots = dots.index_select(0, positions).view(ids.shape)
        results["weights"] = dots.masked_fill(is_empty, 0).to(problem.weights.dtype)
    del hidden, d_hidden

    # Add up the slots: by expert for the biases, and by token for x.
    weights = problem.weights.float().masked_fill(is_empty, 0).flatten()
    for field, output in ("gate", d_gate), ("up", d_up), ("down", d_values):
        if f"{field}_bias" in trained:
            bias = getattr(problem, field).bias
            sums = sum_by_group(output * weights.index_select(0, order).unsqueeze(1), offsets)
            results[f"{field}_bias"] = sums.sum_to_size(bias.shape).to(bias.dtype)
    if "x" in trained:
        starts = (
            torch.arange(math.prod(ids.shape[:-1]), dtype=positions.dtype, device=ids.device) * ids.shape[-1]
        )
        # An embedding bag gathers, weighs and adds each token's rows in one pass, in a fixed order.
        through_gate, through_up = (
            embedding_bag(positions, project_back(*own), starts, mode="sum", per_sample_weights=weights)
            for own in ((d_gate, problem.gate), (d_up, problem.up))
        )
        results["x"] = (through_gate + through_up).to(dtype).view(x.shape)
    return results


def _gated(gate: torch.Tensor, up: torch.Tensor, gating: Gating | None) -> torch.Tensor:
    """Plain SwiGLU takes a third of the passes over memory that the general formula does."""
    return silu(gate) * up if gating in (None, Gating()) else reference.gated(gate, up, gating)
