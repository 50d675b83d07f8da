"""Keeps `model.config.save_pretrained` from spoiling the FP4 checkpoint in a folder.

Training scripts often write the config again after they have saved the model. But only the stored config
says how the weights beside it are stored, and the one in memory does not. transformers has no hook for this.
"""

import copy
import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ...checkpoints.files import folder
from ...checkpoints.files.json_io import objects
from ...checkpoints.files.shard_list import NAMED_WEIGHTS
from ...checkpoints.reader import holds_fp4

# A config cannot be hashed, so the keys are ids.
_of_fp4_models = weakref.WeakValueDictionary[int, PreTrainedConfig]()


def protect_checkpoints_from(config: PreTrainedConfig) -> None:
    """Takes the config of an FP4 model. Other configs are written as usual."""
    _of_fp4_models[id(config)] = config


def _keep_stored_format(to_json_file: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(to_json_file)
    def write(config: Any, json_file_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        file = Path(json_file_path)
        if id(config) in _of_fp4_models and file.name == folder.CONFIG and holds_fp4(file.parent):
            stored = folder.read_json(file.parent, file.name)
            config = copy.copy(config)
            for name in "quantization_config", NAMED_WEIGHTS:
                vars(config).pop(name, None)
                if holder := next((node for node in objects(stored) if node.get(name)), None):
                    vars(config)[name] = holder[name]
        to_json_file(config, json_file_path, *args, **kwargs)

    return write


_extended: Any = PreTrainedConfig
_extended.to_json_file = _keep_stored_format(PreTrainedConfig.to_json_file)
