"""Lets `load_state_dict` take the tensors of a checkpoint that `save_pretrained` wrote.

That is how Trainer resumes, and how it loads the best model. It only logs the keys that do not fit, so
without this it would go on with weights that it had not loaded.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ...checkpoints import dialects, experts
from ...checkpoints.declared import Declared
from ...checkpoints.files.shards import Shards, TensorInfo
from ...checkpoints.matrix import Matrix
from ...models.export import fp4_layer, fp4_modules
from ...models.layers import Target
from ...nn.save_guards import dequantized_models
from .saving import stored_layers

_DTYPES = {torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e8m0fnu: "F8_E8M0"}
_DTYPES |= {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64"}


class _ShardsInMemory(Shards):
    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        self.folder, self.files, self.metadata, self._state = Path("state_dict"), [], {}, state
        self._tensors = {
            key: TensorInfo(self.folder, _DTYPES.get(own.dtype, str(own.dtype)), tuple(own.shape))
            for key, own in state.items()
        }

    def _mapped(self, key: str, shape: tuple[int, ...] | None) -> torch.Tensor:
        tensor = self._state[key].detach().contiguous()
        return tensor if shape is None else tensor.view(shape)

    def _copy(self, mapped: Callable[[], torch.Tensor]) -> torch.Tensor:
        return mapped().cpu().contiguous()


def accept_stored_states() -> None:
    """Extends transformers' base class, since a hook on a quantized part would miss the model round it."""
    load = PreTrainedModel._load_from_state_dict

    def translating(model: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if fp4_modules(model) or model in dequantized_models:
            _translate(model, state, prefix)
        load(model, state, prefix, *args, **kwargs)

    extended: Any = PreTrainedModel
    extended._load_from_state_dict = translating


def _translate(model: Any, state: dict[str, Any], prefix: str) -> None:
    """Gives the tensors the model's own keys and layouts. torch reports those that fit nowhere."""
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )
    given = {
        key.removeprefix(prefix): tensor
        for key, tensor in state.items()
        if key.startswith(prefix) and isinstance(tensor, torch.Tensor)
    }
    if given.keys() <= own.keys():
        return
    fp4, used = _fp4_tensors(model, given)
    # A dense tensor may be stored transposed under its own key. Only FP4 matrices prove that it is stored.
    rest = {key: tensor for key, tensor in given.items() if key not in used and (fp4 or key not in own)}
    dense, converted = _dense_tensors(model, rest, own)
    for key in used | converted:
        del state[prefix + key]
    for key, tensor in (dense | fp4).items():
        state.setdefault(prefix + key, tensor)


def _fp4_tensors(model: Any, given: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Returns the state of the FP4 modules whose matrices are given, and the keys that it is made from."""
    shards = _ShardsInMemory(given)
    found = (stored for dialect in dialects.WRITABLE.values() for stored in dialect.find(shards))
    interleaved = experts.STACKED_MODELS.get(model.config.model_type, False)
    declared = Declared(model.config.model_type)
    matrices = experts.unfused(
        (matrix for stored in found for matrix in stored.matrices(declared)), interleaved
    )
    by_name = {matrix.name: matrix for matrix in matrices}
    if not by_name:
        return {}, set()
    state: dict[str, torch.Tensor] = {}
    used: set[str] = set()
    modules = fp4_modules(model)
    for path, stored_layer in stored_layers(modules, model)[0].items():
        layer = fp4_layer(path, modules[path])
        chosen = {
            matrix.name: match
            for matrix, stored in zip(layer.matrices(), stored_layer.matrices(), strict=True)
            if (match := by_name.get(stored.name) or by_name.get(matrix.name) or _dense_expert(stored, given))
        }
        if chosen:  # A shard may hold only some of a layer's experts, and the others then keep their values.
            dtype = next((bias.dtype for bias in modules[path].parameters()), torch.float32)
            layer = layer.map(lambda matrix: chosen.get(matrix.name, matrix))  # noqa: B023
            state |= layer.build(Target(torch.device("cpu"), dtype)).state_dict(prefix=f"{path}.")
            used.update(key for matrix in chosen.values() for key in matrix.keys)
    return state, used


def _dense_expert(matrix: Matrix, given: Mapping[str, torch.Tensor]) -> Matrix | None:
    weight, bias = f"{matrix.name}.weight", f"{matrix.name}.bias"
    if matrix.is_fp4 or weight not in given:
        return None
    return replace(
        matrix,
        read=lambda *index: given[weight][index],
        bias=given[bias].detach if bias in given else matrix.bias,
        keys=(weight, bias) if bias in given else (weight,),
    )


def _dense_tensors(
    model: Any, given: Mapping[str, torch.Tensor], own: dict[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Renames and converts tensors as `from_pretrained` does. It also returns the keys that they had."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state: dict[str, torch.Tensor] = {}
    used = set()
    pending: dict[str, Any] = {}
    for key in sorted(given, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters)
        if name not in own:
            continue
        used.add(key)
        if pattern is None:
            state[name] = given[key]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(converter_of[pattern])
            pending[name].add_tensor(name, key, pattern, given[key])
    for name, converter in pending.items():
        for target, tensor in converter.convert(name, model=model, config=model.config).items():
            state[target] = tensor[0] if isinstance(tensor, list) else tensor
    return state, used
