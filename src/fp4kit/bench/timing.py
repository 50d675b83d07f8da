"""Two ways to time a call: replayed from a CUDA graph with a cold L2, or by the wall clock."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .workloads import Call

_COLD_BYTES = 200e6
_COLD_L2_SIZES = 4
_MAX_COPIES = 1024
_MIN_CALLS = 24  # in one graph, so that the cost of launching the graph does not show
_MIN_REPLAYS, _MAX_REPLAYS, _ENOUGH_US = 3, 9, 50e3
# A burst is far shorter than the driver's queue of launches, so the host never waits for the GPU.
_HOST_BURSTS, _HOST_BURST_CALLS = 5, 20


@dataclass(frozen=True)
class Timing:
    us: float
    host_us: float | None = None


# Takes a maker of calls, each on weights of its own, and the bytes of those weights.
Timer = Callable[[Callable[[], Call], int], Timing]


def time_graph(new_call: Callable[[], Call], weight_bytes: int) -> Timing:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    calls = [new_call() for _ in range(cold_copies(weight_bytes, l2_bytes))]
    return Timing(replay_us(calls * math.ceil(_MIN_CALLS / len(calls))), _host_us(calls[0]))


def time_wall_clock(device: torch.device, new_call: Callable[[], Call], weight_bytes: int) -> Timing:
    call = new_call()

    def sample() -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    sample()
    return Timing(_median(sample))


def cold_copies(weight_bytes: int, l2_bytes: int) -> int:
    """How many copies of the weights it takes for each to have left L2 before its turn comes again."""
    cold_bytes = max(_COLD_BYTES, _COLD_L2_SIZES * l2_bytes)
    return min(max(2, math.ceil(cold_bytes / weight_bytes)), _MAX_COPIES)


def replay_us(calls: Sequence[Call]) -> float:
    """Microseconds a call, from the median replay of one graph that holds all of them."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in dict.fromkeys(calls):  # whatever a first call sets up must not be captured
            call()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return _median(sample) / len(calls)


def _host_us(call: Call) -> float:
    bursts = []
    for _ in range(_HOST_BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_BURST_CALLS):
            call()
        bursts.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(bursts) / _HOST_BURST_CALLS * 1e6


def _median(sample_us: Callable[[], float]) -> float:
    """Long samples vary little, so fewer of them do."""
    samples = [sample_us() for _ in range(_MIN_REPLAYS)]
    while len(samples) < _MAX_REPLAYS and sum(samples) < _ENOUGH_US:
        samples.append(sample_us())
    return statistics.median(samples)
