"""Measures one case: checks it, then times it, its floor and its rivals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from ..formats import FORMATS
from ..problems import Product, Quantization
from .floor import floor_us
from .machine import has_kernels
from .operands import nbytes
from .rivals import Gemm
from .suites import Case
from .timing import Timer, Timing, time_graph, time_wall_clock
from .verification import reason, verify
from .workloads import kernel_name

OURS = "fp4kit"
Rival = Callable[[Gemm, Timer], Timing]


@dataclass
class Result:
    case: Case
    kernel: str = ""
    explanation: str = ""
    error_share: float | None = None
    floor_us: float | None = None
    timings: dict[str, Timing] = field(default_factory=dict)  # by contender
    failures: dict[str, str] = field(default_factory=dict)


def measure(case: Case, device: torch.device, rivals: Mapping[str, Rival]) -> Result:
    """Never raises: a contender that fails gets a reason instead of a time."""
    result, on_kernels = Result(case), has_kernels(device)
    timer: Timer = time_graph if on_kernels else partial(time_wall_clock, device)
    try:
        workload = case.workload(device)
        explanation = workload.explain()
        result.kernel, result.explanation = kernel_name(explanation), str(explanation)
        result.error_share = verify(workload, device)
        weight_bytes = sum(map(nbytes, workload.weights))
        result.timings[OURS] = timer(workload.call_on_copy, weight_bytes)
        if on_kernels:
            written = _quantized_bytes(case) if isinstance(workload.problem, Quantization) else 0
            result.floor_us = floor_us(device, weight_bytes + written, case.flops)
    except Exception as error:
        result.failures[OURS] = reason(error)
        return result

    if isinstance(workload.problem, Product):
        for name, rival in rivals.items():
            try:
                result.timings[name] = rival(Gemm.of(workload.problem), timer)
            except Exception as error:
                result.failures[name] = reason(error)
    return result


def _quantized_bytes(case: Case) -> int:
    return case.n * (case.k // 2 + case.k // FORMATS[case.format].block)
