"""The functions of `epilogues`, as one kernel each. This is imported only on a GPU, where torch has Triton.

torch.compile would write the same kernels, but takes many seconds to start.
"""

import importlib
from typing import Any

import torch

from ...core.problems import Gating

# Triton has no annotations, and CPU builds of torch come without it.
triton: Any = importlib.import_module("triton")
tl: Any = importlib.import_module("triton.language")

_BLOCK = 1024


def activate(
    y: torch.Tensor, gating: Gating, bias: torch.Tensor | None = None, ids: torch.Tensor | None = None
) -> torch.Tensor:
    m, n = y.shape[0], y.shape[1] // 2
    out = y.new_empty((m, n))
    constants = (None,) * 3 if gating == Gating() else gating  # Plain SwiGLU needs no clamps.
    _activate[m, triton.cdiv(n, _BLOCK)](y, bias, ids, out, y.stride(0), n, *constants, _BLOCK)
    return out


def weighted_sum(
    y: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
) -> torch.Tensor:
    (m, top_k), n = weights.shape, y.shape[1]
    out = y.new_empty((m, n))
    _weighted_sum[m, triton.cdiv(n, _BLOCK)](
        y, weights, positions, bias, ids, out, y.stride(0), n, top_k, _BLOCK
    )
    return out


@triton.jit
def _activate(
    y: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    n: tl.tensor,
    alpha: tl.constexpr,
    limit: tl.constexpr,
    shift: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < n
    gate = tl.load(y + row * stride + columns, inside).to(tl.float32)
    up = tl.load(y + row * stride + n + columns, inside).to(tl.float32)
    if bias is not None:
        own = bias + tl.load(ids + row) * 2 * n + columns
        gate += tl.load(own, inside).to(tl.float32)
        up += tl.load(own + n, inside).to(tl.float32)
    if alpha is None:
        result = gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, limit)
        result = gate * tl.sigmoid(alpha * gate) * (tl.clamp(up, -limit, limit) + shift)
    tl.store(out + row * n + columns, result, inside)


@triton.jit
def _weighted_sum(
    y: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    n: tl.tensor,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < n
    total = tl.zeros((block,), tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        row = slot if positions is None else tl.load(positions + slot)
        term = tl.load(y + row * stride + columns, inside).to(tl.float32)
        if bias is not None:
            term += tl.load(bias + tl.load(ids + slot) * n + columns, inside).to(tl.float32)
        total += term * tl.load(weights + slot)
    tl.store(out + token * n + columns, total, inside)
