"""Replaces the dense layers of a model in memory with FP4 ones."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from ..arguments import check_dtype
from ..formats import FLOAT_DTYPES
from ..nn.fusion import fuse
from ..nn.linear import FP4Linear
from .describing import dense_layer
from .forms import Form
from .layers import Target
from .quantizing import Magnitudes, quantized
from .recipe import Recipe

_DTYPES = *FLOAT_DTYPES, torch.float64
_HOOKS = [name for name in vars(torch.nn.Module()) if name.startswith("_forward_") or "backward_" in name]


def replace_layers(model: torch.nn.Module, forms: Mapping[str, Form], recipe: Recipe) -> torch.nn.Module:
    """Returns the model, or its replacement if it is itself one of those layers."""
    for path in forms:
        _check_readable(path, model.get_submodule(path))
    layers = {path: dense_layer(path, model.get_submodule(path), form) for path, form in forms.items()}
    magnitudes = Magnitudes(layers, forms, recipe.share_global_scales)
    magnitudes.measure_all()  # bad weights raise before anything has changed

    aliases = _paths_by_id(model)
    for path in forms:
        old = model.get_submodule(path)
        weight = next(old.parameters())
        dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
        target = Target(weight.device, dtype, recipe.activations)
        new = quantized(layers.pop(path), recipe, magnitudes).build(target).train(old.training)
        _keep_biases(old, new)
        vars(new).update({name: vars(old)[name] for name in _HOOKS})
        if not path:
            return new
        for alias in aliases[id(old)]:
            model.set_submodule(alias, new)
    fuse(model)
    return model


def _check_readable(path: str, module: torch.nn.Module) -> None:
    check_dtype(f"the weights of {path or 'model'}", next(module.parameters()).dtype, _DTYPES)
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        raise ValueError(f"{path} is offloaded, so its weights cannot be read; use `fp4kit quantize`")


def _paths_by_id(model: torch.nn.Module) -> dict[int, list[str]]:
    """Not by the modules themselves, which would keep the dense ones alive."""
    paths = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        paths[id(module)].append(path)
    return paths


def _keep_biases(old: Any, new: torch.nn.Module) -> None:
    """A linear layer keeps the very parameter, which may be tied or in an optimizer."""
    if isinstance(new, FP4Linear) and old.bias is not None and old.bias.dtype == new.bias.dtype:
        new.bias = old.bias
        return
    trained = {"down" in name: own.requires_grad for name, own in old.named_parameters() if "bias" in name}
    for name, own in new.named_parameters():
        own.requires_grad_(trained["down" in name])
