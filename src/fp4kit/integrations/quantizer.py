"""FP4Config, and the hooks through which `from_pretrained` loads our layers.

transformers builds the model and loads its dense tensors. Before that we put blank FP4 modules in and hide
their tensors from it, and afterwards we read those ourselves, one matrix at a time.
"""

import copy
import functools
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..arguments import check_dtype, check_name
from ..checkpoints.errors import CheckpointError, some_of
from ..checkpoints.matrix import Matrix
from ..checkpoints.reader import Checkpoint
from ..formats import FLOAT_DTYPES, FORMATS, NVFP4
from ..functional import dequantize
from ..models.describing import fp4_modules
from ..models.forms import LinearForm, form_of
from ..models.layers import Layer, LinearLayer, Part, Target
from ..models.recipe import Recipe
from ..nn.fusion import fuse
from .naming import Hiding
from .placement import Placement, is_ignored
from .streaming import quantizing_layers

METHOD = "fp4kit"
# From the dense model on the meta device, and its FP4 layers: what this process is to hold of them.
Divider = Callable[[torch.nn.Module, Mapping[str, Layer]], Mapping[str, Part]]


@register_quantization_config(METHOD)
class FP4Config(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=FP4Config())`.

    An FP4 checkpoint of any producer is loaded as it is stored, and only `activations` applies. Any other is
    quantized as it loads, as by `quantize_model`, whose arguments these are.
    """

    _quantizes = True
    _divider: Divider | None = None

    def __init__(
        self,
        format: str = "nvfp4",
        *,
        rule: str | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        activations: str | None = None,
        share_global_scales: bool = False,
    ) -> None:
        if activations is not None:
            check_name("activations", activations, FORMATS)
        recipe = Recipe.of(format, rule, include, exclude, share_global_scales)
        self.__dict__.update(vars(recipe), activations=activations, quant_method=METHOD)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        options = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(options, *args, **kwargs)


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Any

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
        self._dtype = dtype
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):  # transformers has made meta the default
            checkpoint = _checkpoint(kwargs.get("checkpoint_files"), model.config.name_or_path)
            self._load = _Load(checkpoint, model, self.quantization_config, self._dtype)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return (
            [Hiding(self._load.hidden), *weight_conversions] if hasattr(self, "_load") else weight_conversions
        )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        with torch.device("cpu"), torch.no_grad():
            self._load.finish(model)
        del self._load
        model._weight_conversions = None  # it lacks those of the tensors that we hid
        del model.is_quantized  # which forbids casts that are safe here
        self.quantization_config._divider = None
        if not fp4_modules(model):
            self.remove_quantization_config(model)
        return model

    def is_serializable(self) -> bool:
        logging.get_logger("transformers").warning("To save a whole FP4 model, use fp4kit.save_model.")
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Load:
    """Made before transformers loads anything, and finished after."""

    def __init__(self, checkpoint: Checkpoint, model: Any, config: Any, dtype: torch.dtype) -> None:
        self._checkpoint, self._dtype, self._activations = checkpoint, dtype, config.activations
        placement = Placement(checkpoint, model)
        layers, self._expanded = placement.quantized_layers(), placement.expanded
        if config._quantizes and not checkpoint.matrices:
            recipe = Recipe.of(
                config.format, config.rule, config.include, config.exclude, config.share_global_scales
            )
            layers = quantizing_layers(placement, model, recipe, config.activations)
        self._warn(model, layers)
        parts = {} if config._divider is None else config._divider(model, layers)
        self._layers = {path: layer.part(parts.get(path, Part())) for path, layer in layers.items()}
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

        matrices = [matrix for layer in layers.values() for matrix in layer.matrices()]
        self.hidden = {key for matrix in (*matrices, *checkpoint.matrices.values()) for key in matrix.keys}
        self.hidden |= set(checkpoint.unused)
        ours = set(self._expanded) | {f"{name.rpartition('.')[0]}.bias" for name in self._expanded}
        patterns = set(map(re.escape, ours))
        for path, layer in self._layers.items():
            blank = layer.build(Target(torch.device("meta"), dtype, config.activations))
            model.set_submodule(path, blank)
            for name in blank.state_dict():
                ours.add(f"{path}.{name}")
                exact = isinstance(layer, LinearLayer) and name == "bias"
                patterns.add(re.escape(f"{path}.{name}") if exact else _in_any_layer(f"{path}.{name}"))
        self._ours = ours
        untie(model, layers)
        missing, unexpected = (
            model._keys_to_ignore_on_load_missing,
            model._keys_to_ignore_on_load_unexpected,
        )
        self._ignored = missing, unexpected
        model._keys_to_ignore_on_load_missing = {*(missing or ()), *(f"^{own}$" for own in patterns)}
        model._keys_to_ignore_on_load_unexpected = {*(unexpected or ()), Hiding.NAME}

    def finish(self, model: Any) -> None:
        model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected = self._ignored
        self._check_shapes(model)
        for parameter, matrix in self._expanded.items():
            _expand(model, parameter, matrix, self._dtype)
        for path, layer in self._layers.items():
            blank = model.get_submodule(path)
            devices = {tensor.device for tensor in (*blank.buffers(), *blank.parameters())}
            if len(devices) > 1 or (device := devices.pop()).type == "meta":
                raise ValueError(
                    f"{path} is offloaded, which FP4 layers cannot be; give device_map enough room"
                )
            blank.to("meta")
            filled = layer.build(Target(device, self._dtype, self._activations))
            # The blank stays, for the hooks that accelerate may have put on it.
            for own, source in zip(blank.modules(), filled.modules(), strict=True):
                own._buffers, own._parameters = source._buffers, source._parameters
        self._checkpoint.shards.close()
        fuse(model)

    def _check_shapes(self, model: Any) -> None:
        """transformers does not, when there is a quantizer."""
        for name, tensor in model.state_dict().items():
            if name not in self._ours and tensor.shape != self._shapes.get(name, tensor.shape):
                found, wanted = list(tensor.shape), list(self._shapes[name])
                raise CheckpointError(
                    f"{self._checkpoint.folder}: {name} has shape {found}, but config.json needs {wanted}"
                )

    def _warn(self, model: Any, layers: Mapping[str, Layer]) -> None:
        checkpoint = self._checkpoint
        matrices = [matrix for layer in layers.values() for matrix in layer.matrices()]
        if not any(matrix.is_fp4 for matrix in matrices):
            warnings.warn(f"{checkpoint.folder} has no FP4 layers; quantize_model makes them", stacklevel=2)
        stored = [matrix for matrix in matrices if matrix.format == NVFP4.name and checkpoint.matrices]
        notes: dict[str, Collection[str]] = {
            "does not use these scales, as it quantizes neither the KV cache nor to FP8": checkpoint.unused,
            f"leaves out what {type(model).__name__} does not run": [
                key for key in checkpoint.shards if is_ignored(model, key)
            ],
            "expands these FP4 weights, as their modules are not plain linear layers": [
                matrix.name for matrix in self._expanded.values() if matrix.is_fp4
            ],
            "has no calibrated activation scale for these, and uses its fallback": [
                f"{matrix.name}.input_scale" for matrix in stored if matrix.activation_scale is None
            ]
            * (self._activations == NVFP4.name),
        }
        for note, names in notes.items():
            if names:
                warnings.warn(f"{checkpoint.folder}: fp4kit {note}: {some_of(names)}", stacklevel=2)


def adopt(model: Any, recipe: Recipe, activations: str | None) -> None:
    """After `quantize_model`, so that transformers treats a model as one that we loaded."""
    if isinstance(model, PreTrainedModel):
        untie(model, fp4_modules(model))
        vars(model)["hf_quantizer"] = _Quantizer(FP4Config(**vars(recipe), activations=activations))


def untie(model: Any, paths: Collection[str]) -> None:
    """An FP4 layer has weights of its own, whatever the config says."""
    weights = {f"{path}.weight" for path in paths}
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in weights or source in weights:
            del model.all_tied_weights_keys[target]
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _in_any_layer(name: str) -> str:
    """One pattern for each would take transformers a time that grows with the square of the model."""
    return re.sub(r"\d+", r"\\d+", re.escape(name))


def _checkpoint(files: list[str] | None, origin: str) -> Checkpoint:
    if not files:
        raise ValueError("FP4Config loads a checkpoint's files; for a state_dict, use quantize_model")
    folder = Path(files[0]).parent
    if any(
        ".." in Path(file).relative_to(origin).parts for file in files if Path(file).is_relative_to(origin)
    ) or (Path(origin).is_dir() and not all(Path(file).is_relative_to(origin) for file in files)):
        raise CheckpointError(f"{origin}: its index names a shard outside the folder")
    checkpoint = Checkpoint(folder)
    if strangers := set(map(Path, files)) - set(checkpoint.shards.files):
        raise CheckpointError(
            f"{folder}: {some_of(sorted(map(str, strangers)))} is not one of the model's shards"
        )
    return checkpoint


def _expand(model: Any, parameter: str, matrix: Matrix, dtype: torch.dtype) -> None:
    """In place, as the parameter may be tied to another."""
    module = model.get_submodule(parameter.rpartition(".")[0])
    values = dequantize(matrix.whole()) if matrix.is_fp4 else matrix.whole()
    if module.weight.is_meta:
        raise ValueError(
            f"{parameter} is offloaded, which quantized weights cannot be; give device_map enough room"
        )
    transposed = isinstance(form := form_of(module), LinearForm) and form.transposed
    own_dtype = module.weight.dtype if module.weight.dtype in FLOAT_DTYPES else dtype
    module.weight.data = (values.T if transposed else values).to(module.weight.device, own_dtype).contiguous()
    if matrix.bias is not None:
        module.bias.copy_(matrix.bias())


def _preferring_ours(get_hf_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """transformers lets a checkpoint's own quantization_config overrule the caller's, with no hook."""

    @functools.wraps(get_hf_quantizer)
    def choose(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(quantization_config, FP4Config):
            for holder in config, config.get_text_config(decoder=True):
                vars(holder).pop("quantization_config", None)
            quantization_config = copy.copy(quantization_config)
        return get_hf_quantizer(config, quantization_config, *args, **kwargs)

    return choose


vars(modeling_utils)["get_hf_quantizer"] = _preferring_ours(vars(modeling_utils)["get_hf_quantizer"])
