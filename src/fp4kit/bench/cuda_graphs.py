"""Captures CUDA graphs one after another, on one stream and in one pool of memory.

`torch.cuda.graph` empties the allocator's cache on every capture, which takes longer than most timings.
"""

import contextlib
from collections.abc import Sequence

import torch

from .workloads import Call


class Recorder:
    """Only the latest graph may be replayed, as the next one takes over its memory."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._latest: torch.cuda.CUDAGraph | None = None  # A pool lives only as long as one of its graphs.

    def warm_up(self, calls: Sequence[Call]) -> None:
        """Runs the calls on the capturing stream, so that the set-up of a first call is not captured."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for call in calls:
                call()
        torch.cuda.synchronize()

    def capture(self, calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
        # A capture that fails may leave its pool unusable, so the next one then starts another.
        previous, self._latest = self._latest, None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=None if previous is None else previous.pool())
            try:
                for call in calls:
                    call()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # This error would hide the cause, or a Ctrl-C.
                    graph.capture_end()
                raise
            graph.capture_end()
        self._latest = graph
        return graph

    def release_memory(self) -> None:
        """Frees the pool and the cache now, because the allocator cannot free them during a capture."""
        self._latest = None
        torch.cuda.empty_cache()
