"""Adds behaviour to one module by giving it a subclass of its class, under the same name."""

import functools
from typing import Any

import torch


def mix_in(mixin: type, module: torch.nn.Module) -> None:
    kind: type = type(module)
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, kind)


@functools.cache
def _subclass(mixin: type, original: type) -> Any:
    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        """Tells pickle how to rebuild the subclass, which it cannot find by name."""
        return _blank, (mixin, original), module.__getstate__()

    members = {"__module__": original.__module__, "__reduce_ex__": reduce}
    return type(original.__name__, (mixin, original), members)


def _blank(mixin: type, original: type) -> Any:
    return object.__new__(_subclass(mixin, original))
