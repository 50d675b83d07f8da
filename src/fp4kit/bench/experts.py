"""A layer of experts as a workload, and how its timed calls take turns over the experts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core.problems import GATINGS, Epilogue, MoE, Projection
from ..core.tensor import FP4Tensor
from ..ops import functional
from .models import ExpertLayer
from .operands import Operands
from .timing import Timer, Timing
from .workloads import Call, Weights, Workload


def weights(operands: Operands, layer: ExpertLayer) -> Weights:
    """Gate and up as one [E, 2, I, K], down, and any biases of the two."""

    def arranged(part: torch.Tensor) -> torch.Tensor:
        return part.transpose(1, 2).contiguous().transpose(1, 2) if layer.interleaved else part

    both = matrices(operands, layer.format, layer.experts, 2, layer.inner, layer.hidden)
    both = both._like(arranged(both.codes), arranged(both.scales.view(torch.uint8)), both.global_scale)
    down = matrices(operands, layer.format, layer.experts, layer.hidden, layer.inner)
    if not layer.biased:
        return both, down
    return both, down, arranged(operands.gaussian(*both.shape[:-1])), operands.gaussian(*down.shape[:-1])


def matrices(operands: Operands, format: str, *shape: int) -> FP4Tensor:
    """They take Gaussians to sums of about 3, a few of which meet gpt-oss's limit.

    In NVFP4, each has a global scale of its own.
    """
    q, shift = operands.quantized(format, *shape), round(math.log2(math.sqrt(shape[-1]) / 3))
    if q.global_scale is None:
        return q._like(q.codes, q.scales.view(torch.uint8) - shift, None)
    return q._like(q.codes, q.scales, q.global_scale * 2.0**-shift * (0.5 + operands.uniform(*shape[:-2], 1)))


def workload(operands: Operands, layer: ExpertLayer, x: torch.Tensor | FP4Tensor, own: Weights) -> Workload:
    """Each token draws distinct experts, all equally likely, and weighs them by a softmax."""
    scores, chosen = operands.gaussian(len(x), layer.experts, dtype=torch.float32).topk(layer.top_k)
    chosen, shares = chosen.int(), scores.softmax(-1)

    def parts(both: Any, down: Any, bias: Any = None, down_bias: Any = None) -> tuple[Any, dict[str, Any]]:
        biases = (
            {"gate_bias": bias[:, 0], "up_bias": bias[:, 1], "down_bias": down_bias} if layer.biased else {}
        )
        return (both[:, 0], both[:, 1], down), biases

    def bind(*own: Any, ids: torch.Tensor = chosen) -> Call:
        (gate, up, down), biases = parts(*own)
        return partial(functional.moe, x, gate, up, down, ids, shares, gating=layer.gating, **biases)

    (gate, up, down), biases = parts(*own)
    problem = MoE(
        x,
        Projection(gate, biases.get("gate_bias")),
        Projection(up, biases.get("up_bias")),
        Projection(down, biases.get("down_bias")),
        chosen,
        shares,
        epilogue=Epilogue(gating=GATINGS[layer.gating]),
    )
    return Workload(problem, own, bind)


def active_bytes(problem: MoE, weight_bytes: int) -> int:
    return weight_bytes * len(problem.ids.unique()) // problem.experts


def time_in_turns(
    problem: MoE, timer: Timer, call_on: Callable[[int, torch.Tensor], Call], weight_bytes: int
) -> Timing:
    """`call_on` takes the index of a copy of the weights, and ids. No two calls share an expert's memory.

    A turn renames the experts to ones that earlier turns left idle, so every call has the same loads. When
    too few are left, the next copy starts.
    """
    counts = problem.ids.flatten().bincount(minlength=problem.experts)
    active_first, active = (counts == 0).int().argsort(stable=True), int(counts.count_nonzero())
    ranks = active_first.argsort()[problem.ids]
    turns = [active_first[ranks + turn * active].int() for turn in range(len(counts) // active)]
    return timer(
        lambda index: call_on(index // len(turns), turns[index % len(turns)]),
        active_bytes(problem, weight_bytes),
    )
