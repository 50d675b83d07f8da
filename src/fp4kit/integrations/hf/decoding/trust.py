"""Tells the libraries' code, which only computes, from users' code, which may read or change anything."""

import asyncio
import functools
import sys
from types import FunctionType, MethodType
from typing import Any

import torch

from ...graphs.fingerprint import PLAIN_TYPES, members

_MODEL_PACKAGES = "transformers", "transformers_modules", "kernels", "torch", "peft", "fp4kit"
# Those packages call on these, or hold their objects.
_HELPERS = (
    "causal_conv1d cuda einops fla huggingface_hub mamba_ssm numpy packaging tokenizers torchao triton"
    " typing_extensions"
)
# A mock is in the standard library, but it is there to record its calls.
_TRUSTED = frozenset({*_MODEL_PACKAGES, *_HELPERS.split(), *sys.stdlib_module_names} - {"unittest"})


def is_trusted(module_name: str) -> bool:
    # The constructor of a named tuple has globals of its own, under such a name.
    return module_name.partition(".")[0] in _TRUSTED or module_name.startswith("namedtuple_")


def is_model_code(function: Any) -> bool:
    wrapped = getattr(function, "__wrapped__", None)
    is_own = _home(function).partition(".")[0] in _MODEL_PACKAGES
    return is_own and (wrapped is None or is_model_code(wrapped))


def may_change_model(value: Any, depth: int = 2) -> bool:
    """Whether a logits processor, a stopping criterion or a streamer may run users' code or a model.

    The depth reaches a streamer's tokenizer, and the functions that have been set on that tokenizer.
    """
    # An event loop runs its callbacks in another thread.
    if type(value) in PLAIN_TYPES or isinstance(value, torch.Tensor | asyncio.AbstractEventLoop):
        return False
    if isinstance(value, torch.nn.Module | functools.partial):
        return True
    if isinstance(value, FunctionType):
        return not is_trusted(_home(value))
    if isinstance(value, MethodType):
        return may_change_model(value.__func__) or may_change_model(value.__self__, 0)
    if _has_users_code(type(value)):
        return True
    if not depth:
        return False
    if isinstance(value, list | tuple):
        return any(may_change_model(own, depth) for own in value)
    attributes = list(getattr(value, "__dict__", {}).values())
    return any(may_change_model(own, depth - 1) for own in attributes if depth > 1 or callable(own))


def _has_users_code(kind: type) -> bool:
    if kind in (list, tuple):  # Lists of banned words can hold thousands of these.
        return False
    methods = (own for base in kind.__mro__ for own in members(base))
    homes = {_home(own) or type(own).__module__ for own in methods}
    return not all(map(is_trusted, homes | {base.__module__ for base in kind.__mro__}))


def _home(function: Any) -> str:
    """This reads the function's globals, because `functools.wraps` gives a wrapper the original's names."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))
