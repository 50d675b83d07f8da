"""What the tuning scripts share: compiling and timing calls, and fitting a cost model to the times."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from fp4kit import Explanation
from fp4kit.backends.cuda.heuristics.config import Capacity
from fp4kit.backends.cuda.jit import compiler
from fp4kit.bench.precompile import kernels_of
from fp4kit.runtime.device import gpu_facts

# For one shape, this lists the predicted and the measured microseconds of each config.
Comparison = list[tuple[float, float]]


def compile_all(explanations: Iterable[Explanation], device: torch.device) -> None:
    """Compiles the kernels in parallel, into the disk cache where the timed calls find them."""
    kernels = set().union(*map(kernels_of, explanations))
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(compiler.image, gpu=gpu_facts(device)), kernels))


def graph_us(calls: Sequence[Callable[[], Any]], rough_us: float) -> float:
    """Times one call within a CUDA graph. The current stream must not be the default one."""
    count = max(2, min(max(24, len(calls)), round(800 / rough_us)))
    graph = torch.cuda.CUDAGraph()
    pool = _pool_owner().pool()
    calls[0]()
    graph.capture_begin(pool=pool)
    for call in itertools.islice(itertools.cycle(calls), count):
        call()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return round(min(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1e3 / count, 2)


def saved_capacity(fields: dict[str, Any]) -> Capacity:
    resident = {int(cluster): blocks for cluster, blocks in fields["resident_blocks"].items()}
    return Capacity(**fields | {"resident_blocks": resident})


def fit(
    constants: Sequence[float],
    install: Callable[[Sequence[float]], None],
    compare: Callable[[], Iterable[Comparison]],
) -> None:
    """Leaves the best constants installed. `compare` predicts with the installed ones."""
    from scipy.optimize import least_squares

    start = np.array(constants)

    def residuals(values: Any) -> Any:
        install(values.tolist())
        errors = []
        for comparison in compare():
            predicted, measured = np.array(comparison).T
            # Only the order within a shape matters, and mostly that of its quick configs.
            weights = (measured.min() / measured) ** 4
            logs = np.log(predicted / measured)
            errors.append(weights * (logs - 0.7 * np.average(logs, weights=weights)))
        # A constant that the timings hardly tell apart from another stays near its old value.
        return np.concatenate([*errors, 0.1 * (values - start) / (start + 0.1)])

    best = least_squares(residuals, start, bounds=(0, np.inf), x_scale=start + 0.01, max_nfev=30).x
    install([float(f"{value:.3g}") for value in best])


def losses(comparisons: Iterable[Comparison]) -> str:
    ratios = [min(comparison)[1] / min(us for _, us in comparison) for comparison in comparisons]
    mean = statistics.geometric_mean(ratios) - 1
    worst = max(ratios) - 1
    return f"over {len(ratios)} shapes, the choice loses {mean:.1%} on average and {worst:.0%} at worst"


@cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Graphs share one pool of memory, which lasts as long as one of them."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph
