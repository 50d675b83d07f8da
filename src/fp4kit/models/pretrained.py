"""load_model and save_model. They import transformers only when called."""

import os
from typing import Any

import torch

from ..checkpoints.writer import MAX_SHARD_BYTES


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Load an FP4 checkpoint as a transformers model whose weights stay in 4 bits.

    It reads ModelOpt's, compressed-tensors', Quark's, torchao's and gpt-oss's checkpoints. What it cannot
    load correctly raises ValueError, which names the file and the tensor.

    Args:
        name_or_path: a folder, or the name of a model on the Hugging Face Hub.
        device: by default the CPU.
        dtype: of the activations and of all that is not FP4. By default the config's.
        activations: "nvfp4" or "mxfp4" quantizes the FP4 layers' inputs, NVFP4 with the checkpoint's
            calibrated scales. By default only the weights are FP4, whatever the config says.
        trust_remote_code: run the checkpoint's own model code.
        options: for `from_pretrained`, such as `attn_implementation`, `device_map`, `revision` or `token`.
    """
    from ..integrations import loading

    return loading.load(name_or_path, None, device, dtype, activations, trust_remote_code, **options)


def save_model(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    to: str | None = None,
    tokenizer: Any = None,
    overwrite: bool = False,
    shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Save a transformers model that has FP4 layers as a standard checkpoint, whole or not at all.

    Args:
        path: a folder that is new or empty.
        to: "compressed-tensors", "modelopt", "quark" or "gpt-oss". By default compressed-tensors, except for
            the experts of gpt-oss and Llama 4, which get the format that their own releases have.
        tokenizer: one to save beside the model.
        overwrite: replace a folder that holds a checkpoint, with all that is in it.
        shard_bytes: the size of a file. A larger tensor gets one to itself.
    """
    from ..integrations import saving

    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ValueError(f"shard_bytes must be a positive int, got {shard_bytes!r}")
    saving.save(model, path, to, tokenizer, overwrite, shard_bytes)
