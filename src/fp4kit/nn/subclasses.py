"""Adds behaviour to one module by giving it a subclass of its class, under the same name."""

import functools
import types
from typing import Any

import torch


def mix_in(mixin: type, module: torch.nn.Module) -> None:
    kind: type = type(module)
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, kind)


def mix_out(mixin: type, module: torch.nn.Module) -> bool:
    """Undoes `mix_in`. Returns False if there is nothing to undo, or other code has added a subclass."""
    first, *others = type(module).__bases__
    if first is not mixin:
        return False
    forward = type(module).forward
    module.__class__ = others[0]
    # accelerate keeps a bound method on the instance, which would still be the mixin's.
    for name, method in vars(module).items():
        if name in ("forward", "_old_forward") and getattr(method, "__func__", None) is forward:
            vars(module)[name] = types.MethodType(type(module).forward, module)
    return True


@functools.cache
def _subclass(mixin: type, original: type) -> Any:
    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        """Tells pickle how to rebuild the subclass, which it cannot find by name."""
        return _blank, (mixin, original), module.__getstate__()

    # transformers looks up which outputs a model can record by the full name of its class.
    members = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__reduce_ex__": reduce,
    }
    return type(original.__name__, (mixin, original), members)


def _blank(mixin: type, original: type) -> Any:
    return object.__new__(_subclass(mixin, original))
