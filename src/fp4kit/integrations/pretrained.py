"""The public functions on whole models. They import transformers only when they need it."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from ..checkpoints.writer import MAX_SHARD_BYTES
from ..models.calibration.options import Calibration
from ..models.exclusions import transformers_models
from ..models.in_place import replace_layers
from ..models.recipe import Recipe
from ..nn import save_guards
from .accelerate_loading import guard_accelerates_loader
from .calibrator import Calibrator


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
    activation_rule: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Load an FP4 checkpoint as a transformers model whose weights stay in 4 bits.

    It reads the checkpoints of ModelOpt, compressed-tensors, Quark, torchao, AutoRound, MLX and ComfyUI, and
    those of gpt-oss and DeepSeek-V4. What it cannot load correctly raises ValueError, which names the file
    and the tensor.

    Args:
        name_or_path: a folder, or the name of a model on the Hugging Face Hub.
        device: by default the CPU.
        dtype: of the activations and of all that is not FP4. By default the config's, or else the tensors'.
        activations: "nvfp4" or "mxfp4" quantizes the FP4 layers' inputs, NVFP4 with the checkpoint's
            calibrated scales. "fp8" needs no scales, and applies where it is quicker, as in `linear`. By
            default only the weights are quantized, whatever the config says.
        activation_rule: the `rule` of that quantization, as in `quantize`.
        trust_remote_code: run the checkpoint's own model code.
        options: for `from_pretrained`, such as `attn_implementation`, `device_map`, `revision` or `token`.
    """
    from .hf import loading

    return loading.load(
        name_or_path, None, device, dtype, activations, activation_rule, trust_remote_code, **options
    )


def quantize_model(
    model: torch.nn.Module,
    format: str | None = None,
    *,
    rule: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    activations: str | None = None,
    activation_rule: str | None = None,
    share_global_scales: bool = True,
    calibrate: bool | str | os.PathLike[str] | Iterable[Any] | Calibration = False,
) -> torch.nn.Module:
    """Replace a model's linear layers and experts with FP4 ones, in place, and return it.

    Output layers, routers, LoRA adapters and layers with tied weights are kept, unless `include` gives
    their names. So are the layers that servers build dense, such as vision towers and projectors, unless a
    pattern matches only such layers. A model that is itself a linear layer is not changed: use the result.

    Args:
        model: any module, on any device. On the meta device, the result is ready for `load_state_dict`.
        format: by default "nvfp4", or "mxfp4" for gpt-oss, which servers take in no other.
        rule: as in `quantize`, but the default is "mse". With `calibrate`, it is only the fallback.
        include, exclude: shell patterns for modules' names, such as "mlp" or "layers.0.*.q_proj". A pattern
            stands for whole names anywhere in a path, and for all that lies below. By default all is
            included. A pattern in `include` that quantizes nothing is an error.
        activations: "nvfp4" or "mxfp4" makes the layers quantize their inputs too. With `calibrate`,
            "nvfp4" also gives them calibrated scales, which `save_model` stores. "fp8" applies where it is
            quicker, as in `linear`. It needs no calibration, and leaves no trace in a saved checkpoint.
        activation_rule: the `rule` for those inputs.
        share_global_scales: give one NVFP4 global scale to each group of layers that servers fuse, such as
            q, k and v. Without that, vLLM gives wrong results with the saved model.
        calibrate: fit the weights to the inputs that they get, which loses far less than rounding. Pass
            True to let a language model sample its own text, or a `Calibration`, or just its `data`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    recipe = Recipe.of(format, rule, include, exclude, activations, activation_rule, share_global_scales)
    recipe = recipe.for_model(model)
    calibrator = None
    if calibrate is not False:
        if not isinstance(calibrate, Calibration):
            calibrate = Calibration(None if calibrate is True else calibrate)
        calibrator = Calibrator(model, recipe, calibrate)
    if not any(transformers_models(model)):
        return replace_layers(model, recipe.select(model), recipe, {}, calibrator)
    from .hf import key_mapping, quantizer

    stored_names, split_or_fused = key_mapping.linear_layer_names(model)
    replace_layers(model, recipe.select(model, split_or_fused), recipe, stored_names, calibrator)
    quantizer.adopt(model, recipe)
    return model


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
        to: "compressed-tensors", "modelopt", "quark" or "gpt-oss". By default one that vLLM loads and
            that transformers does not misread, which for most models is compressed-tensors.
        tokenizer: one to save beside the model.
        overwrite: replace a folder that holds a checkpoint, with all that is in it.
        shard_bytes: the size of a file. A larger tensor gets one to itself.
    """
    from .hf import saving

    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ValueError(f"shard_bytes must be a positive int, got {shard_bytes!r}")
    saving.save(model, path, to, tokenizer, overwrite, shard_bytes)


def _save_in_place_of(*args: Any, **kwargs: Any) -> Any:
    from .hf import save_pretrained

    return save_pretrained.in_place_of(*args, **kwargs)


save_guards.replacements.update(transformers=_save_in_place_of, sentence_transformers=_save_in_place_of)
guard_accelerates_loader()
