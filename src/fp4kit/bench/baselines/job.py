"""A problem as the baselines run it: with bf16 activations, and with its weights joined into stacks.

A stack is one `Projection` in the plain layouts, with gate above up. The matrices of a batch are stacked
along N too, but experts keep their axis. An MoE layer has two stacks: gate with up, then down.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ... import reference
from ...core.problems import Gating, Linear, LinearList, MoE, Projection
from ...core.tensor import FP4Tensor
from ...reference.bounds import Dequantize, Index
from ..timing import Timer, Timing, time_on_copies
from ..verification import MoESample, checked_parts, require_close
from ..workloads import Call
from . import epilogues

Matmul = Linear | LinearList | MoE


@dataclass(frozen=True)
class Job:
    """The lists have an entry for each call: one for an MoE layer, and otherwise one for each stack."""

    problem: Matmul
    xs: list[torch.Tensor]  # They are bf16 already, so no baseline pays to dequantize or quantize them.
    gating: Gating
    expected: list[tuple[Index, torch.Tensor]]  # the rows that are checked, and their exact values

    @classmethod
    def of_moe(cls, problem: MoE, sample: MoESample) -> "Job":
        assert isinstance(problem.x, torch.Tensor)
        expected = [(sample.rows, sample.expected.value)]
        return cls(problem, [problem.x.bfloat16()], problem.epilogue.gating or Gating(), expected)

    @classmethod
    def of(cls, problem: Linear | LinearList, stacks: Sequence[Projection], dequantize: Dequantize) -> "Job":
        job = cls(problem, [], Gating(), [])
        for linear, stack in zip(_linears(problem), stacks, strict=True):
            x = reference.dequantize(linear.x) if isinstance(linear.x, FP4Tensor) else linear.x
            x = (x[0] if x.dim() == 3 else x).bfloat16()  # A stacked batch takes its first entry's x.
            rows, _ = checked_parts(len(x), len(stack.w))[0]
            exact = x[rows].double() @ dequantize(stack.w).double().T
            job.xs.append(x)
            job.expected.append((rows, epilogues.activate(exact, job.gating) if linear.gated else exact))
        return job

    def time(
        self, timer: Timer, calls_on: Callable[..., list[Call]], weight_bytes: int, in_fp8: bool = False
    ) -> Timing:
        """Verifies a baseline's calls, then times them one after another. A dual GEMM gets its SwiGLU here.

        `calls_on` takes the index of a copy of the weights and, for an MoE layer, `ids`. Calls that are
        `in_fp8` may be less accurate, so their timing has their error too.
        """
        problem, gating = self.problem, self.gating

        def whole_calls(index: int, **routing: torch.Tensor) -> list[Call]:
            calls = calls_on(index, **routing)
            if not (isinstance(problem, Linear) and problem.gated):
                return calls
            activate = epilogues.on(problem.device).activate
            return [lambda: activate(calls[0](), gating)]

        def call_on(index: int, **routing: torch.Tensor) -> Call:
            calls = whole_calls(index, **routing)
            return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]

        checked = whole_calls(0, ids=problem.ids) if isinstance(problem, MoE) else whole_calls(0)
        error = self.verify(checked, in_fp8)
        timing = time_on_copies(problem, timer, call_on, weight_bytes)
        return replace(timing, error=error) if in_fp8 else timing

    def verify(self, calls: Sequence[Call], in_fp8: bool) -> float:
        """Returns the largest of the calls' relative errors in norm. Raises WrongResult."""
        pairs = zip(calls, self.expected, strict=True)
        return max(require_close(call()[rows], exact, in_fp8) for call, (rows, exact) in pairs)


Baseline = Callable[[Job, Timer], Timing]
# A maker prepares a layer's stacks once, and its baseline then times every job that has those weights.
BaselineMaker = Callable[[Sequence[Projection], Dequantize], Baseline]


def stacks_of(problem: Matmul) -> list[Projection]:
    if not isinstance(problem, MoE):
        return [Projection(_stacked(linear)) for linear in _linears(problem)]
    gate, up = problem.gate.w, problem.up.w
    bias = global_scale = None
    if problem.gate.bias is not None and problem.up.bias is not None:
        bias = torch.cat((problem.gate.bias, problem.up.bias), 1)
    if gate.global_scale is not None and up.global_scale is not None:
        row_scales = [scale.expand(gate.shape[:2]) for scale in (gate.global_scale, up.global_scale)]
        global_scale = torch.cat(row_scales, 1)
    codes = torch.cat((gate.codes, up.codes), 1)
    scales = torch.cat((gate._scale_bytes(), up._scale_bytes()), 1)
    return [Projection(gate._like(codes, scales, global_scale), bias), problem.down]


def _linears(problem: Linear | LinearList) -> Sequence[Linear]:
    return [problem] if isinstance(problem, Linear) else problem


def _stacked(problem: Linear) -> FP4Tensor:
    w = problem.w
    if problem.up is None and w.ndim == 2 and w.scale_layout == w.code_layout == "plain":
        return w
    parts = [projection.w._plain() for projection in problem.projections]
    codes = torch.cat([q.codes.view(torch.uint8).flatten(0, -2) for q in parts])
    scales = torch.cat([q.scales.view(torch.uint8).flatten(0, -2) for q in parts])
    return FP4Tensor(codes, scales, w.format, w.global_scale)
