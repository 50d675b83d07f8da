"""A problem as the rivals run it, and the first rival: torch's matmuls on weights dequantized beforehand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.nn.functional import grouped_mm

from ... import reference
from ...core.problems import Gating, Linear, LinearList, MoE
from ...core.tensor import FP4Tensor
from ...reference import bounds
from ...reference.bounds import Dequantize, Index
from .. import experts, sampling
from ..timing import Timer, Timing
from ..verification import require_close
from ..workloads import Call
from . import epilogues


class Stack(NamedTuple):
    """Plain weights with gate above up. A batch is stacked along the rows too, but experts are not."""

    w: FP4Tensor
    bias: torch.Tensor | None = None


class Gemm(NamedTuple):
    """Weight-only. The tokens are bf16 and, of a batch, the first entry's.

    No rival pays to expand or to quantize them.
    """

    x: torch.Tensor
    gated: bool
    checked_rows: Index
    expected: torch.Tensor  # of those rows

    @classmethod
    def of(cls, problem: Linear, values: torch.Tensor) -> "Gemm":
        """`values` is the problem's stack, dequantized."""
        x = reference.dequantize(problem.x) if isinstance(problem.x, FP4Tensor) else problem.x
        x, gated = (x[0] if x.dim() == 3 else x).bfloat16(), problem.up is not None
        rows, _ = sampling.parts(len(x), len(values))[0]
        y = x[rows].double() @ values.double().T
        return cls(x, gated, rows, epilogues.activate(y, Gating()) if gated else y)

    def finished(self, matmul: Call) -> Call:
        if not self.gated:
            return matmul
        activate, gating = epilogues.on(self.x.device).activate, Gating()
        return lambda: activate(matmul(), gating)


class Gemms(tuple[Gemm, ...]):
    """One for each stack, run one after another."""

    __slots__ = ()

    def time(self, timer: Timer, matmuls_on_copy: Callable[[int], list[Call]], weight_bytes: int) -> Timing:
        """Check a rival's matmuls, then time them, with the activation if there is one."""

        def calls_on_copy(index: int) -> list[Call]:
            return [gemm.finished(matmul) for gemm, matmul in zip(self, matmuls_on_copy(index), strict=True)]

        def call_on_copy(index: int) -> Call:
            calls = calls_on_copy(index)
            return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]

        for gemm, call in zip(self, calls_on_copy(0), strict=True):
            require_close(call()[gemm.checked_rows], gemm.expected)
        return timer(call_on_copy, weight_bytes)


@dataclass(frozen=True)
class Experts:
    """Its stacks are gate and up, then down."""

    problem: MoE
    x: torch.Tensor  # bf16
    expected: torch.Tensor

    def time(self, timer: Timer, call_on: Callable[[int, torch.Tensor], Call], weight_bytes: int) -> Timing:
        """Check a rival's layer, then time it. `call_on` is as in `experts.time_in_turns`."""
        require_close(call_on(0, self.problem.ids)(), self.expected)
        return experts.time_in_turns(self.problem, timer, call_on, weight_bytes)


Job = Gemms | Experts
Rival = Callable[[Job, Timer], Timing]
# Prepares the stacks once for every job that has them.
RivalMaker = Callable[[Sequence[Stack], Dequantize], Rival]
Rivalled = Linear | LinearList | MoE


def stacks_of(problem: Rivalled) -> list[Stack]:
    if not isinstance(problem, MoE):
        return [Stack(_stacked(product)) for product in _products(problem)]
    gate, up, bias, global_scale = problem.gate.w, problem.up.w, None, None
    if problem.gate.bias is not None and problem.up.bias is not None:
        bias = torch.cat((problem.gate.bias, problem.up.bias), 1)
    if gate.global_scale is not None and up.global_scale is not None:
        global_scale = torch.cat(
            [scale.expand(gate.shape[:2]) for scale in (gate.global_scale, up.global_scale)], 1
        )
    codes, scales = (
        torch.cat((gate.codes, up.codes), 1),
        torch.cat((gate._scale_bytes(), up._scale_bytes()), 1),
    )
    return [Stack(gate._like(codes, scales, global_scale), bias), Stack(problem.down.w, problem.down.bias)]


def job_of(problem: Rivalled, stacks: Sequence[Stack], dequantize: Dequantize) -> Job:
    if isinstance(problem, MoE):
        assert isinstance(problem.x, torch.Tensor)
        return Experts(problem, problem.x.bfloat16(), bounds.expect(problem, dequantize=dequantize).value)
    pairs = zip(_products(problem), stacks, strict=True)
    return Gemms(Gemm.of(product, dequantize(stack.w)) for product, stack in pairs)


def dense(stacks: Sequence[Stack], dequantize: Dequantize) -> Rival:
    # Most CPUs only emulate bf16, which would be no rival.
    dtype = torch.bfloat16 if stacks[0].w.device.type == "cuda" else torch.float32
    copy = cache(lambda index: [dequantize(stack.w).to(dtype, copy=True) for stack in stacks])

    def time(job: Job, timer: Timer) -> Timing:
        weight_bytes = sum(w.nbytes for w in copy(0))
        if isinstance(job, Experts):
            layer = _grouped_layer(job.problem, job.x.to(dtype), *(stack.bias for stack in stacks))
            return job.time(timer, lambda index, ids: partial(layer, *copy(index), ids), weight_bytes)
        tokens = [gemm.x.to(dtype) for gemm in job]

        def matmuls_on_copy(index: int) -> list[Call]:
            return [
                partial(torch.nn.functional.linear, *pair) for pair in zip(tokens, copy(index), strict=True)
            ]

        return job.time(timer, matmuls_on_copy, weight_bytes)

    return time


def _grouped_layer(
    problem: MoE, x: torch.Tensor, bias: torch.Tensor | None, down_bias: torch.Tensor | None
) -> Callable[..., torch.Tensor]:
    """The whole layer, from the ids on. Torch's grouped matmul takes no bias, so the next step adds it."""
    steps, top_k = epilogues.on(x.device), problem.ids.shape[1]
    names = torch.arange(problem.experts, dtype=torch.int32, device=x.device)
    rows = torch.arange(problem.ids.numel(), device=x.device)

    def layer(gate_up: torch.Tensor, down: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        owners, order = ids.flatten().sort()
        offsets = torch.searchsorted(owners, names, right=True, out_int32=True)
        positions = torch.empty_like(order).scatter_(0, order, rows)
        y = grouped_mm(x.index_select(0, order // top_k), gate_up.mT, offs=offsets)
        y = grouped_mm(
            steps.activate(y, problem.epilogue.gating or Gating(), bias, owners), down.mT, offs=offsets
        )
        result: torch.Tensor = steps.weighted_sum(y, problem.weights, positions, down_bias, ids)
        return result

    return layer


def _products(problem: Linear | LinearList) -> Sequence[Linear]:
    return [problem] if isinstance(problem, Linear) else problem


def _stacked(problem: Linear) -> FP4Tensor:
    w = problem.w
    if problem.up is None and w.ndim == 2 and w.scale_layout == w.code_layout == "plain":
        return w
    parts = [projection.w._plain() for projection in problem.projections]
    codes = torch.cat([q.codes.view(torch.uint8).flatten(0, -2) for q in parts])
    scales = torch.cat([q.scales.view(torch.uint8).flatten(0, -2) for q in parts])
    return FP4Tensor(codes, scales, w.format, w.global_scale)
