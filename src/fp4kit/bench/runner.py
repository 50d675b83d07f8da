"""Measures cases: checks each one, then times it, its floor and its rivals."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from ..core.formats import FORMATS
from ..core.problems import Quantization
from ..reference.verify import reason
from . import timing
from .baselines.dense import Rivalled, RivalMaker
from .case import Case
from .floor import floor_us
from .layer import Layer
from .machine import has_floor, has_gpu_kernels
from .operands import Operands
from .suites import Suite
from .timing import Timer, Timing
from .verification import verify
from .workloads import Workload, kernel_name

OURS = "fp4kit"
_CPU_SAMPLING_US = 1e6

Quantizer = Callable[[Quantization, Timer], Timing]


@dataclass
class Result:
    case: Case
    kernel: str = ""
    explanation: str = ""
    error_share: float | None = None
    floor_us: float | None = None
    timings: dict[str, Timing] = field(default_factory=dict)  # by contender
    failures: dict[str, str] = field(default_factory=dict)
    one_thread_us: float | None = None  # ours, if the case has more
    weight_bytes: int | None = None  # that one call reads


class Runner:
    """Keeps the latest case's layer, for the cases that follow it with the same weights."""

    def __init__(
        self,
        device: torch.device,
        rivals: Mapping[str, RivalMaker],
        quantizers: Mapping[str, Quantizer] | None = None,
    ) -> None:
        self._device, self._rivals, self._on_kernels = device, rivals, has_gpu_kernels(device)
        self._timer: Timer = (
            timing.time_graph if self._on_kernels else partial(timing.time_wall_clock, device)
        )
        self._latest: tuple[Case, Layer] | None = None
        self._quantizers = quantizers or {}
        self._our_us: dict[Case, float] = {}

    def measure(self, case: Case) -> Result:
        """Never raises: a contender that fails gets a reason instead of a time."""
        if not case.threads:
            return self._measure(case, self._timer)
        with _thread_count(case.threads):
            result = self._measure(
                case, partial(timing.time_wall_clock, self._device, least_us=_CPU_SAMPLING_US)
            )
        if OURS in result.timings:
            self._our_us[case] = result.timings[OURS].us
        if case.threads > 1:
            result.one_thread_us = self._our_us.get(replace(case, threads=1))
        return result

    def _measure(self, case: Case, timer: Timer) -> Result:
        result = Result(case)
        try:
            workload, layer = self._prepare(case)
            explanation = workload.explain()
            result.kernel, result.explanation = kernel_name(explanation), str(explanation)
            result.error_share = verify(workload, workload.weights[0].device, layer.dequantize)
            result.timings[OURS] = layer.time(workload, timer)
            result.weight_bytes = layer.bytes_read(workload)
            if has_floor(self._device):
                written = _quantized_bytes(case) if isinstance(workload.problem, Quantization) else 0
                nbytes = result.weight_bytes + written
                result.floor_us = floor_us(self._device, nbytes, case.flops, fp8=case.allows_fp8)
        except Exception as error:
            result.failures[OURS] = reason(error)
            return result

        if isinstance(workload.problem, Rivalled):
            job = None
            for name in self._rivals:
                try:
                    job = job or layer.job(workload.problem)
                    result.timings[name] = layer.time_rival(name, job, timer)
                    for setting, outcome in result.timings[name].settings.items():
                        if isinstance(outcome, str):
                            result.failures[f"{name} ({setting})"] = outcome
                except Exception as error:
                    result.failures[name] = reason(error)
        elif case.suite is Suite.CPU_QUANTIZE and isinstance(workload.problem, Quantization):
            for name, quantizer in self._quantizers.items():
                try:
                    result.timings[name] = quantizer(workload.problem, timer)
                except Exception as error:
                    result.failures[name] = reason(error)
        return result

    def _prepare(self, case: Case) -> tuple[Workload, Layer]:
        operands = Operands(self._device)
        if self._latest is not None and case.shares_weights_with(self._latest[0]):
            layer = self._latest[1]
            return case.layer_workload(operands, layer.weights), layer
        self._latest = None
        if self._on_kernels:
            timing.release_memory()
        workload = case.workload(operands)
        layer = Layer(workload.weights, self._rivals)
        self._latest = case, layer
        return workload, layer


@contextlib.contextmanager
def _thread_count(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _quantized_bytes(case: Case) -> int:
    return case.n * (case.k // 2 + case.k // FORMATS[case.format].block)
