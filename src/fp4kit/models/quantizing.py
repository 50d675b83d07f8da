"""quantize_model."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from ..arguments import check_name
from ..formats import FORMATS
from ..nn.fusion import fuse
from ..nn.linear import FP4Linear
from .describing import dense_layer
from .layers import Target
from .recipe import Recipe

_HOOKS = [name for name in vars(torch.nn.Module()) if name.startswith("_forward_") or "backward_" in name]


def quantize_model(
    model: torch.nn.Module,
    format: str = "nvfp4",
    *,
    rule: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    activations: str | None = None,
    share_global_scales: bool = False,
) -> torch.nn.Module:
    """Replace a model's linear layers and experts with FP4 ones, in place, and return it.

    Output layers, routers, LoRA adapters and layers with tied weights are kept, unless `include` gives their
    names. A model that is itself a linear layer is not changed: use the result.

    Args:
        model: any module, on any device. On the meta device, the result is ready for `load_state_dict`.
        format, rule: as in `quantize`.
        include, exclude: shell patterns for modules' names, such as "mlp" or "layers.0.*.q_proj". A pattern
            stands for whole names anywhere in a path, and for all that lies below. By default all is
            included.
        activations: "nvfp4" or "mxfp4" makes the layers quantize their inputs too.
        share_global_scales: give q, k and v one NVFP4 global scale, and gate and up another, as servers that
            fuse them need.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if activations is not None:
        check_name("activations", activations, FORMATS)
    recipe = Recipe.of(format, rule, include, exclude, share_global_scales)
    forms = recipe.select(model, activations)
    for path in forms:
        if getattr(getattr(model.get_submodule(path), "_hf_hook", None), "offload", False):
            raise ValueError(f"{path} is offloaded, so its weights cannot be read; use `fp4kit quantize`")
    layers, check = recipe.apply(
        {path: dense_layer(path, model.get_submodule(path), form) for path, form in forms.items()}, forms
    )
    check()

    aliases = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        aliases[id(module)].append(path)
    for path in forms:
        old = model.get_submodule(path)
        weight = next(old.parameters())
        dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
        new = layers.pop(path).build(Target(weight.device, dtype, activations)).train(old.training)
        _keep_biases(old, new)
        vars(new).update({name: vars(old)[name] for name in _HOOKS})
        if not path:
            return new
        for alias in aliases[id(old)]:
            model.set_submodule(alias, new)
    fuse(model)
    if "transformers" in sys.modules:
        from ..integrations import quantizer

        quantizer.adopt(model, recipe, activations)
    return model


def _keep_biases(old: Any, new: torch.nn.Module) -> None:
    """A linear layer keeps the very parameter, which may be tied or in an optimizer."""
    if isinstance(new, FP4Linear) and old.bias is not None and old.bias.dtype == new.bias.dtype:
        new.bias = old.bias
        return
    trained = {"down" in name: own.requires_grad for name, own in old.named_parameters() if "bias" in name}
    for name, own in new.named_parameters():
        own.requires_grad_(trained["down" in name])
