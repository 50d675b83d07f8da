"""The dense baseline: torch's matmuls, on weights that were dequantized beforehand. A GPU runs cuBLAS."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch.nn.functional import grouped_mm, linear

from ... import reference
from ...core.problems import Gating, MoE, Projection
from ...core.tensor import FP4Tensor
from ...reference.bounds import Dequantize
from ..timing import Timer, Timing
from ..workloads import Call
from . import epilogues
from .job import Baseline, Job

# The rest of a GPU's memory is for the FP4 weights, Humming's copies of them, and the floor's buffers.
_MAX_MEMORY_SHARE = 0.25


def prepare(
    stacks: Sequence[Projection], dequantize: Dequantize, dtype: torch.dtype | None = None
) -> Baseline:
    """A CPU gets bf16 only on request. Many only emulate it, which makes that baseline too easy to beat."""
    device = stacks[0].w.device
    chosen = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    weight_bytes = sum(math.prod(stack.w.shape) for stack in stacks) * chosen.itemsize
    if device.type == "cuda":
        _require_room(weight_bytes, torch.cuda.get_device_properties(device).total_memory)

    def dense(w: FP4Tensor) -> torch.Tensor:
        # `dequantize` keeps its float32 result, which for a stack of experts would be too large.
        return reference.dequantize(w, chosen) if w.ndim == 3 else dequantize(w).to(chosen)

    first = [dense(stack.w) for stack in stacks]
    copy = cache(lambda index: [w.clone() for w in first] if index else first)

    def time(job: Job, timer: Timer) -> Timing:
        xs = [x.to(chosen) for x in job.xs]
        if isinstance(job.problem, MoE):
            layer = _moe_layer(job.problem, xs[0], job.gating, *(stack.bias for stack in stacks))
            return job.time(timer, lambda index, ids: [partial(layer, *copy(index), ids)], weight_bytes)

        def matmuls_on(index: int) -> list[Call]:
            return [partial(linear, x, w) for x, w in zip(xs, copy(index), strict=True)]

        return job.time(timer, matmuls_on, weight_bytes)

    return time


def _require_room(weight_bytes: int, memory_bytes: int) -> None:
    if weight_bytes > _MAX_MEMORY_SHARE * memory_bytes:
        raise MemoryError(
            f"its bf16 weights need {weight_bytes / 1e9:.1f} GB, and may take only {_MAX_MEMORY_SHARE:.0%} "
            f"of the GPU's {memory_bytes / 1e9:.0f} GB; --no-cublas leaves it out"
        )


def _moe_layer(
    problem: MoE, x: torch.Tensor, gating: Gating, bias: torch.Tensor | None, down_bias: torch.Tensor | None
) -> Callable[..., torch.Tensor]:
    """The layer starts by sorting the ids. Torch's grouped GEMM takes no bias, so each epilogue adds it."""
    steps = epilogues.on(x.device)
    top_k = problem.ids.shape[1]
    experts = torch.arange(problem.experts, dtype=torch.int32, device=x.device)
    rows = torch.arange(problem.ids.numel(), device=x.device)

    def layer(gate_up: torch.Tensor, down: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        sorted_ids, order = ids.flatten().sort()
        offsets = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        positions = torch.empty_like(order).scatter_(0, order, rows)
        y = grouped_mm(x.index_select(0, order // top_k), gate_up.mT, offs=offsets)
        y = grouped_mm(steps.activate(y, gating, bias, sorted_ids), down.mT, offs=offsets)
        result: torch.Tensor = steps.weighted_sum(y, problem.weights, positions, down_bias, ids)
        return result

    return layer
