"""What a new checkpoint takes over from the one that it is made of."""

import shutil
import warnings
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from . import dialects, writer
from .errors import some_of
from .folder import CONFIG, inside
from .matrix import Matrix
from .reader import Checkpoint

_WEIGHT_FILES = "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx*", "*.h5", "*.msgpack"
_REWRITTEN = "*.index.json", CONFIG, *dialects.CONFIG_FILES, ".*"
_TEMPLATES = "additional_chat_templates"


def with_matrices(
    checkpoint: Checkpoint, matrices: Sequence[Matrix], dense_linears: Collection[str]
) -> writer.Model:
    """These matrices, and every tensor that they are not made of."""
    shards, taken = checkpoint.shards, {key for matrix in matrices for key in matrix.keys}
    keys = [key for key in checkpoint.tensors if key not in taken]
    dense = {
        key.removesuffix(".weight") for key in keys if key.endswith(".weight") and len(shards[key].shape) == 2
    }
    head = {"lm_head"} - {matrix.name for matrix in matrices}  # a tied one has no tensor
    if checkpoint.unused:
        reason = "as the output declares neither an FP8 KV cache nor FP8 activations for FP4 weights"
        warnings.warn(f"these scales are left out, {reason}: {some_of(checkpoint.unused)}", stacklevel=2)
    tensors = {key: partial(shards.read, key) for key in keys}
    unquantized = dense | head | set(dense_linears)
    has_own_head = any(matrix.name.rpartition(".")[2] == "lm_head" for matrix in matrices)
    # With an encoder, the setting also ties the two embeddings, and makes T5 scale its logits.
    unties = has_own_head and not checkpoint.config.get("is_encoder_decoder")
    config = untied(checkpoint.config) if unties else checkpoint.config
    return writer.Model(config, matrices, tensors, unquantized, checkpoint.declared.mxfp4_activations)


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """Other readers would replace a quantized output layer with the embedding."""
    text = {"text_config": untied(own)} if isinstance(own := config.get("text_config"), dict) else {}
    return config | {"tie_word_embeddings": False} | text


def shard_bytes(checkpoint: Checkpoint) -> int:
    """With a little to spare, so that a converted file stays one file."""
    largest = max(file.stat().st_size for file in checkpoint.shards.files)
    return min(largest + largest // 100, writer.MAX_SHARD_BYTES)


def copy_side_files(checkpoint: Checkpoint, draft: Path) -> None:
    """The tokenizer, chat templates, the licence, and whatever else is neither weights nor their config."""
    source, shards, left_out = checkpoint.folder, set(checkpoint.shards.files), []
    for file in sorted((*source.iterdir(), *source.glob(f"{_TEMPLATES}/*"))):
        name = str(file.relative_to(source))
        if file in shards or name == _TEMPLATES or any(fnmatch(name, own) for own in _REWRITTEN):
            continue
        if not file.is_file() or any(fnmatch(name, pattern) for pattern in _WEIGHT_FILES):
            left_out.append(name)
        else:
            (draft / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(inside(source, name), draft / name)
    if left_out:
        warnings.warn(
            f"other weights and folders in {source} are not copied: {some_of(left_out)}", stacklevel=2
        )
