"""Describes all that a model's Python code may consult, since a graph has frozen what that code decided.

The values in tensors are left out. A graph reads them afresh, as long as the tensors stay where they are.
"""

import contextlib
import functools
import numbers
import weakref
from collections.abc import Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

from ...dispatch import routing
from ...nn.overrides import HOOK_ATTRIBUTES
from .tracing import place, storage

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
# A model with hooks gets no graph at all, and the step does not read what `generate` keeps on the model.
_IGNORED = frozenset(
    {*HOOK_ATTRIBUTES, "_output_capturing_hooks_installed", "generation_config", "_previous_max_cache_length"}
)
# Objects other than modules are followed this far. That reaches the settings in a nested config, but not all
# of a trainer or a tokenizer that someone has attached to the model.
_DEPTH = 3
# The first `torch.compile` of a process patches these on all modules. They play no part in a step.
_CONSTRUCTORS = "__init__", "__setstate__"
_METHODS = property, classmethod, functools.partialmethod  # These hold code, but are not callable.


class Fingerprint:
    """It holds no strong reference to the model or its tensors."""

    def __init__(self, model: torch.nn.Module, visited: list[Any] | None = None) -> None:
        """`visited` receives the containers, tensors, classes and other objects that are described."""
        self._visited = [] if visited is None else visited
        self.settings: list[Any] = [*global_settings()]
        self.places: list[tuple[Any, ...]] = []
        self.storages: list[int] = []
        self._seen: set[int] = set()
        self._enclosing: set[int] = set()
        self._classes: dict[type, None] = {}
        self._visit(model, _DEPTH)
        for base in dict.fromkeys(base for kind in self._classes for base in kind.__mro__):
            self._visited.append(base)
            self.settings += map(identity, members(base))
        del self._seen, self._classes, self._visited

    def _visit(self, value: Any, depth: int) -> None:
        add = self.settings.append
        if type(value) in PLAIN_TYPES:
            add(value)
            return
        self._visited.append(value)
        if isinstance(value, numbers.Number):  # NumPy's scalars are among these.
            add((type(value), value))
        elif isinstance(value, torch.Tensor):
            add(type(value))
            with contextlib.suppress(RuntimeError):  # Sparse tensors and some subclasses have no address.
                address = storage(value)
                self.places.append(place(value))
                self.storages.append(address)
            if type(value) not in (torch.Tensor, torch.nn.Parameter) and depth:
                self._visit(vars(value), depth - 1)  # A subclass may keep its data in further tensors.
        elif id(value) in self._enclosing:  # The container holds itself.
            add(None)
        elif isinstance(value, dict):
            self._enclosing.add(id(value))
            items = [(name, item) for name, item in list(value.items()) if name not in _IGNORED]
            add(len(items))
            for name, item in items:
                add(name if type(name) in PLAIN_TYPES else id(name))
                self._visit(item, depth)
            self._enclosing.remove(id(value))
        elif isinstance(value, list | tuple | set | frozenset):
            self._enclosing.add(id(value))
            add(len(value))
            for item in list(value):
                self._visit(item, depth)
            self._enclosing.remove(id(value))
        else:
            add(identity(value))
            if isinstance(value, torch.nn.Module):
                add(type(value))
                depth = _DEPTH + 1
            elif callable(value):
                return
            self._classes[type(value)] = None
            if depth and id(value) not in self._seen:
                self._seen.add(id(value))
                self._visit(getattr(value, "__dict__", None), depth - 1)
                self._visit(_slots(value) or None, depth - 1)


def members(kind: type) -> list[Any]:
    """A class's own methods and public settings. Its private values are often caches that fill with use."""
    return [
        own
        for name, own in list(vars(kind).items())
        if name not in _CONSTRUCTORS
        and (callable(own) or isinstance(own, _METHODS) or (type(own) in PLAIN_TYPES and name[:1] != "_"))
    ]


def identity(value: Any) -> Any:
    """A token that tells an object from a later one at the same address."""
    if type(value).__weakrefoffset__:
        reference = weakref.ref(value)  # Python gives a living object the same one every time.
        return id(reference), reference
    # These may hold weights, which must not be kept alive. Their attributes tell them apart instead.
    if isinstance(value, SimpleNamespace) or hasattr(type(value), "__slots__"):
        return id(value)
    return id(value), value


def _slots(value: Any) -> dict[str, Any]:
    """The attributes that are not in the object's `__dict__`."""
    bases = (base for base in type(value).__mro__ if "__slots__" in vars(base))
    names = (name for base in bases for name, own in vars(base).items() if type(own) is MemberDescriptorType)
    return {name: getattr(value, name, None) for name in names}


def global_settings() -> tuple[Any, ...]:
    """The settings by which fp4kit and torch choose their kernels."""
    cuda = torch.backends.cuda
    return (
        routing.forced.get(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.cudnn_sdp_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )


@contextlib.contextmanager
def restoring_attributes(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards, the modules' attributes and buffers are the objects that they were before."""
    saved = [(own, dict(own)) for module in model.modules() for own in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.update(before)
            for name in attributes.keys() - before.keys():
                del attributes[name]
