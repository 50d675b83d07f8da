"""Implements `save_model`, and the steps that `save_pretrained` shares with it."""

import copy
import json
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...checkpoints import card_section, draft_layers, writer
from ...checkpoints.errors import some_of
from ...checkpoints.files import model_card, output
from ...checkpoints.files.json_io import objects
from ...checkpoints.files.shard_list import NAMED_WEIGHTS
from ...checkpoints.writer import LazyTensor
from ...core.formats import MXFP4
from ...models.export import fp4_layer, fp4_modules
from ...models.layers import Layer, LinearLayer
from ...nn.linear import FP4Linear
from ...nn.shards import Shard
from . import hub, remote_code
from .key_mapping import StoredNames
from .review import OutputReview
from .saved_config import note_saved
from .tied_weights import untie


def save(
    model: Any,
    path: str | os.PathLike[str],
    to: str | None,
    tokenizer: Any,
    overwrite: bool,
    shard_bytes: int,
) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; save its state_dict"
        )
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a tokenizer or a processor, got {type(tokenizer).__name__}")
    contents = checked_contents(model)
    with output.new_folder(path, overwrite) as staging:
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        model_card.write(staging, write(model, contents, staging, to, shard_bytes))


def checked_contents(model: Any, state: Mapping[str, Any] | None = None) -> writer.Model:
    """Describes the checkpoint, or raises if it would not load. `state` replaces the model's own state."""
    check_modules(model)
    modules = fp4_modules(model)
    if state is None:
        _check_tensors(state := model.state_dict())
    else:
        _check_tensors(state)
        modules = {path: _with_state(module, state, f"{path}.") for path, module in modules.items()}
    skeleton, own_class = _rebuilt(model)
    # A model keeps the names that it was loaded from, unless its config now has another model type.
    name_source = model if model.config.model_type == skeleton.config.model_type else skeleton
    contents = _contents(model, modules, state, name_source)
    review = OutputReview(skeleton, contents)
    architecture = review.architecture()._replace(own_class=own_class)
    if skeleton is not model:
        untie(skeleton, modules)
        review.check_loadable(f"this {type(model).__name__}")
        _check_rebuilt_whole(state, modules, skeleton)
    elif missing := [name for name in model.state_dict() if name not in state]:
        raise ValueError(f"state_dict lacks {some_of(missing)}")
    config = _config(
        model, type(skeleton).__name__, [*contents.tensors, *(m.name for m in contents.matrices)]
    )
    return replace(contents, config=config, architecture=architecture)


def write(model: Any, contents: writer.Model, staging: Path, to: str | None, shard_bytes: int) -> str:
    """Writes all but the model card, which it returns."""
    note_saved(model, contents.config)
    if model.can_generate():
        file = staging / "generation_config.json"  # transformers refuses one that holds a compile config.
        model.generation_config.to_json_file(file, keys_to_pop=["compile_config"])
    config = remote_code.save(model, contents.config, staging)
    to = writer.write(replace(contents, config=config), staging, to, shard_bytes)
    return hub.model_card_of(model, card_section.of_fp4(contents, to))


def stored_layers(
    modules: Mapping[str, torch.nn.Module], name_source: Any
) -> tuple[dict[str, Layer], list[str]]:
    """Exports FP4 modules under the names that transformers would store the layers of `name_source` under.

    It also lists the layers that transformers would store split or fused, which FP4 layers cannot be.
    """
    names = StoredNames(name_source, [path for path, own in modules.items() if isinstance(own, FP4Linear)])

    def renamed(layer: Layer) -> Layer:
        rename = names.module if isinstance(layer, LinearLayer) else names.expert
        return layer.map(lambda matrix: replace(matrix, name=rename(matrix.name)))

    return {path: renamed(fp4_layer(path, own)) for path, own in modules.items()}, names.split_or_fused


def check_modules(model: Any) -> None:
    for path, module in model.named_modules():
        if "base_layer" in module._modules:
            raise ValueError(f"{path} has an adapter; save that with PEFT, and unload it to save the base")
        if isinstance(module, Shard):
            raise ValueError(f"{path} is only this rank's part of a layer; save the model before sharding it")


def _contents(
    model: Any, modules: Mapping[str, torch.nn.Module], state: Mapping[str, Any], name_source: Any
) -> writer.Model:
    layers, split_or_fused = stored_layers(modules, name_source)
    if split_or_fused:
        reason = f"they expect these layers fused or split as in a dense one: {some_of(split_or_fused)}"
        warnings.warn(f"vLLM and SGLang may not load this checkpoint, as {reason}", stacklevel=5)
    matrices = [matrix for layer in layers.values() for matrix in layer.matrices()]
    for matrix in matrices:
        if matrix.format == MXFP4.name and matrix.activation_scale is not None:
            raise matrix.fault("is MXFP4 with a scale for NVFP4 activations, which no checkpoint holds")

    fp4_keys = _fp4_keys(modules)
    dense = {name: tensor for name, tensor in state.items() if name not in fp4_keys}
    if strays := [name for name in dense if name.rpartition(".")[0] in modules]:
        raise ValueError(f"state_dict has {some_of(strays)}, which FP4 layers have no place for")
    dense = remove_tied_weights_from_state_dict(dense, model)
    dense = dense if split_or_fused else revert_weight_conversion(name_source, dense)
    tensors = {name: LazyTensor(tuple(tensor.shape), tensor.detach) for name, tensor in dense.items()}
    quantizes_to_mxfp4 = any(getattr(module, "activations", None) == "mxfp4" for module in model.modules())
    return writer.Model({}, matrices, tensors, quantizes_to_mxfp4)


def _fp4_keys(modules: Mapping[str, torch.nn.Module]) -> set[str]:
    return {f"{path}.{name}" for path, module in modules.items() for name in module.state_dict()}


def _with_state(module: Any, state: Mapping[str, Any], prefix: str) -> Any:
    """Returns a shallow copy of an FP4 module, or of a part of one, that holds the state's tensors."""

    def given(name: str, own: torch.Tensor) -> torch.Tensor:
        if (tensor := state.get(prefix + name)) is None:
            raise ValueError(f"state_dict lacks {prefix}{name}, and a part of a model cannot be loaded")
        # Fused q, k and v have a global scale for each row, and the same layers unfused have only one.
        fits = tensor.shape == own.shape or (name == "global_scale" and 0 in (tensor.dim(), own.dim()))
        if not fits or (name in module._buffers and tensor.dtype != own.dtype):
            found, wanted = (f"{each.dtype} {list(each.shape)}" for each in (tensor, own))
            raise ValueError(f"state_dict has {prefix}{name} as {found}, but the model has {wanted}")
        if name.endswith("codes") and (own.is_meta or not torch.equal(own, tensor.to(own.device))):
            twin._methods = None
        return tensor  # type: ignore[no-any-return, unused-ignore]

    twin = copy.copy(module)
    for kind in "_buffers", "_parameters":
        tensors = vars(module)[kind].items()
        vars(twin)[kind] = {name: own if own is None else given(name, own) for name, own in tensors}
    children = module._modules.items()
    vars(twin)["_modules"] = {name: _with_state(own, state, f"{prefix}{name}.") for name, own in children}
    return twin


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


def _check_rebuilt_whole(
    state: Collection[str], quantized: Mapping[str, torch.nn.Module], skeleton: Any
) -> None:
    """Refuses tensors that a model built from the config would lack.

    A module that was added beside the model's own is harmless, since the model's `forward` cannot call it.
    """
    rebuilt = skeleton.state_dict().keys()
    modules = dict(skeleton.named_modules(remove_duplicate=False))
    fp4_keys = _fp4_keys(quantized)
    added = [name for name in state if name not in rebuilt and name not in fp4_keys]
    added += [path for path in quantized if path not in modules]
    if lost := [
        name for name in added if name.partition(".")[0] in modules and not draft_layers.has_draft_name(name)
    ]:
        raise ValueError(
            f"the config does not describe {some_of(lost)}, so the model would load without them"
        )


def _check_tensors(state: Mapping[str, Any]) -> None:
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor to be saved, got {type(tensor).__name__}")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to save")
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"{name} is spread over several ranks; gather a full state_dict to save it")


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
                stacklevel=5,
            )
    return config | {"architectures": [class_name], "dtype": str(model.dtype).removeprefix("torch.")}
