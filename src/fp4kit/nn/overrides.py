"""Finds the hooks and the replaced methods that a fused op would skip."""

import copy
from types import FunctionType
from typing import Any

import torch

from ..core.torch_internals import may_have_global_hooks

# A module keeps its hooks in these attributes, including the hooks for its state dict.
HOOK_ATTRIBUTES = tuple(name for name in vars(torch.nn.Module()) if "hook" in name)


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_watched(module: Any) -> bool:
    """Returns whether a call of the module runs more than the `forward` of its class."""
    return has_hooks(module) or "forward" in module.__dict__ or may_have_global_hooks()


def call_private(module: torch.nn.Module, *args: Any) -> Any:
    """Calls a module that the dense model does not have, which global hooks must therefore not see."""
    return module(*args) if has_hooks(module) else module.forward(*args)


class Method:
    """Watches a method of a class, and tells quickly whether other code has been assigned in its place."""

    def __init__(self, kind: type, name: str = "forward") -> None:
        self.kind, self.name = kind, name
        self._original = getattr(kind, name, None) if _is_original(kind, name) else None

    def is_replaced(self) -> bool:
        # It was already replaced when first seen, but may have been restored since.
        if self._original is None:
            return not _is_original(self.kind, self.name)
        return getattr(self.kind, self.name) is not self._original

    def is_all_that_runs(self, module: Any) -> bool:
        """Returns whether a call of the module runs the original method and nothing else."""
        return type(module) is self.kind and not self.is_replaced() and not is_watched(module)

    def __str__(self) -> str:
        return f"{self.kind.__name__}.{self.name}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Method":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the names, since pickle's own look-up would take a replacement for the original."""
        return Method, (self.kind, self.name)


def without_hooks(module: torch.nn.Module) -> Any:
    """Returns a shallow copy that has neither the module's hooks nor methods that were assigned to it."""
    bare = copy.copy(module)
    blank = vars(torch.nn.Module())
    vars(bare).update({name: blank[name] for name in HOOK_ATTRIBUTES})
    for name in "forward", "_old_forward", "_apply_gate":
        vars(bare).pop(name, None)
    return bare


def undecorated(function: Any) -> Any:
    """Unwraps the decorators that transformers and its `kernels` package put on a model's methods."""
    while _module_of(function).startswith(("transformers.", "kernels.")) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _is_original(kind: type, name: str) -> bool:
    """Returns whether the method was defined in its class.

    This reads the code object's name, because `functools.wraps` gives a replacement the function's own names.
    """
    for owner in kind.__mro__:
        if name in owner.__dict__ and owner is not torch.nn.Module:  # Module's `forward` only raises.
            function = undecorated(owner.__dict__[name])
            if not (module := _module_of(function)):
                return False
            place = function.__code__.co_qualname.split(".")
            is_default_gate = module.startswith("transformers.") and place == ["_default_apply_gate"]
            return is_default_gate or (module == owner.__module__ and place[-2:] == [owner.__name__, name])
    return True


def _module_of(function: Any) -> str:
    """Returns the name of the module that defines a function, or "" for any other callable."""
    return str(function.__globals__.get("__name__", "")) if isinstance(function, FunctionType) else ""
