"""Makes the column-parallel layers of an MLP or attention gather their results when a call needs them whole.

Between its column-parallel layers and its row-parallel one, such a module holds only one rank's part of each
tensor. A hook there would see only that part, and a replicated parameter, such as the norm of q or k, would
get only that part's gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch

from .overrides import Method, is_watched
from .shards import ColumnShard, Shard


def gather_when_needed(module: torch.nn.Module) -> None:
    """Installs the decision as hooks, which still run if the module's `forward` is replaced."""
    hooks = _GatherHooks(module)
    module.register_forward_pre_hook(hooks.begin, with_kwargs=True, prepend=True)
    module.register_forward_hook(hooks.end, always_call=True)


class _GatherHooks:
    def __init__(self, module: torch.nn.Module) -> None:
        # A fused module's class is a subclass, so the model's own class is among these too.
        kinds = [kind for kind in type(module).__mro__ if issubclass(kind, torch.nn.Module)]
        self._forwards = [Method(kind) for kind in kinds if kind.forward is not torch.nn.Module.forward]
        self._children = {name: Method(type(child)) for name, child in module.named_children()}

    def begin(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_observed = self._is_changed(module) or _uses_attention_weights(module)
        gathers = _is_cache_whole(module, (*args, *kwargs.values()))
        if gathers is None:
            gathers = is_observed or _trains_replicated_tensor(module, kwargs)
        elif is_observed and not gathers:
            raise RuntimeError(
                "this cache holds only one rank's heads, but a hook or a replaced forward in the attention "
                "needs all of them; start a new cache"
            )
        _set_gathers(module, gathers)

    def end(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        _set_gathers(module, _has_own_hooks(module))  # Some of the user's hooks may run after this one.

    def _is_changed(self, module: Any) -> bool:
        if "forward" in module.__dict__ or _has_own_hooks(module):
            return True
        if any(forward.is_replaced() for forward in self._forwards):
            return True
        for name, child in module.named_children():
            forward = self._children.get(name)
            if forward is None or not forward.is_all_that_runs(child):
                return True
            if any(is_watched(descendant) for descendant in child.modules()):
                return True
        return False


def _has_own_hooks(module: Any) -> bool:
    """Finds a user's hook, which could call the children or change the cache. transformers' only record."""
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if not getattr(hook, "__module__", "").startswith((__name__, "transformers.")):
            return True
    return False


def _set_gathers(module: Any, gathers: bool) -> None:
    for child in module.children():
        if type(child) is ColumnShard and child._gathers != gathers:
            child._gathers = gathers


def _uses_attention_weights(module: Any) -> bool:
    """Eager attention returns the weights of each head, and dropout draws a mask for all of them at once."""
    if not hasattr(module, "q_proj"):
        return False
    drops = module.training and bool(getattr(module, "attention_dropout", 0))
    return drops or module.config._attn_implementation in ("eager", None)


def _is_cache_whole(module: Any, arguments: tuple[Any, ...]) -> bool | None:
    """Returns whether the KV cache holds the keys of all heads, or None while it is empty."""
    # The cache is found by what it holds, since its argument's name differs between versions of transformers.
    caches = [argument.layers for argument in arguments if hasattr(argument, "layers")]
    index = getattr(module, "layer_idx", None)
    if not caches or index is None or index >= len(caches[0]):
        return None
    keys = getattr(caches[0][index], "keys", None)
    if keys is None or keys.dim() != 4:
        return None
    return bool(keys.shape[1] * module.head_dim == module.k_proj._total)


def _trains_replicated_tensor(module: Any, kwargs: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _replicated(module, kwargs))


def _replicated(module: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Yields the tensors that bypass the sharded layers: norms' parameters, masks and rotary embeddings."""
    for child in module.children():
        if not isinstance(child, Shard):
            yield from child.parameters()
    for name, value in kwargs.items():
        for item in value if isinstance(value, tuple) else (value,):
            if name != "hidden_states" and isinstance(item, torch.Tensor):
                yield item
