"""Remembers which functions a step's code could find by name, so that a later patch of one is noticed."""

import sys
from collections.abc import Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from .fingerprint import PLAIN_TYPES, identity, members


class Lookups:
    """It holds the functions only weakly, because a patch may refer to the model."""

    def __init__(self) -> None:
        self._codes: set[CodeType] = set()
        self._names: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
        self._registries: dict[int, Mapping[Any, Any]] = {}
        # Most methods of a tensor are written in C, so no frame would reveal its class.
        self.classes: dict[type, None] = {torch.Tensor: None}
        self._found: list[Any] | None = None

    def add(self, frame: FrameType) -> None:
        """Notes a call that is about to run."""
        code, namespace = frame.f_code, frame.f_globals
        if namespace["__name__"].partition(".")[0] in sys.stdlib_module_names:
            return
        if code.co_argcount and code.co_varnames[0] == "self":
            kind = type(frame.f_locals.get("self"))
            if not issubclass(kind, torch.nn.Module):  # The fingerprint has the classes of the modules.
                self.classes |= dict.fromkeys(kind.__mro__[:-1])
        if code not in self._codes:
            self._codes.add(code)
            # Its own name is here for the callers that import it only when they need it.
            self._follow(id(namespace), namespace, {*code.co_names, code.co_name}, set())

    def values(self) -> list[Any]:
        """Lower-case variables that hold no code are left out, as they are mostly flags and counters."""
        found = [
            value
            for namespace, name in self._names.values()
            if callable(value := namespace.get(name)) or (type(value) in PLAIN_TYPES and name.isupper())
        ]
        for registry in self._registries.values():
            # A subclass of dict may import or construct its values when it is asked for them.
            values = dict.values(registry) if isinstance(registry, dict) else registry.values()
            found += filter(callable, values)
        return found

    def record(self) -> None:
        self._found = self._find()

    def is_current(self) -> bool:
        return self._found is None or self._found == self._find()

    def _follow(self, key: int, namespace: Mapping[str, Any], names: set[str], seen: set[int]) -> None:
        """Code lists its globals and its attributes together, so any of them may follow any module's dot."""
        seen.add(key)
        for name in names & namespace.keys():
            value = namespace[name]
            self._names[key, name] = namespace, name
            if issubclass(type(value), ModuleType | type):
                if id(value) not in seen:
                    self._follow(id(value), vars(value), names, seen)
            elif name.isupper() and isinstance(value, Mapping):
                self._registries[id(value)] = value

    def _find(self) -> list[Any]:
        methods = (own for kind in self.classes for own in members(kind))
        return list(map(identity, (*self.values(), *methods)))
