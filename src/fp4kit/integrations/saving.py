"""What `save_model` does."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..checkpoints import output, writer
from ..checkpoints.matrix import Matrix
from ..models.describing import fp4_layer, fp4_modules
from ..models.layers import LinearLayer
from ..nn.linear import FP4Linear
from ..nn.shards import Shard
from .naming import StoredNames


def save(
    model: Any,
    path: str | os.PathLike[str],
    to: str | None,
    tokenizer: Any,
    overwrite: bool,
    shard_bytes: int,
) -> None:
    _check_savable(model)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a tokenizer or a processor, got {type(tokenizer).__name__}")
    modules = fp4_modules(model)
    names = StoredNames(model, [path for path, module in modules.items() if isinstance(module, FP4Linear)])
    matrices: list[Matrix] = []
    for own_path, module in modules.items():
        layer = fp4_layer(own_path, module)
        rename = names.module if isinstance(layer, LinearLayer) else names.expert
        matrices += (replace(matrix, name=rename(matrix.name)) for matrix in layer.matrices())

    ours = {f"{own_path}.{name}" for own_path, module in modules.items() for name in module.state_dict()}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in ours}
    state = remove_tied_weights_from_state_dict(state, model)
    state = state if names.are_the_models else revert_weight_conversion(model, state)
    tensors: dict[str, Callable[[], torch.Tensor]] = {name: tensor.detach for name, tensor in state.items()}
    unquantized = {
        key.removesuffix(".weight")
        for key, own in state.items()
        if key.endswith(".weight") and own.dim() == 2
    }
    quantizes_to_mxfp4 = any(getattr(module, "activations", None) == "mxfp4" for module in model.modules())
    contents = writer.Model(
        _config(model), matrices, tensors, unquantized | dense_linears(model), quantizes_to_mxfp4
    )
    with output.new_folder(path, overwrite) as draft:
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        if model.can_generate():
            model.generation_config.to_json_file(draft / "generation_config.json")
        writer.write(contents, draft, to, shard_bytes)


def dense_linears(model: torch.nn.Module) -> set[str]:
    """compressed-tensors looks for them under their names in the model, where tied ones count too."""
    linears = ((path, own) for path, own in model.named_modules() if isinstance(own, torch.nn.Linear))
    return {path for path, module in linears if not isinstance(module, FP4Linear)}


def _check_savable(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; save its state_dict"
        )
    for path, module in model.named_modules():
        if "base_layer" in module._modules:
            raise ValueError(f"{path} has an adapter; save that with PEFT, and unload it to save the base")
        if isinstance(module, Shard):
            raise ValueError(f"{path} is only this rank's part of a layer; save the model before sharding it")
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to save")


def _config(model: Any) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)
    return config | {
        "architectures": [type(model).__name__],
        "dtype": str(model.dtype).removeprefix("torch."),
    }
