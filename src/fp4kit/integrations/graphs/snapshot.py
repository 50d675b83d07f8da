"""Tells whether a model or its code has changed, about ten times as fast as a new fingerprint would.

It compares identities, so even an equal value counts as a change. It keeps all that it has seen alive, so it
must not outlast a call of `generate`.
"""

import contextlib
import gc
import itertools
import operator
from typing import Any

import torch

from .fingerprint import global_settings
from .lookups import Lookups
from .tracing import storage

_FORM = torch.Tensor.size, torch.Tensor.stride, operator.attrgetter("dtype")


class Snapshot:
    def __init__(self, visited: list[Any], lookups: Lookups) -> None:
        """`visited` has the objects that the model's fingerprint describes."""
        self._lookups = lookups
        self._objects: list[Any] = []
        self._containers: list[Any] = []
        self._empty: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        for value in {id(own): own for own in (*visited, *lookups.classes)}.values():
            self._add(value)
        self._contents, self._outline = self._read()
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def has_same_memory(self) -> bool:
        """If so, even a stale graph reads valid memory, because the snapshot keeps replaced tensors alive."""
        return list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses

    def is_current(self) -> bool:
        contents, outline = self._read()
        return (
            not any(self._empty)
            and len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and outline == self._outline
            and self.has_same_memory()
        )

    def _add(self, value: Any) -> None:
        if isinstance(value, dict | list | set):
            (self._containers if value else self._empty).append(value)
        elif isinstance(value, torch.Tensor):
            with contextlib.suppress(RuntimeError):  # Sparse tensors and some subclasses have no address.
                storage(value)
                self._tensors.append(value)
        elif isinstance(value, type):
            self._containers += gc.get_referents(vars(value))  # This is the dict behind the read-only view.
        elif not isinstance(value, tuple):
            self._objects.append(value)
            if isinstance(value, torch.nn.Module):  # A fingerprint leaves the hooks out.
                self._add(value._forward_pre_hooks)
                self._add(value._forward_hooks)

    def _read(self) -> tuple[list[Any], list[Any]]:
        """The loops over the model all run in C.

        The garbage collector's referents are a container's values, and an object's class, slots and dict.
        """
        contents = gc.get_referents(*self._objects, *self._containers) + self._lookups.values()
        return contents, [
            global_settings(),
            list(map(len, self._containers)),
            list(itertools.chain.from_iterable(self._containers)),
            *(list(map(read, self._tensors)) for read in _FORM),
        ]
