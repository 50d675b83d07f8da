"""Compiles the kernels of all the cases in parallel, into the disk cache where their calls find them."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from ..backends.cuda.jit import compiler
from ..backends.cuda.jit.compiler import Kernel
from ..core.plans import Explanation
from ..runtime.device import gpu_facts
from .cases import Case
from .operands import BlankOperands


@contextlib.contextmanager
def in_background(cases: Iterable[Case], device: torch.device) -> Iterator[None]:
    """Errors are dropped here, because each comes again when its case runs and is reported there."""
    kernels: set[Kernel] = set()
    for case in cases:
        with contextlib.suppress(Exception):
            workload = case.workload(BlankOperands(device))
            kernels |= kernels_of(workload.explain())
            if case.prologue.fp8_activations:
                kernels |= kernels_of(workload.weight_only().explain())
    with thread_pool(os.cpu_count() or 1) as pool:
        for kernel in kernels:
            pool.submit(compiler.image, kernel, gpu_facts(device))
        yield


@contextlib.contextmanager
def thread_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Waits for its jobs at the end, but after a Ctrl-C starts no more of them."""
    pool = ThreadPoolExecutor(workers)
    try:
        yield pool
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def kernels_of(explanation: Explanation) -> set[Kernel]:
    """A plan shows its kernels only as text, which spells out all that they are compiled from."""
    found = (re.search(r"(\w+)<(.*?)>", launch) for launch in explanation.launches)
    return {Kernel(match[1], tuple(re.findall(r"(\w+)=([^,]+)", match[2]))) for match in found if match}
