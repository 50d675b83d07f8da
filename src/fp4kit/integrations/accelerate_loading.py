"""Keeps accelerate's `load_checkpoint_in_model` and `load_checkpoint_and_dispatch` from losing FP4 weights.

They match keys by name, and only log those that the model lacks. A checkpoint names its weights and scales in
its own way, so the model would keep its old ones. accelerate has no hook for this. Its loader cannot be
wrapped either, as a program may have imported it before fp4kit. So we wrap the function with which the loader
reads each file.
"""

import functools
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import wrapt

from ..checkpoints.errors import CheckpointError, some_of
from ..checkpoints.reader import holds_fp4
from ..models.export import fp4_modules

_CODES_OF_A_STATE = re.compile(r"(^|[._])codes$")


def guard_accelerates_loader() -> None:
    """Installs the guard now if accelerate has been imported, and otherwise when it is."""
    wrapt.register_post_import_hook(_guard_reading, "accelerate.utils.modeling")


def _guard_reading(modeling: Any) -> None:
    read = modeling.load_state_dict

    @functools.wraps(read)
    def checked(checkpoint_file: str, *args: Any, **kwargs: Any) -> Any:
        state, caller = read(checkpoint_file, *args, **kwargs), sys._getframe(1)
        if caller.f_code.co_name == "load_checkpoint_in_model":
            arguments = caller.f_locals
            _refuse_skipped_keys(arguments["model"], state, Path(checkpoint_file))
            # Without a device map, accelerate ignores `dtype` and calls the model's `load_state_dict`.
            if arguments["device_map"] is not None:
                _refuse_casts(arguments["model"], state, arguments["dtype"])
        return state

    modeling.load_state_dict = checked


def _refuse_skipped_keys(model: torch.nn.Module, state: Mapping[str, Any], file: Path) -> None:
    skipped = state.keys() - dict(model.named_parameters()).keys() - dict(model.named_buffers()).keys()
    if not (skipped and (fp4_modules(model) or _is_fp4(state, file))):
        return
    # `state_dict()` also names tied weights. It runs the model's hooks, so it waits until FP4 is found.
    if skipped := skipped - model.state_dict().keys():
        raise CheckpointError(
            f"{file}: accelerate would skip {some_of(sorted(skipped))}, which the model does not have under "
            "those names. Load an FP4 checkpoint with fp4kit.load_model, which takes a device_map. Load "
            "dense weights before you quantize the model, and an FP4 model's state_dict() afterwards"
        )


def _is_fp4(state: Mapping[str, Any], file: Path) -> bool:
    """Returns whether the file is of an FP4 model's `state_dict()`, or of an FP4 checkpoint."""
    as_bytes = (key for key, value in state.items() if getattr(value, "dtype", None) == torch.uint8)
    return any(map(_CODES_OF_A_STATE.search, as_bytes)) or holds_fp4(file.parent)


def _refuse_casts(model: torch.nn.Module, state: Mapping[str, Any], dtype: torch.dtype | None) -> None:
    """accelerate converts floating-point tensors by value: to `dtype`, or else to the dtype in the model."""
    for path, module in fp4_modules(model).items():
        for name, buffer in module.named_buffers(path):
            if name not in state or not name.endswith(
                ("codes", "scales", "global_scale", "activation_scale")
            ):
                continue
            if buffer.dtype == torch.uint8 != state[name].dtype:
                raise CheckpointError(
                    f"accelerate would convert {name} from {state[name].dtype} by value. Store its bytes as "
                    "torch.uint8, or use model.load_state_dict"
                )
            if buffer.is_floating_point() and dtype not in (None, buffer.dtype):
                raise CheckpointError(
                    f"accelerate would cast {name} to {dtype}, but it must stay {buffer.dtype}. Leave out "
                    "`dtype`, and cast the model with model.to(dtype), which keeps FP4 scales as they are"
                )
