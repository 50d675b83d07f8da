"""The suite of calls that prepare or train a model: quantizing by the rule "mse", and backward passes.

Each case makes our call, and then the calls to compare it with. All of them are timed eagerly, as users make
them, so the host's time counts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import grouped_mm, linear, silu

from .. import reference
from ..core.problems import Linear, MoE, Quantization
from ..ops import functional, unfused_moe
from .operands import Operands
from .verification import require_close
from .workloads import Call, Workload, of

_CHECKED_TOKENS = 8


class Calls(NamedTuple):
    ours: Call
    baselines: dict[str, Call]


def calls(workload: Workload) -> Calls:
    """The workload's own call is verified by the caller, and its gradient here. Raises WrongResult."""
    problem, forward = workload.problem, workload.bind(*workload.weights)
    if isinstance(problem, Quantization):
        return Calls(forward, {"default_rule": of(problem._replace(rule=None)).bind(problem.x)})
    assert isinstance(problem, Linear | MoE)
    assert isinstance(problem.x, torch.Tensor)
    gradient = Operands(problem.device, seed=2).gaussian(*problem.result_shape)

    if isinstance(problem, Linear):
        w = reference.dequantize(problem.w, problem.x.dtype)
        ours = _step(partial(functional.linear, w=problem.w), gradient, problem.x)
        require_close(ours()[0][:_CHECKED_TOKENS], gradient[:_CHECKED_TOKENS].double() @ w.double())
        return Calls(ours, {"dense": _step(partial(linear, weight=w), gradient, problem.x)})

    stacks, ids = (problem.gate.w, problem.up.w, problem.down.w), problem.ids
    inputs = problem.x, problem.weights
    ours = _step(lambda x, weights: functional.moe(x, *stacks, ids, weights), gradient, *inputs)
    dense = _step(
        partial(_dense_moe, [*map(partial(functional.dequantize, dtype=problem.x.dtype), stacks)], ids),
        gradient,
        *inputs,
    )
    for found, expected in zip(ours(), dense(), strict=True):
        require_close(found, expected.float())
    return Calls(ours, {"dense": dense, "forward": forward})


def _step(forward: Callable[..., torch.Tensor], gradient: torch.Tensor, *inputs: torch.Tensor) -> Call:
    """A forward and a backward pass, with frozen weights."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(forward(*leaves), leaves, gradient)


def _dense_moe(
    stacks: list[torch.Tensor], ids: torch.Tensor, x: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Torch's grouped GEMM under autograd, which saves the hidden values and so computes nothing twice."""
    gate, up, down = (partial(grouped_mm, mat_b=w.mT) for w in stacks)

    def mlp(rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return down(silu(gate(rows, offs=offsets)) * up(rows, offs=offsets), offs=offsets)

    return unfused_moe.moe(x, ids, weights, len(stacks[0]), mlp).to(x.dtype)
