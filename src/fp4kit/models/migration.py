"""Loads the state dicts of release 0.1.0.

By default it quantized more layers, and gpt-oss to NVFP4. It also held each FP8 expert as linear layers.
"""

from dataclasses import replace
from typing import Any

import torch

from ..core.formats import MXFP4, NVFP4
from ..nn.experts import FP4Experts
from ..nn.fusion.fuse import fuse
from . import module_swap
from .export import dense_layer, fp4_layer
from .layers import Layer, Target
from .matching import ExpertsSpec, LinearSpec, layer_spec


def accept_old_states(model: torch.nn.Module, activations: str | None, rule: str | None) -> None:
    """Lets a model that has just been quantized or loaded take such a state."""
    if "_fp4_activations" not in vars(model):
        model.register_load_state_dict_pre_hook(_match_state)  # type: ignore[no-untyped-call, unused-ignore]
    vars(model)["_fp4_activations"] = activations, rule


def stop_accepting_old_states(model: torch.nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop("_fp4_activations", None) is not None:
            module_swap.remove_load_hook(module, _match_state)


def _match_state(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Puts blank FP4 layers where the state has them, before torch loads it into the model's children."""
    layers: dict[str, Layer] = {}
    for path, module in model.named_modules():
        if f"{prefix}{path}.codes" in state and isinstance(spec := layer_spec(module), LinearSpec):
            if (format := _format(state, f"{prefix}{path}.", spec.shape[1])) is not None:
                layers[path] = _with_format(dense_layer(path, module, spec), format)
        elif f"{prefix}{path}.gate_codes" in state and isinstance(module, FP4Experts):
            stored = _format(state, f"{prefix}{path}.gate_", module.gate.shape[-1])
            if (module.gate.format, stored) == (MXFP4.name, NVFP4.name):
                layers[path] = _with_format(fp4_layer(path, module), NVFP4.name)
        elif f"{prefix}{path}.stacks.up.0.weight" in state:
            _stack_experts(state, f"{prefix}{path}.", module)
    for path, layer in layers.items():
        old = model.get_submodule(path)
        device = (*old.buffers(), *old.parameters())[0].device
        dtype = next((p.dtype for p in old.parameters()), getattr(model, "dtype", torch.float32))
        blank = Target(torch.device("meta"), dtype, *model._fp4_activations)
        new = layer.build(blank).to_empty(device=device)
        module_swap.inherit(path, old, new)
        model.set_submodule(path, new)
    if layers:
        fuse(model)


def _stack_experts(state: dict[str, Any], prefix: str, module: torch.nn.Module) -> None:
    """Replaces the linear layers of each expert with the parameters of transformers' experts."""
    if not isinstance(spec := layer_spec(module), ExpertsSpec):
        return
    for name, _ in module.named_parameters(recurse=False):
        kind = "bias" if name.endswith("_bias") else "weight"
        roles = name.partition("_proj")[0].split("_")
        keys = [[f"{prefix}stacks.{role}.{expert}.{kind}" for expert in range(spec.count)] for role in roles]
        if all(key in state for stack in keys for key in stack):
            stacks = [torch.stack([state.pop(key) for key in stack]) for stack in keys]
            joined = torch.stack(stacks, 1 + spec.interleaved).flatten(1, 2)
            state[prefix + name] = joined.mT if spec.transposed and kind == "weight" else joined


def _format(state: dict[str, Any], prefix: str, k: int) -> str | None:
    """Returns the format of stored weights with K inputs, or None if their scales are missing or misfit."""
    scales = state.get(f"{prefix}scales")
    has_global_scale = f"{prefix}global_scale" in state
    format = NVFP4 if has_global_scale else MXFP4
    fits = isinstance(scales, torch.Tensor) and scales.shape[-1:] == (k // format.block,)
    return format.name if fits else None


def _with_format(layer: Layer, format: str) -> Layer:
    return layer.map(lambda matrix: replace(matrix, format=format))
