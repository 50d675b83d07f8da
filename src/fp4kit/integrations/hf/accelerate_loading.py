"""Keeps accelerate's `load_checkpoint_in_model` and `load_checkpoint_and_dispatch` from skipping FP4 weights.

They match keys by name, and only log those that the model lacks. A checkpoint names its weights and scales in
its own way, so the model would keep its old ones. accelerate has no hook for this. Its loader cannot be
wrapped either, as a program may have imported it before any FP4 model exists. So we wrap the function with
which the loader reads each file.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import is_accelerate_available

from ...checkpoints.errors import CheckpointError, some_of
from ...checkpoints.reader import holds_fp4
from ...models.export import fp4_modules


def guard_accelerates_loader() -> None:
    if is_accelerate_available():
        from accelerate.utils import modeling

        modeling.load_state_dict = _guarded(modeling.load_state_dict)


def _guarded(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def checked(checkpoint_file: str, *args: Any, **kwargs: Any) -> Any:
        state, caller = read(checkpoint_file, *args, **kwargs), sys._getframe(1)
        if caller.f_code.co_name == "load_checkpoint_in_model":
            _refuse_skipped_keys(caller.f_locals["model"], state, Path(checkpoint_file))
        return state

    return checked


def _refuse_skipped_keys(model: torch.nn.Module, keys: Iterable[str], file: Path) -> None:
    skipped = set(keys) - dict(model.named_parameters()).keys() - dict(model.named_buffers()).keys()
    if not (skipped and (fp4_modules(model) or holds_fp4(file.parent))):
        return
    # `state_dict()` also names tied weights. It runs the model's hooks, so it waits until FP4 is found.
    if skipped := skipped - model.state_dict().keys():
        raise CheckpointError(
            f"{file}: accelerate would skip {some_of(sorted(skipped))}, which the model does not have under "
            "those names. Load an FP4 checkpoint with fp4kit.load_model, which takes a device_map, and a "
            "dense one before you quantize the model"
        )
