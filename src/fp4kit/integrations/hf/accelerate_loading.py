"""Lets accelerate's `load_checkpoint_in_model`, and so `load_checkpoint_and_dispatch`, load FP4 layers.

With a device map it bypasses `load_state_dict`, and only logs the keys that the model does not have. A
checkpoint names FP4 weights differently, so the model would keep its old ones. accelerate has no hook for
this. Its loader cannot be wrapped either, as a program may have imported it before any FP4 model exists. So
we wrap the function with which the loader reads each file.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.utils import is_accelerate_available

from ...checkpoints.errors import CheckpointError
from ...models.exclusions import transformers_models
from ...models.export import fp4_modules
from .stored_states import own_tensors, translate

_State = dict[str, torch.Tensor]


def extend_accelerate() -> None:
    if is_accelerate_available():
        from accelerate.utils import modeling

        modeling.load_state_dict = _extended(modeling.load_state_dict)


def _extended(read: Callable[..., _State]) -> Callable[..., _State]:
    @functools.wraps(read)
    def read_for_model(checkpoint_file: str, *args: Any, **kwargs: Any) -> _State:
        state, caller = read(checkpoint_file, *args, **kwargs), sys._getframe(1)
        if caller.f_code.co_name != "load_checkpoint_in_model":
            return state
        model, device_map = caller.f_locals["model"], caller.f_locals["device_map"]
        for prefix, part in transformers_models(model):
            translate(part, state, prefix)
        others = _load_fp4_buffers(model, state)
        _refuse_skipped_weights(model, others, checkpoint_file)
        # Without a device map, accelerate may want every key, or send the tensors to other ranks.
        return state if device_map is None else others

    return read_for_model


def _load_fp4_buffers(model: torch.nn.Module, state: _State) -> _State:
    """Returns the other tensors. accelerate must not get these, as it would cast the global scales."""
    fp4 = dict(own for path, layer in fp4_modules(model).items() for own in layer.named_buffers(path))
    if not fp4:
        return state
    dense = own_tensors(model).keys() - fp4.keys()
    given = {key: tensor for key, tensor in state.items() if key not in dense}
    is_blank = any(buffer.is_meta for buffer in fp4.values())
    unexpected = set(model.load_state_dict(given, strict=False, assign=is_blank).unexpected_keys)
    return {key: tensor for key, tensor in state.items() if key in dense or key in unexpected}


def _refuse_skipped_weights(model: torch.nn.Module, state: _State, file: str) -> None:
    """Looks for a layer that is FP4 in the model or in the file, and whose weights there do not fit it."""
    modules, fp4 = dict(model.named_modules(remove_duplicate=False)), fp4_modules(model)
    for key in sorted(state.keys() - own_tensors(model).keys()):
        path, tensor = key, state[key]
        if not isinstance(tensor, torch.Tensor) or tensor.ndim < 2:
            continue
        while path not in modules:
            path = path.rpartition(".")[0]
        has_dense_weights = any(own.ndim > 1 for own in modules[path].parameters(recurse=False))
        if path in fp4 or (has_dense_weights and tensor.dtype == torch.uint8):
            raise CheckpointError(
                f"{file}: accelerate would skip {key}, because the model's {type(modules[path]).__name__} "
                "holds its weights in another form. Load an FP4 checkpoint with fp4kit.load_model, and a "
                "dense one before you quantize the model"
            )
