"""Finds the hooks and the replaced methods that a fused op would skip."""

import copy
from types import FunctionType
from typing import Any

import torch

from ..core.torch_internals import may_have_global_hooks

# The attributes in which a module keeps its hooks, those for its state too.
HOOK_ATTRIBUTES = tuple(name for name in vars(torch.nn.Module()) if "hook" in name)


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_watched(module: Any) -> bool:
    """Whether a call of the module runs more than the `forward` of its class."""
    return has_hooks(module) or "forward" in module.__dict__ or may_have_global_hooks()


def call_private(module: torch.nn.Module, *args: Any) -> Any:
    """Calls a module that the dense model does not have, which global hooks must therefore not see."""
    return module(*args) if has_hooks(module) else module.forward(*args)


class Method:
    """A method of a class. It tells quickly whether other code has been assigned in its place."""

    def __init__(self, kind: type, name: str = "forward") -> None:
        self.kind, self.name = kind, name
        self._original = getattr(kind, name, None) if _is_original(kind, name) else None

    def is_replaced(self) -> bool:
        if self._original is None:  # it was replaced from the start, but may have been restored since
            return not _is_original(self.kind, self.name)
        return getattr(self.kind, self.name) is not self._original

    def is_all_that_runs(self, module: Any) -> bool:
        """Whether a call of the module runs the original method and nothing else."""
        return type(module) is self.kind and not self.is_replaced() and not is_watched(module)

    def __str__(self) -> str:
        return f"{self.kind.__name__}.{self.name}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Method":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle would look the function up by its name, and so take a replacement for the original."""
        return Method, (self.kind, self.name)


def without_hooks(module: torch.nn.Module) -> Any:
    """A shallow copy that has neither the module's hooks nor methods that were assigned to it."""
    bare, blank = copy.copy(module), vars(torch.nn.Module())
    vars(bare).update({name: blank[name] for name in HOOK_ATTRIBUTES})
    for name in "forward", "_old_forward", "_apply_gate":
        vars(bare).pop(name, None)
    return bare


def undecorated(function: Any) -> Any:
    """The method inside the decorators that transformers and its `kernels` put on a model's classes."""
    while _module_of(function).startswith(("transformers.", "kernels.")) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _is_original(kind: type, name: str) -> bool:
    """Judged by where the code was written, since `functools.wraps` copies a function's own names."""
    for owner in kind.__mro__:
        if name in owner.__dict__ and owner is not torch.nn.Module:  # whose `forward` only raises
            function = undecorated(owner.__dict__[name])
            if not (module := _module_of(function)):
                return False
            place = function.__code__.co_qualname.split(".")
            is_default_gate = module.startswith("transformers.") and place == ["_default_apply_gate"]
            return is_default_gate or (module == owner.__module__ and place[-2:] == [owner.__name__, name])
    return True


def _module_of(function: Any) -> str:
    """It is empty for a callable that is not a plain function."""
    return str(function.__globals__.get("__name__", "")) if isinstance(function, FunctionType) else ""
