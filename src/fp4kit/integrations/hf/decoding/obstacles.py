"""Finds the reasons, known before the prompt runs, for which a call must take transformers' own loop."""

import itertools
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from ....core.torch_internals import has_dispatch_modes, may_have_function_modes, may_have_global_hooks
from ....nn.shards import Shard
from ...graphs import capture, watching
from .static_cache import unknown_layer
from .trust import is_model_code

# Capturing takes as long as dozens of plain steps, which such short answers would hardly ever repay.
_FEWEST_TOKENS = 4
# transformers leaves these hooks on a model that has once returned its hidden states. They are then idle.
_IDLE_HOOKS = "transformers.utils.output_capturing"
# transformers does not declare these fit for a static cache, but our tests show that they are.
_ALSO_TESTED = "falcon_h1", "falcon_mamba", "mamba", "mamba2"
_LOOP_METHODS = "_sample", "_has_unfinished_sequences", "_update_model_kwargs_for_generation"


def in_call(model: Any, config: Any, cache: Any, new_tokens: int, synced_gpus: bool) -> str | None:
    device = model.device
    if config.disable_compile:
        return "disable_compile is set"
    if not capture.is_supported(device):
        return f"the model is on {device}, which has no CUDA graphs"
    if model.config.is_encoder_decoder:
        return "the model has an encoder and a decoder"
    if config.is_assistant:
        return "the model is another model's assistant"
    if synced_gpus:
        return "synced_gpus is set"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    if not config.use_cache:
        return "use_cache is off"
    if cache is None:
        return "the model has a cache of its own kind"
    if getattr(cache, "_is_user_defined", False):
        return "a cache was passed in"
    if config.cache_implementation not in (None, "dynamic", "static"):
        return f"cache_implementation is {config.cache_implementation!r}"
    if config.cache_implementation == "static" and config.return_dict_in_generate:
        return "a static cache is to be returned"
    if new_tokens < _FEWEST_TOKENS:
        return f"fewer than {_FEWEST_TOKENS} tokens are asked for"
    if not watching.can_watch():
        return "a profiler and a debugger are both active"
    return in_torch(device)


def in_torch(device: torch.device) -> str | None:
    if may_have_global_hooks():
        return "there is a hook on all modules"
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if has_dispatch_modes() or may_have_function_modes():
        return "a dispatch mode or a function mode is watching the operators"
    return None


def in_cache(cache: Any) -> str | None:
    kind = unknown_layer(cache) if type(cache) is DynamicCache else type(cache).__name__
    return None if kind is None else f"the model's cache needs a {kind}"


def in_model(model: Any, original: Any) -> str | None:
    """`original` is the model's class without our mixin."""
    for name in _LOOP_METHODS:
        method = getattr(original, name)
        if method is not getattr(GenerationMixin, name) or name in vars(model) or not is_model_code(method):
            return f"the model has its own {name}"
    # It is given the dynamic cache, which is empty while a graph runs. PEFT wraps it on the instance.
    preparers = original.prepare_inputs_for_generation, model.prepare_inputs_for_generation
    if not all(map(is_model_code, preparers)):
        return "prepare_inputs_for_generation is not from transformers or PEFT"
    # A model that fails on a static cache may do so only at some lengths, which one check would not find.
    if not getattr(model, "_can_compile_fullgraph", False) and model.config.model_type not in _ALSO_TESTED:
        return f"transformers does not declare that {original.__name__} works on a static cache"
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager"):
        return f"the model's attention is {attention!r}, and not 'sdpa' or 'eager'"
    plain_classes = set()
    for path, module in model.named_modules():
        hooks = itertools.chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
        if any(getattr(hook, "__module__", None) != _IDLE_HOOKS for hook in hooks):
            return f"{path or 'the model'} has a hook"
        if _has_new_forward(module):
            return f"the forward of {path or 'the model'} has been replaced"
        if type(module) not in plain_classes:
            if isinstance(module, Shard):
                return "the model is sharded"
            forwards = (vars(base)["forward"] for base in type(module).__mro__ if "forward" in vars(base))
            if not all(map(is_model_code, forwards)):
                return f"the forward of {path or 'the model'} is not from transformers, torch or PEFT"
            plain_classes.add(type(module))
    return None


def _has_new_forward(module: torch.nn.Module) -> bool:
    """Code that restores a `forward` often leaves the original on the instance, which does no harm."""
    own = vars(module).get("forward")
    is_original = getattr(own, "__func__", None) is type(module).forward and own.__self__ is module  # type: ignore[union-attr]
    return (own is not None and not is_original) or vars(module).get("_compiled_call_impl") is not None
