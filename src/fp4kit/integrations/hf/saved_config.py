"""Keeps `model.config.save_pretrained` from spoiling the FP4 checkpoint in a folder.

Training scripts often write the config again after they have saved the model. But only the stored config
says how the weights beside it are stored, and the one in memory does not. transformers has no hook for this.
"""

import functools
import json
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ...checkpoints import draft_layers
from ...checkpoints.files import folder
from ...checkpoints.files.json_io import Json, objects, write_json
from ...checkpoints.files.shard_list import NAMED_WEIGHTS
from ...checkpoints.reader import holds_fp4

# A config cannot be hashed, so the keys are ids.
_saved_as_fp4 = weakref.WeakValueDictionary[int, PreTrainedConfig]()


def note_saved(model: Any, stored: Json) -> None:
    """Updates the config of a model that is saved as FP4, as transformers' own `save_pretrained` would."""
    model.config.architectures, model.config.dtype = stored["architectures"], model.dtype
    _saved_as_fp4[id(model.config)] = model.config


def _is_of_fp4_model(config: Any) -> bool:
    method = getattr(getattr(config, "quantization_config", None), "quant_method", None)
    return method == "fp4kit" or id(config) in _saved_as_fp4


def _fitted(config: Json, stored: Json) -> Json:
    """Returns the config with the stored settings that describe the weights' files."""
    for name in "quantization_config", NAMED_WEIGHTS:
        for node in objects(config):
            node.pop(name, None)
        if holder := next((node for node in objects(stored) if node.get(name)), None):
            config[name] = holder[name]
    has_no_drafts = draft_layers.removed_from_config(stored) == stored
    return draft_layers.removed_from_config(config) if has_no_drafts else config


def _keep_stored_format(to_json_file: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(to_json_file)
    def write(config: Any, json_file_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        file = Path(json_file_path)
        if not (_is_of_fp4_model(config) and file.name == folder.CONFIG and holds_fp4(file.parent)):
            return to_json_file(config, json_file_path, *args, **kwargs)
        own = json.loads(config.to_json_string(*args, **kwargs))
        write_json(file, _fitted(own, folder.read_json(file.parent, file.name)))

    return write


def protect_stored_configs() -> None:
    extended: Any = PreTrainedConfig
    extended.to_json_file = _keep_stored_format(PreTrainedConfig.to_json_file)
