"""Makes gated MLPs call `swiglu`, and the q, k and v of an attention share one launch.

A module keeps its children, attributes and state, and its class becomes a subclass of what it was. That
checks on each call that fusing is still right, so adapters, hooks and replaced layers simply work.
"""

import functools
from typing import Any

import torch

from .fused_mlp import FusedMLP
from .joined_qkv import JoinedQKV, is_self_attention
from .linear import FP4Linear
from .patterns import gated_mlp


def fuse(model: torch.nn.Module) -> None:
    """It may be called again, after layers were replaced."""
    for module in model.modules():
        if not any(isinstance(child, FP4Linear) for child in module.children()):
            continue
        kind: type = type(module)
        if is_self_attention(module):
            if not isinstance(module, JoinedQKV):
                module.__class__ = _subclass(JoinedQKV, kind)
                module.register_load_state_dict_post_hook(JoinedQKV._join)
            module._join()  # type: ignore[operator]
        elif not isinstance(module, FusedMLP) and (mlp := gated_mlp(module)) is not None and mlp.is_silu:
            module.__class__ = _subclass(FusedMLP, kind)
            activation = None if mlp.activation is None else type(module._modules[mlp.activation])
            vars(module).update(_mlp=mlp, _activation_type=activation)


@functools.cache
def _subclass(fusion: type, original: type) -> Any:
    members = {"__module__": original.__module__, "__reduce_ex__": _reduce}
    return type(original.__name__, (fusion, original), members)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """pickle cannot find the subclass by its name."""
    return _blank, type(module).__bases__, module.__getstate__()


def _blank(fusion: type, original: type) -> Any:
    return object.__new__(_subclass(fusion, original))
