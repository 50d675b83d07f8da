"""Keeps accelerate's `load_checkpoint_in_model` and `load_checkpoint_and_dispatch` from losing FP4 weights.

They match keys by name, and only log those that the model lacks. A checkpoint names its weights and scales in
its own way, so the model would keep its old ones. accelerate has no hook for this. Its loader cannot be
wrapped either, as a program may have imported it before fp4kit. So we wrap the function with which the loader
reads each file.
"""

import functools
import sys
from collections.abc import Mapping, Set
from typing import Any

import torch
import wrapt

from ..checkpoints.errors import CheckpointError, some_of
from ..core.formats import SCALE_DTYPES
from ..nn.base import FP4Module


def guard_accelerates_loader() -> None:
    """Installs the guard now if accelerate has been imported, and otherwise when it is."""
    wrapt.register_post_import_hook(_guard_reading, "accelerate.utils.modeling")


def _guard_reading(modeling: Any) -> None:
    read = modeling.load_state_dict

    @functools.wraps(read)
    def checked(checkpoint_file: str, *args: Any, **kwargs: Any) -> Any:
        state, caller = read(checkpoint_file, *args, **kwargs), sys._getframe(1)
        if caller.f_code.co_name == "load_checkpoint_in_model":
            _guard_state(checkpoint_file, state, caller.f_locals)
        return state

    modeling.load_state_dict = checked


def _guard_state(file: str, state: dict[str, Any], loader: Mapping[str, Any]) -> None:
    """Checks and completes the state of one file. `loader` has the loader's local variables."""
    model, has_device_map = loader["model"], loader["device_map"] is not None
    modules = model.named_modules(remove_duplicate=False)
    layers = {path: module for path, module in modules if isinstance(module, FP4Module)}
    if not layers and not any(map(_is_block_scale, state, state.values())):
        return
    if skipped := _skipped_keys(model, state.keys(), has_device_map):
        raise CheckpointError(
            f"{file}: accelerate would skip {some_of(sorted(map(str, skipped)))}, which the model does not "
            "have under those names. Load an FP4 checkpoint with fp4kit.load_model, which takes a "
            "device_map. Load dense weights before you quantize the model, and an FP4 state_dict() afterwards"
        )
    for path, layer in layers.items():
        buffers = dict(layer.named_buffers(path, recurse=False, remove_duplicate=False))
        if not (loaded := buffers.keys() & state.keys()):
            continue
        if missing := buffers.keys() - loader.get("index", state).keys():
            raise CheckpointError(
                f"{file}: accelerate would load {min(loaded)}, but keep the model's own "
                f"{some_of(sorted(missing))}. Quantize the model in the same way as the one that was saved"
            )
        # With a device map, accelerate sets each tensor itself, so the layer's own loading never runs.
        if has_device_map:
            for key in sorted(loaded):
                _refuse_cast(f"{file}: {key}", state[key].dtype, buffers[key].dtype, loader["dtype"])
            layer._methods = None
    if has_device_map:
        _repeat_tied_weights(model, state)


def _is_block_scale(key: Any, value: Any) -> bool:
    """Every FP4 dialect, and our own states, keep scales of one byte under such a name."""
    return getattr(value, "dtype", None) in SCALE_DTYPES and "scale" in str(key).rpartition(".")[2]


def _skipped_keys(model: torch.nn.Module, keys: Set[str], has_device_map: bool) -> Set[str]:
    # `state_dict()` runs the model's hooks, which may wait for other ranks, so it is called only if needed.
    tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
    if not keys - dict(tensors).keys():
        return set()
    skipped = keys - model.state_dict().keys()
    if has_device_map or len({tensor.device for _, tensor in tensors if not tensor.is_meta}) > 1:
        return skipped
    # Here accelerate calls `set_model_state_dict`, which sees through wrappers such as torch.compile's.
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    return skipped - get_model_state_dict(model).keys()


def _repeat_tied_weights(model: torch.nn.Module, state: dict[str, Any]) -> None:
    """A file has a tied weight once, and accelerate may then tie it to the old value under its other name."""
    from accelerate.utils import find_tied_parameters

    for names in find_tied_parameters(model):
        if stored := state.keys() & names:
            state |= dict.fromkeys(set(names) - stored, state[min(stored)])


def _refuse_cast(name: str, stored: torch.dtype, own: torch.dtype, requested: torch.dtype | None) -> None:
    """accelerate converts a tensor by value: to the requested dtype, or else to the model's own."""
    if own == torch.uint8 and stored != own:
        raise CheckpointError(
            f"{name} is {stored}, which accelerate would convert by value. Store its bytes as torch.uint8, "
            "or use model.load_state_dict"
        )
    if own.is_floating_point and requested not in (None, own):
        raise CheckpointError(
            f"{name} must stay {own}, but accelerate would cast it to {requested}. Leave out `dtype`, and "
            "cast the model with model.to(dtype), which keeps FP4 scales as they are"
        )
