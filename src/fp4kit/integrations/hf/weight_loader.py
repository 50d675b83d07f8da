"""Puts a checkpoint's FP4 layers into the model that `from_pretrained` is making.

transformers builds the model and loads its dense tensors. Before that we put blank FP4 modules in and hide
their tensors from it, and afterwards we read those ourselves, one matrix at a time.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ...checkpoints.errors import some_of
from ...checkpoints.matrix import ALL, Matrix
from ...checkpoints.reader import Checkpoint
from ...core.formats import FLOAT_DTYPES, NVFP4
from ...models.dequantizing import experts_tensor
from ...models.layers import ExpertsLayer, Layer, LinearLayer, Part, Target
from ...models.matching import ExpertsSpec, is_transposed_linear, layer_spec
from ...models.module_swap import inherit
from ...models.recipe import Recipe
from ...nn.fusion.fuse import fuse
from .architecture import kept_dtype
from .key_mapping import HideKeys
from .placement import Placement
from .quantize_checkpoint import lazily_quantized_layers
from .tied_weights import untie

# A sharder takes the dense model on the meta device and its FP4 layers, and returns this rank's part of each.
Sharder = Callable[[torch.nn.Module, Mapping[str, Layer]], Mapping[str, Part]]
# Weights are expanded through float32, so a large table is taken in steps of this many.
_EXPANDED_AT_ONCE = 1 << 24


class WeightLoader:
    """Is created before transformers loads anything, and finished afterwards.

    A recipe applies only to a checkpoint without FP4 weights, which is then quantized as it loads.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        blank: Target,
        recipe: Recipe | None,
        sharder: Sharder | None,
    ) -> None:
        self._checkpoint = checkpoint
        self._blank = blank
        placement = self._placement = Placement(checkpoint, model)
        layers = placement.quantized_layers()
        self._expanded = placement.expanded
        if recipe is not None and not checkpoint.has_fp4:
            layers |= lazily_quantized_layers(placement, model, recipe)
            for path in layers:
                self._expanded.pop(f"{path}.weight", None)
        matrices = [matrix for layer in layers.values() for matrix in layer.matrices()]
        left_out = placement.left_out()
        self._warn(model, matrices, left_out)
        self.hidden = {key for matrix in (*matrices, *checkpoint.matrices.values()) for key in matrix.keys}
        self.hidden |= {*left_out, *placement.unused, *checkpoint.redundant, *checkpoint.shards.superseded}

        parts = {} if sharder is None else sharder(model, layers)
        self._layers = {path: layer.part(parts.get(path, Part())) for path, layer in layers.items()}
        # Experts with no FP4 weights stay transformers' own module, unless the ranks share them out.
        self.dense_experts = {
            path: layer
            for path, layer in layers.items()
            if isinstance(layer, ExpertsLayer)
            and path not in parts
            and not any(matrix.is_fp4 for matrix in layer.matrices())
        }
        untie(model, {*layers, *placement.expanded_tied_modules()})
        for path, layer in self._layers.items():
            if path not in self.dense_experts:
                new = layer.build(self._target(model, path))
                inherit(path, model.get_submodule(path), new)
                model.set_submodule(path, new)
            # transformers, and some MoE blocks, would try to initialize the experts' dense weights.
            if not isinstance(layer, LinearLayer):
                model.get_submodule(path)._is_hf_initialized = True
                model.get_submodule(path.rpartition(".")[0])._is_hf_initialized = True
        self.loaded_by_us = self._loaded_names(model)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        placement.check_floats(dense := self._dense_parameters(model))
        if recipe is None:  # `load_model` refuses a wrong config before its sizes are allocated.
            self._check_shapes(placement.stored_shapes())
            placement.check_present(dense)
        self._ignored = model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected
        missing, unexpected = self._ignored
        model._keys_to_ignore_on_load_missing = {
            *(missing or ()),
            *_patterns(self.loaded_by_us, self._shapes),
        }
        model._keys_to_ignore_on_load_unexpected = {*(unexpected or ()), HideKeys.NAME}

    def finish(self, model: Any) -> None:
        model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected = self._ignored
        # With a quantizer, transformers 5.17 checks no shapes.
        state = model.state_dict()
        tied = model.all_tied_weights_keys
        self._check_shapes({name: tensor.shape for name, tensor in state.items() if name not in tied})
        for parameter, matrix in self._expanded.items():
            _expand(model, parameter, matrix, self._blank.dtype)
        if any(source in self._expanded for source in model.all_tied_weights_keys.values()):
            model.tie_weights()  # transformers does not tie to a weight that it has not loaded.
        for path, layer in self._layers.items():
            blank = model.get_submodule(path)
            devices = {tensor.device for tensor in (*blank.buffers(), *blank.parameters())}
            if _is_offloaded(model, path) or len(devices) > 1 or (device := devices.pop()).type == "meta":
                raise ValueError(
                    f"{path} is offloaded, which FP4 layers cannot be; give device_map enough room"
                )
            if path in self.dense_experts:
                _fill_experts(blank, self.dense_experts[path])
                continue
            blank.to("meta")
            filled = layer.build(self._target(model, path)._replace(device=device))
            # The blank module stays in the model, since accelerate may have put hooks on it.
            for name, source in filled.named_modules():
                target = blank.get_submodule(name)
                target._buffers, target._parameters = source._buffers, source._parameters
        self._checkpoint.shards.close()
        fuse(model)

    def _target(self, model: Any, path: str) -> Target:
        """Keeps some layers in float32, such as the last of each T5 block, whose results overflow float16."""
        kept = kept_dtype(model, f"{path}.weight", self._blank.dtype)
        return self._blank if kept is None else self._blank._replace(dtype=kept)

    def _loaded_names(self, model: Any) -> set[str]:
        """Returns the keys of the model's state that this loader fills."""
        names = {*self._expanded, *(f"{name.rpartition('.')[0]}.bias" for name in self._expanded)}
        names |= {target for target, source in model.all_tied_weights_keys.items() if source in names}
        return names.union(
            *(model.get_submodule(path).state_dict(prefix=f"{path}.") for path in self._layers)
        )

    def _dense_parameters(self, model: Any) -> dict[str, torch.Tensor]:
        skipped = self.loaded_by_us | model.all_tied_weights_keys.keys()
        return {name: tensor for name, tensor in model.named_parameters() if name not in skipped}

    def _check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        for name, found in shapes.items():
            if name not in self.loaded_by_us and list(found) != list(wanted := self._shapes.get(name, found)):
                raise self._placement.wrong_shape(name, found, wanted)

    def _warn(self, model: Any, matrices: Collection[Matrix], left_out: Collection[str]) -> None:
        checkpoint = self._checkpoint
        unused = self._placement.unused
        if not any(matrix.is_fp4 for matrix in matrices):
            warnings.warn(f"{checkpoint.folder} has no FP4 layers; quantize_model makes them", stacklevel=2)
        notes: dict[str, Collection[str]] = {
            "does not use these scales, as it quantizes neither the KV cache nor to FP8": unused,
            f"leaves out what {type(model).__name__} does not run": left_out,
            "expands these FP4 weights, as their modules are not plain linear layers": [
                matrix.name for matrix in self._expanded.values() if matrix.is_fp4
            ],
        }
        if checkpoint.has_fp4 and self._blank.activations == NVFP4.name:
            notes["has no calibrated activation scale for these, and uses its fallback"] = [
                f"{matrix.name}.input_scale"
                for matrix in matrices
                if matrix.format == NVFP4.name and matrix.activation_scale is None
            ]
        for note, names in notes.items():
            if names:
                warnings.warn(f"{checkpoint.folder}: fp4kit {note}: {some_of(names)}", stacklevel=2)


def _is_offloaded(model: Any, path: str) -> bool:
    """Returns whether the layer is on disk, or on the CPU while other layers are on an accelerator."""
    places = {name: str(place) for name, place in getattr(model, "hf_device_map", {}).items()}
    stores = {"disk", "cpu"} if set(places.values()) - {"disk", "cpu"} else {"disk"}
    return any(not name or f"{path}.".startswith(f"{name}.") for name in places if places[name] in stores)


def _patterns(loaded_by_us: Collection[str], names: Collection[str]) -> set[str]:
    """Returns regular expressions that match exactly the names that we load.

    One expression covers a name in all layers. With one for each name, loading would take quadratic time.
    """

    def in_any_layer(name: str) -> str:
        return re.sub(r"\d+", r"\\d+", re.escape(name))

    exceptions = defaultdict(list)
    for name in names:
        if name not in loaded_by_us:
            exceptions[in_any_layer(name)].append(re.escape(name))
    return {
        f"^(?!(?:{'|'.join(exceptions[pattern])})$){pattern}$"
        for pattern in set(map(in_any_layer, loaded_by_us))
    }


def _fill_experts(module: torch.nn.Module, layer: ExpertsLayer) -> None:
    spec = layer_spec(module)
    assert isinstance(spec, ExpertsSpec)
    for name, parameter in module.named_parameters(recurse=False):
        parameter.copy_(experts_tensor(layer, name, parameter.dtype, spec.transposed, spec.interleaved))


def _expand(model: Any, parameter: str, matrix: Matrix, dtype: torch.dtype) -> None:
    """Dequantizes a matrix into the existing parameter, which may be tied to another."""
    module = model.get_submodule(parameter.rpartition(".")[0])
    if module.weight.is_meta:
        raise ValueError(
            f"{parameter} is offloaded, which quantized weights cannot be; give device_map enough room"
        )
    own_dtype = module.weight.dtype if module.weight.dtype in FLOAT_DTYPES else dtype
    transposed = is_transposed_linear(module)
    n, k = matrix.shape
    weight = torch.empty((k, n) if transposed else (n, k), dtype=own_dtype, device=module.weight.device)
    module.weight.data = weight
    step = max(_EXPANDED_AT_ONCE // k, 1)
    for rows in (slice(start, start + step) for start in range(0, n, step)):
        (weight.T if transposed else weight)[rows] = matrix.expanded().read(rows, ALL)
    if matrix.bias is not None:
        module.bias.copy_(matrix.bias())
