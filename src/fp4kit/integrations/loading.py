"""What `load_model` does."""

import os
import sys
from typing import Any

import torch
import transformers

from ..arguments import check_dtype
from ..checkpoints import folder
from ..checkpoints.errors import CheckpointError, some_of
from ..checkpoints.reader import Checkpoint
from ..formats import FLOAT_DTYPES
from . import architecture
from .quantizer import Divider, FP4Config

_HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only", "force_download"


def load(
    name_or_path: str | os.PathLike[str],
    divider: Divider | None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    quantization = FP4Config(activations=activations)
    quantization._quantizes, quantization._divider = False, divider
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    if device is not None and "device_map" in options:
        raise ValueError("device must be None with a device_map")
    if device is not None:
        options["device_map"] = {"": torch.empty(0, device=device).device}
    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    # Checked before transformers opens any file that the index names.
    checkpoint = Checkpoint(folder.find(name_or_path, **hub_options))
    if (checkpoint.folder / "adapter_config.json").exists():
        raise CheckpointError(f"{checkpoint.folder} also holds an adapter; keep that in a folder of its own")
    # A bad config is named here, not in the middle of loading.
    architecture.skeleton(checkpoint, trust_remote_code)
    config, kind = architecture.config_and_class(checkpoint, trust_remote_code)
    for name in [name for name in options if hasattr(config, name)]:
        setattr(config, name, options.pop(name))
    model, report = kind.from_pretrained(
        str(checkpoint.folder),
        config=config,
        quantization_config=quantization,
        dtype=dtype or (config.dtype if config.dtype in FLOAT_DTYPES else torch.bfloat16),
        use_safetensors=True,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        # By default, newer versions of transformers fetch kernels from the Hub, or fail without their loader.
        **{"use_kernels": "kernel_config" in options} | options,
    )
    for kind_of_key, problem in (
        ("missing_keys", "lacks"),
        ("unexpected_keys", "has tensors that fit nowhere:"),
    ):
        if keys := sorted(report[kind_of_key]):
            file = checkpoint.shards[keys[0]].file if keys[0] in checkpoint.shards else checkpoint.folder
            raise CheckpointError(f"{file} {problem} {some_of(keys)}")
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    return model


def keep_bars_out_of_logs() -> None:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def tokenizer(name_or_path: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=trust_remote_code)
    except Exception as error:  # its type depends on what is missing
        raise CheckpointError(f"{name_or_path} has no tokenizer that loads: {error}") from error
    if len(loaded) <= len(loaded.all_special_ids):  # with no files, some classes make an empty one
        raise CheckpointError(f"{name_or_path} has no tokenizer")
    return loaded
