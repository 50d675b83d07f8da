"""Implements `save_model`."""

import copy
import json
import os
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...checkpoints import draft_layers, writer
from ...checkpoints.errors import some_of
from ...checkpoints.files import output
from ...checkpoints.files.json_io import objects
from ...checkpoints.files.shard_list import NAMED_WEIGHTS
from ...checkpoints.matrix import Matrix
from ...checkpoints.writer import LazyTensor
from ...core.formats import MXFP4
from ...models.export import fp4_layer, fp4_modules
from ...models.layers import LinearLayer
from ...nn.linear import FP4Linear
from ...nn.shards import Shard
from . import remote_code
from .key_mapping import StoredNames
from .review import OutputReview
from .tied_weights import untie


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
    skeleton, own_class = _rebuilt(model)
    # A model keeps the names that it was loaded from, unless its config now has another model type.
    contents = _contents(model, model if model.config.model_type == skeleton.config.model_type else skeleton)
    review = OutputReview(skeleton, contents)
    architecture = review.architecture()._replace(own_class=own_class)
    if skeleton is not model:
        untie(skeleton, fp4_modules(model))
        review.check_loadable(f"this {type(model).__name__}")
        _check_rebuilt_whole(model, skeleton)
    config = _config(
        model, type(skeleton).__name__, [*contents.tensors, *(m.name for m in contents.matrices)]
    )
    with output.new_folder(path, overwrite) as staging:
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        if model.can_generate():
            model.generation_config.to_json_file(staging / "generation_config.json")
        config = remote_code.save(model, config, staging)
        writer.write(replace(contents, config=config, architecture=architecture), staging, to, shard_bytes)


def _contents(model: Any, name_source: Any) -> writer.Model:
    """Collects the model's tensors, under the names that `save_pretrained` would use for `name_source`."""
    modules = fp4_modules(model)
    names = StoredNames(
        name_source, [path for path, module in modules.items() if isinstance(module, FP4Linear)]
    )
    if names.split_or_fused:
        reason = f"they expect these layers fused or split as in a dense one: {some_of(names.split_or_fused)}"
        warnings.warn(f"vLLM and SGLang may not load this checkpoint, as {reason}", stacklevel=4)
    matrices: list[Matrix] = []
    for path, module in modules.items():
        layer = fp4_layer(path, module)
        rename = names.module if isinstance(layer, LinearLayer) else names.expert
        matrices += (replace(matrix, name=rename(matrix.name)) for matrix in layer.matrices())
    for matrix in matrices:
        if matrix.format == MXFP4.name and matrix.activation_scale is not None:
            raise matrix.fault("is MXFP4 with a scale for NVFP4 activations, which no checkpoint holds")

    fp4_keys = {f"{path}.{name}" for path, module in modules.items() for name in module.state_dict()}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in fp4_keys}
    state = remove_tied_weights_from_state_dict(state, model)
    state = state if names.split_or_fused else revert_weight_conversion(name_source, state)
    tensors = {name: LazyTensor(tuple(tensor.shape), tensor.detach) for name, tensor in state.items()}
    quantizes_to_mxfp4 = any(getattr(module, "activations", None) == "mxfp4" for module in model.modules())
    return writer.Model({}, matrices, tensors, quantizes_to_mxfp4)


def _rebuilt(model: Any) -> tuple[Any, str | None]:
    """Returns the model as readers will build it, and its class's name if only the user has that code."""
    skeleton = _skeleton(remote_code.class_to_load(model), model)
    if type(skeleton) is type(model) or remote_code.computes_alike(model, skeleton):
        return skeleton, None
    try:
        return _skeleton(type(model), model), type(model).__name__
    except TypeError:  # The constructor needs more than a config, so the model itself must serve.
        return model, type(model).__name__


def _skeleton(kind: Any, model: Any) -> Any:
    """Builds the dense model from the config as a reader would, on the meta device."""
    config = copy.deepcopy(model.config)
    config.model_type = config.to_dict()["model_type"]
    with torch.device("meta"):
        return kind(config)


def _check_rebuilt_whole(model: Any, skeleton: Any) -> None:
    """Refuses tensors that a model built from the config would lack.

    A module that was added beside the model's own is harmless, since the model's `forward` cannot call it.
    """
    rebuilt = skeleton.state_dict().keys()
    quantized = fp4_modules(model)
    modules = dict(skeleton.named_modules(remove_duplicate=False))
    inner = tuple(f"{path}." for path in quantized)
    added = [name for name in model.state_dict() if name not in rebuilt and not name.startswith(inner)]
    added += [path for path in quantized if path not in modules]
    if lost := [
        name for name in added if name.partition(".")[0] in modules and not draft_layers.has_draft_name(name)
    ]:
        raise ValueError(
            f"the config does not describe {some_of(lost)}, so the model would load without them"
        )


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


def _config(model: Any, class_name: str, keys: Collection[str]) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.config.to_json_string())
    for holder in objects(config):
        holder.pop("quantization_config", None)
    config.pop(NAMED_WEIGHTS, None)
    if (
        not draft_layers.find_keys(keys, config)
        and (without := draft_layers.removed_from_config(config)) != config
    ):
        config = without
        if model.name_or_path:
            warnings.warn(
                f"{type(model).__name__} holds no draft (MTP) layers, so the saved config declares none. The "
                f"quantize and convert commands keep any that {model.name_or_path} has",
                stacklevel=4,
            )
    return config | {"architectures": [class_name], "dtype": str(model.dtype).removeprefix("torch.")}
