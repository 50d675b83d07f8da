"""Keeps each model's graphs between calls of `generate`, and the report of its latest call.

They are kept beside the model and not in it, so copies and pickles of the model know nothing of them.
"""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .fingerprint import Fingerprint
from .lookups import Lookups

MEMORY_SHARE = 0.05  # A model's graphs may keep this share of the GPU's memory between calls.
MOST_GRAPHS = 16


@dataclass(frozen=True)
class GenerationReport:
    """How a call of `generate` decoded.

    Attributes:
        loop: "graph", "compiled graph" or "plain".
        reason: why the plain loop ran, or why it took over from a graph. Otherwise it is None.
        replays: how many of the tokens came from a graph.
        captures: how many graphs the call had to make.
        kept_bytes: the memory that the model's graphs kept after the call.
    """

    loop: str
    reason: str | None = None
    replays: int = 0
    captures: int = 0
    kept_bytes: int = 0


class Kept(Protocol):
    bytes: int

    def is_current(self, fingerprint: Fingerprint) -> bool: ...


class Store:
    """A graph stays when its model changes, as the model may change back when adapters take turns."""

    def __init__(self) -> None:
        self.report: GenerationReport | None = None
        self._graphs: list[tuple[Hashable, Kept]] = []  # The least recently used one comes first.
        self._refusals: dict[Hashable, tuple[list[Any], Lookups, str]] = {}
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        return sum(graph.bytes for _, graph in list(self._graphs))

    def take(self, key: Hashable, fingerprint: Fingerprint) -> Any:
        """Removes the graph, so that no other call can use its buffers before it is kept again."""
        with self._lock:
            for index, (own_key, graph) in enumerate(self._graphs):
                if own_key == key and graph.is_current(fingerprint):
                    return self._graphs.pop(index)[1]
        return None

    def keep(self, key: Hashable, graph: Kept, device_bytes: int) -> None:
        most_bytes = MEMORY_SHARE * device_bytes
        with self._lock:
            if graph.bytes <= most_bytes:
                self._graphs.append((key, graph))
            while self.bytes > most_bytes or len(self._graphs) > MOST_GRAPHS:
                del self._graphs[0]

    def refuse(self, key: Hashable, fingerprint: Fingerprint, lookups: Lookups, reason: str) -> None:
        self._refusals[key] = fingerprint.settings, lookups, reason

    def refusals(self, fingerprint: Fingerprint) -> dict[Hashable, str]:
        return {
            key: reason
            for key, (settings, lookups, reason) in dict(self._refusals).items()
            if settings == fingerprint.settings and lookups.is_current()
        }

    def release(self) -> None:
        with self._lock:
            self._graphs, self._refusals = [], {}


_stores: weakref.WeakKeyDictionary[torch.nn.Module, Store] = weakref.WeakKeyDictionary()


def store_of(model: torch.nn.Module) -> Store:
    return _stores.setdefault(model, Store())


def last_generation(model: torch.nn.Module) -> GenerationReport | None:
    """Tell whether the latest `generate` of an FP4 model replayed a CUDA graph, and if not, why.

    The model may be inside a wrapper, such as PEFT's. The result is None before the first call.
    """
    return next((store.report for store in _stores_in(model) if store.report is not None), None)


def release_graphs(model: torch.nn.Module) -> None:
    """Free the CUDA graphs and their caches, which `generate` keeps for its next call."""
    for store in _stores_in(model):
        store.release()


def _stores_in(model: torch.nn.Module) -> list[Store]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [_stores[module] for module in model.modules() if module in _stores]
