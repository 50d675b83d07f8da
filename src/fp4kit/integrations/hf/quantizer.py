"""FP4Config, and the hooks through which `from_pretrained` loads our layers."""

import copy
import functools
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.dialects import mlx
from ...checkpoints.errors import CheckpointError, some_of
from ...checkpoints.files.folder import WEIGHTS
from ...checkpoints.files.shard_list import NAMED_WEIGHTS
from ...checkpoints.reader import Checkpoint
from ...core.checks import check_dtype
from ...core.formats import FLOAT_DTYPES
from ...models.dequantizing import dequantize_layers
from ...models.exclusions import transformers_models
from ...models.export import fp4_modules
from ...models.layers import Target
from ...models.migration import accept_old_states
from ...models.recipe import Recipe
from ...nn.save_guards import dequantized_models
from .architecture import kept_dtype
from .decoding import mixin
from .key_mapping import HideKeys
from .parameter_count import count_fp4_weights
from .saved_config import protect_stored_configs
from .stored_states import accept_stored_states
from .tied_weights import untie
from .weight_loader import Sharder, WeightLoader

METHOD = "fp4kit"
_OPTIONS = "format", "rule", "include", "exclude", "activations", "activation_rule", "share_global_scales"
# With this attribute, PEFT's `prepare_model_for_kbit_training` treats a model as it does those of GPTQ, HQQ
# and torchao: it turns on gradient checkpointing, and leaves the dtype alone. No other code reads it.
_KBIT_FLAG = "hqq_quantized"
# This holds the checkpoint that `load_model` has already opened, while it calls `from_pretrained`.
being_loaded: ContextVar[Checkpoint | None] = ContextVar("being_loaded", default=None)


@register_quantization_config(METHOD)
class FP4Config(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=FP4Config())`.

    An FP4 checkpoint of any producer is loaded as it is stored, and only `activations` and `activation_rule`
    apply. Any other is quantized as it loads, as by `quantize_model`, whose arguments these are.
    """

    activation_rule: str | None = None  # A config from an older pickle has none of its own.
    _quantizes = True
    _sharder: Sharder | None = None

    def __init__(
        self,
        format: str | None = None,
        *,
        rule: str | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        activations: str | None = None,
        activation_rule: str | None = None,
        share_global_scales: bool = True,
    ) -> None:
        recipe = Recipe.of(format, rule, include, exclude, activations, activation_rule, share_global_scales)
        self.__dict__.update(_options(recipe), quant_method=METHOD)
        self._is_default_format = recipe.is_default_format

    def _recipe(self) -> Recipe:
        recipe = Recipe.of(**{name: getattr(self, name) for name in _OPTIONS})
        return replace(recipe, is_default_format=self._is_default_format)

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
        # Its sharding would give wrong results.
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("transformers cannot share out FP4 layers; use fp4kit.parallel.load_model")
        config = self.quantization_config
        blank = Target(torch.device("meta"), self._dtype, config.activations, config.activation_rule)
        recipe = config._recipe().for_model(model) if config._quantizes else None
        if recipe is not None:
            config.format = recipe.format
        with torch.device("cpu"):  # transformers has made meta the default device.
            checkpoint = _checkpoint(kwargs.get("checkpoint_files"), model.config)
            # transformers goes on to read this list, and of two tensors with one key it takes the later.
            kwargs["checkpoint_files"][:] = map(str, checkpoint.shards.files)
            self._loader = WeightLoader(checkpoint, model, blank, recipe, config._sharder)
        vars(model)["set_use_kernels"] = functools.partial(_use_only_chosen_kernels, model)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        hide_keys = [HideKeys(self._loader.hidden)] if hasattr(self, "_loader") else []
        return [*hide_keys, *weight_conversions]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """Lets a hidden tensor's shape differ, since transformers still loads one whose key the model has."""
        return hasattr(self, "_loader") and param_name in self._loader.loaded_by_us

    def get_quantize_ops(self) -> None:
        return None

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        with torch.device("cpu"), torch.no_grad():
            self._loader.finish(model)
        has_dense_experts = bool(self._loader.dense_experts)
        del self._loader
        model._weight_conversions = None  # The list lacks the conversions of the tensors that we hid.
        del model.is_quantized  # This flag forbids casts, which are safe for FP4 layers.
        config = self.quantization_config
        config._sharder = None
        vars(model)[_KBIT_FLAG] = True
        mixin.install(model)
        if not fp4_modules(model):
            self.remove_quantization_config(model)
        if has_dense_experts or (config._quantizes and fp4_modules(model)):
            accept_old_states(model, config.activations, config.activation_rule)
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """The inherited method defaults to the config's dtype, which is stale after a cast."""
        dequantize_layers(model, dtype)
        self.remove_quantization_config(model)
        if dtype is not None:  # The model could not run if only some of its layers had that dtype.
            _cast(model, dtype)
            for config in model.config, *(getattr(model.config, name) for name in model.config.sub_configs):
                if config is not None:
                    config.dtype = dtype
        return model

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module).pop(_KBIT_FLAG, None)
                vars(module).pop("hf_quantizer", None)
                dequantized_models.add(module)
                mixin.uninstall(module)
                for name in "quantization_config", "_is_quantized":  # T5's stacks have copies of the config.
                    vars(module.config).pop(name, None)

    def is_serializable(self) -> bool:
        """transformers' own `save_pretrained` runs only to save an adapter."""
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def adopt(model: Any, recipe: Recipe) -> None:
    """Makes transformers treat a model from `quantize_model` like one that `load_model` returns."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and (paths := fp4_modules(module)):
            untie(module, paths)
            vars(module)["hf_quantizer"] = _Quantizer(FP4Config(**_options(recipe)))
            vars(module)[_KBIT_FLAG] = True
            mixin.install(module)
    for _, module in transformers_models(model):
        accept_old_states(module, recipe.activations, recipe.activation_rule)


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Casts as loading in that dtype would. `to` would also round RoPE's frequencies and routers' biases."""
    for key, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            tensor.data = tensor.data.to(kept_dtype(model, key, dtype) or dtype)


def _options(recipe: Recipe) -> dict[str, Any]:
    return {name: getattr(recipe, name) for name in _OPTIONS}


def _checkpoint(files: list[str] | None, config: Any) -> Checkpoint:
    if not files:
        raise ValueError("FP4Config loads a checkpoint's files; for a state_dict, use quantize_model")
    opened = being_loaded.get()
    origin = config.name_or_path
    real_files = set(map(os.path.realpath, files))
    if opened is not None and real_files == set(map(os.path.realpath, opened.shards.files)):
        return opened
    for file in map(Path, files):
        if ".." in file.relative_to(origin).parts if file.is_relative_to(origin) else Path(origin).is_dir():
            raise CheckpointError(f"{origin}: its index names a shard outside the folder")
    # The config can name a weights file in a subfolder.
    named = Path(getattr(config, NAMED_WEIGHTS, None) or WEIGHTS)
    folder = Path(files[0]).parents[len(named.parts) - 1 if named.suffix == ".safetensors" else 0]
    checkpoint = Checkpoint(folder)
    if strangers := set(map(Path, files)) - set(checkpoint.shards.files):
        raise CheckpointError(
            f"{folder}: {some_of(sorted(map(str, strangers)))} is not one of the model's shards"
        )
    return checkpoint


def _use_only_chosen_kernels(model: Any, wanted: bool, kernel_config: Any, *args: Any, **kwargs: Any) -> None:
    """Replaces `set_use_kernels` for one call, as the Hub's default kernels expect dense weights."""
    del model.set_use_kernels
    model.set_use_kernels(wanted and kernel_config is not None, kernel_config, *args, **kwargs)


def _prefer_fp4_config(get_hf_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an FP4Config overrule the checkpoint's own quantization_config.

    transformers has no hook for that, and would raise. Calls with any other config are not affected.
    """

    @functools.wraps(get_hf_quantizer)
    def choose(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(quantization_config, FP4Config):
            for holder in config, config.get_text_config(decoder=True):
                vars(holder).pop("quantization_config", None)
            if mlx.is_own(vars(config).get("quantization")):
                del config.quantization
            quantization_config = copy.copy(quantization_config)
        return get_hf_quantizer(config, quantization_config, *args, **kwargs)

    return choose


vars(modeling_utils)["get_hf_quantizer"] = _prefer_fp4_config(vars(modeling_utils)["get_hf_quantizer"])
count_fp4_weights()
accept_stored_states()
protect_stored_configs()
