"""The ways to time a call: replayed from a CUDA graph with a cold L2, or by the wall clock."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from ..core.problems import MoE
from .cuda_graphs import Recorder
from .workloads import Call

COLD_BYTES = 200e6
_COLD_L2_SIZES = 4
_MAX_COPIES = 1024
_SINGLE_COPY_COLD_SIZES = 5  # Weights this many times the cold size need no second copy.
# A graph holds this many calls or lasts this long, so that the cost of launching it does not show.
_ENOUGH_CALLS, _ENOUGH_GRAPH_US = 24, 5e3
_MIN_REPLAYS, _MAX_REPLAYS, _ENOUGH_US = 3, 9, 30e3
# A burst is far shorter than the driver's queue of launches, so the host never waits for the GPU.
_HOST_BURSTS, _HOST_BURST_CALLS = 5, 20
_EAGER_BURST_CALLS, _EAGER_SAMPLING_US = 10, 100e3


@dataclass(frozen=True)
class Timing:
    us: float
    host_us: float | None = None
    # When this is the best of several settings, here is the time or the failure of each.
    settings: dict[str, float | str] = field(default_factory=dict)
    # With FP8 activations, this is the result's relative error in norm against the exact weight-only one.
    error: float | None = None


# A timer takes a function that makes the call on the i-th copy of the weights, and the bytes of one copy.
Timer = Callable[[Callable[[int], Call], int], Timing]


def time_on_copies(problem: object, timer: Timer, call_on: Callable[..., Call], weight_bytes: int) -> Timing:
    """`call_on` takes the index of a copy of the weights and, for an MoE layer, `ids`.

    An MoE call reads only some experts, so one copy serves several turns. Each turn renumbers the ids to
    experts that earlier turns left idle: all calls have the same loads, and no two read the same memory.
    """
    if not isinstance(problem, MoE):
        return timer(call_on, weight_bytes)
    counts = problem.ids.flatten().bincount(minlength=problem.experts)
    active = int(counts.count_nonzero())
    active_first = (counts == 0).int().argsort(stable=True)
    ranks = active_first.argsort()[problem.ids]
    turns = [active_first[ranks + turn * active].int() for turn in range(len(counts) // active)]
    nbytes = bytes_read(problem, weight_bytes)
    return timer(lambda index: call_on(index // len(turns), ids=turns[index % len(turns)]), nbytes)


def bytes_read(problem: object, weight_bytes: int) -> int:
    """An MoE layer reads only the experts that have a token."""
    if isinstance(problem, MoE):
        return weight_bytes * len(problem.ids.unique()) // problem.experts
    return weight_bytes


def time_graph(call_on_copy: Callable[[int], Call], weight_bytes: int, least_copies: int = 1) -> Timing:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    calls = [call_on_copy(index) for index in range(max(cold_copies(weight_bytes, l2_bytes), least_copies))]
    recorder = _recorder(torch.cuda.current_device())
    recorder.warm_up(calls)
    # An eager call's time includes any delay on the host, so the shorter of two is the better estimate.
    rough_us = min(_elapsed_us(call) for call in (calls * 2)[:2])
    rounds = math.ceil(_calls_to_fill(rough_us, _ENOUGH_CALLS) / len(calls))
    us = _replay_us(recorder.capture(calls * rounds)) / (len(calls) * rounds)
    return Timing(us, _host_us(calls, _calls_to_fill(us, _HOST_BURST_CALLS)))


def burst_us(call: Call) -> float:
    """The time of one long call, replayed too briefly to meet the power limit."""
    recorder = _recorder(torch.cuda.current_device())
    recorder.warm_up([call])
    return _replay_us(recorder.capture([call]))


def release_memory() -> None:
    _recorder(torch.cuda.current_device()).release_memory()


def time_wall_clock(
    device: torch.device, call_on_copy: Callable[[int], Call], weight_bytes: int, least_us: float = 0
) -> Timing:
    """Samples for `least_us` at least, as a CPU's speed wanders with its clock and its other work."""
    call = call_on_copy(0)

    def sample() -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    sample()
    return Timing(_median(sample, least_us))


def time_eager(device: torch.device, call: Call) -> Timing:
    """Calls follow one another as in a training loop, so the slower of the host and the GPU sets the time."""
    count = _EAGER_BURST_CALLS if device.type == "cuda" else 1

    def burst() -> None:
        for _ in range(count):
            call()

    least_us = _EAGER_SAMPLING_US if device.type == "cuda" else 0
    return Timing(time_wall_clock(device, lambda _: burst, 0, least_us).us / count)


def cold_copies(weight_bytes: int, l2_bytes: int) -> int:
    """How many copies of the weights it takes for each to have left L2 before its turn comes again."""
    cold_bytes = max(COLD_BYTES, _COLD_L2_SIZES * l2_bytes)
    if weight_bytes >= _SINGLE_COPY_COLD_SIZES * cold_bytes:
        return 1
    return min(max(2, math.ceil(cold_bytes / weight_bytes)), _MAX_COPIES)


@cache
def _recorder(device_index: int) -> Recorder:
    return Recorder()


def _calls_to_fill(call_us: float, most: int) -> int:
    return most if call_us * most <= _ENOUGH_GRAPH_US else max(2, math.ceil(_ENOUGH_GRAPH_US / call_us))


def _elapsed_us(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    def sample() -> float:
        graph.replay()  # This one keeps the GPU busy while the timed replay is queued.
        return _elapsed_us(graph.replay)

    return _median(sample)


def _host_us(calls: Sequence[Call], burst_calls: int) -> float:
    """Each call has other weights than the one before, as in a model."""
    bursts = []
    upcoming = itertools.cycle(calls)
    for _ in range(_HOST_BURSTS):
        burst = list(itertools.islice(upcoming, burst_calls))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in burst:
            call()
        bursts.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(bursts) / burst_calls * 1e6


def _median(sample_us: Callable[[], float], least_us: float = 0) -> float:
    """Long samples vary little, so fewer of them are taken."""
    samples = [sample_us() for _ in range(_MIN_REPLAYS)]
    total = sum(samples)
    while total < least_us or (len(samples) < _MAX_REPLAYS and total < _ENOUGH_US):
        samples.append(sample_us())
        total += samples[-1]
    return statistics.median(samples)
