"""Measures cases: verifies each one, then times it, its floor and its baselines."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch

from .. import reference
from ..core.formats import FORMATS
from ..core.problems import MoE, Projection, Quantization
from ..reference.verify import reason
from . import machine, offline, timing
from .baselines import humming
from .baselines.job import Baseline, BaselineMaker, Job, stacks_of
from .cases import Case
from .floor import floor_us
from .operands import Operands, clone, nbytes
from .suites import QUANTIZE_SUITES, WITHOUT_HUMMING, Suite
from .timing import Timer, Timing
from .verification import MoESample, verify
from .workloads import Call, Weights, Workload, kernel_name

OURS = "fp4kit"
WEIGHT_ONLY = "w4a16"  # In a case with FP8 activations, this is our own call without them.
HUMMING, HUMMING_FP8 = "humming", "humming_w4a8"
TORCH_BF16, CUBLAS_FLOAT32 = "torch_bf16", "cublas_float32"
_ONLY_IN = {TORCH_BF16: Suite.CPU, CUBLAS_FLOAT32: Suite.FLOAT32}
_CPU_SAMPLING_US = 1e6

Quantizer = Callable[[Quantization, Timer], Timing]  # the baseline of a quantizing case


@dataclass
class Result:
    case: Case
    kernel: str = ""
    explanation: str = ""
    error_share: float | None = None
    floor_us: float | None = None
    timings: dict[str, Timing] = field(default_factory=dict)  # The keys are OURS and the baselines' names.
    failures: dict[str, str] = field(default_factory=dict)
    one_thread_us: float | None = None  # our time on one thread, if the case has several
    weight_bytes: int | None = None  # the bytes of weights that one call reads
    in_fp8: bool = False  # whether our call rounds its operands to FP8


class Layer:
    """Keeps what is made from a layer's weights, so that it is made once for all the values of M."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nbytes = sum(map(nbytes, weights))
        self.dequantize = cache(reference.dequantize)
        self.stacks: list[Projection] = []
        self.baselines: dict[str, Baseline] = {}
        self._copy = cache(lambda index: tuple(map(clone, weights)) if index else weights)

    def time(self, workload: Workload, timer: Timer) -> Timing:
        def call_on(index: int, **routing: torch.Tensor) -> Call:
            return workload.bind(*self._copy(index), **routing)

        return timing.time_on_copies(workload.problem, timer, call_on, self.nbytes)


class Runner:
    """Keeps the latest case's layer, for the cases that follow it with the same weights."""

    def __init__(
        self,
        device: torch.device,
        baselines: Mapping[str, BaselineMaker],
        quantizers: Mapping[str, Quantizer] | None = None,
    ) -> None:
        self._device = device
        self._baselines = baselines
        self._quantizers = quantizers or {}
        self._latest: tuple[Case, Layer] | None = None
        self._our_us: dict[Case, float] = {}

    def measure(self, case: Case) -> Result:
        """This never raises: an implementation that fails gets a reason instead of a time."""
        wall_clock = partial(timing.time_wall_clock, self._device)
        if not case.threads:
            return self._measure(
                case, timing.time_graph if machine.has_gpu_kernels(self._device) else wall_clock
            )
        with _thread_count(case.threads):
            result = self._measure(case, partial(wall_clock, least_us=_CPU_SAMPLING_US))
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
            result.kernel = kernel_name(explanation)
            result.explanation = str(explanation)
            result.in_fp8 = explanation.in_fp8
            sample = (
                MoESample.of(workload.problem, result.in_fp8) if isinstance(workload.problem, MoE) else None
            )
            result.error_share = verify(workload, workload.weights[0].device, layer.dequantize, sample)
            if case.suite is Suite.OFFLINE:
                self._time_offline(result, workload)
                return result
            result.timings[OURS] = layer.time(workload, timer)
            if case.prologue.fp8_activations:
                _compare_with_weight_only(result, workload, sample, layer, timer)
            result.weight_bytes = timing.bytes_read(workload.problem, layer.nbytes)
            if machine.has_floor(self._device):
                row_bytes = case.k // 2 + case.k // FORMATS[case.format].block
                written = case.n * row_bytes if case.suite in QUANTIZE_SUITES else 0
                flops = 2 * case.m * case.weight_rows * case.k
                result.floor_us = floor_us(
                    self._device, result.weight_bytes + written, flops, case.allows_fp8
                )
        except Exception as error:
            result.failures[OURS] = reason(error)
        else:
            self._time_baselines(result, workload.problem, sample, layer, timer)
        return result

    def _time_offline(self, result: Result, workload: Workload) -> None:
        ours, baselines = offline.calls(workload)
        if dense := baselines.pop("dense", None):  # It takes the name that torch's matmul has in this run.
            baselines |= {name: dense for name in self._baselines if _is_comparable(result.case, name)}
        for name, call in ({OURS: ours} | baselines).items():
            result.timings[name] = timing.time_eager(self._device, call)

    def _time_baselines(
        self, result: Result, problem: Any, sample: MoESample | None, layer: Layer, timer: Timer
    ) -> None:
        @cache
        def job() -> Job:
            return Job.of_moe(problem, sample) if sample else Job.of(problem, layer.stacks, layer.dequantize)

        def time(name: str) -> Timing:
            if isinstance(problem, Quantization):
                return self._quantizers[name](problem, timer)
            layer.stacks = layer.stacks or stacks_of(problem)
            prepared = job()
            if name not in layer.baselines:
                layer.baselines[name] = self._baselines[name](layer.stacks, layer.dequantize)
            return layer.baselines[name](prepared, timer)

        if result.case.suite is Suite.QUANTIZE:  # The GPU's quantizer has only its floor to compare with.
            return
        names = self._quantizers if isinstance(problem, Quantization) else self._baselines
        for name in filter(partial(_is_comparable, result.case), names):
            try:
                result.timings[name] = time(name)
                for setting, outcome in result.timings[name].settings.items():
                    if isinstance(outcome, str):
                        result.failures[f"{name} ({setting})"] = outcome
            except Exception as error:
                result.failures[name] = reason(error)

    def _prepare(self, case: Case) -> tuple[Workload, Layer]:
        operands = Operands(self._device)
        if self._latest is not None and case.shares_weights_with(self._latest[0]):
            layer = self._latest[1]
            return case.workload(operands, layer.weights), layer
        self._latest = None
        if machine.has_gpu_kernels(self._device):
            timing.release_memory()
        workload = case.workload(operands)
        self._latest = case, Layer(workload.weights)
        return workload, self._latest[1]


def _is_comparable(case: Case, baseline: str) -> bool:
    """Humming gets the same kind of activations as we do."""
    if baseline in _ONLY_IN:
        return case.suite is _ONLY_IN[baseline]
    if case.suite in WITHOUT_HUMMING:
        return baseline not in (HUMMING, HUMMING_FP8)
    if baseline == HUMMING_FP8:
        return case.prologue.fp8_activations and humming.takes_fp8(case.format)
    return not (baseline == HUMMING and case.prologue.fp8_activations)


def _compare_with_weight_only(
    result: Result, workload: Workload, sample: MoESample | None, layer: Layer, timer: Timer
) -> None:
    """Finds what FP8 activations cost in accuracy, and how long the same call takes without them."""
    problem: Any = workload.problem
    job = Job.of_moe(problem, sample) if sample else Job.of(problem, stacks_of(problem), layer.dequantize)
    error = job.verify([workload.bind(*workload.weights)], result.in_fp8)
    result.timings[OURS] = replace(result.timings[OURS], error=error)
    weight_only = workload.weight_only()
    job.verify([weight_only.bind(*workload.weights)], in_fp8=False)
    result.timings[WEIGHT_ONLY] = layer.time(weight_only, timer)


@contextlib.contextmanager
def _thread_count(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
