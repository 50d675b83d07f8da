"""Refuses a PEFT adapter that would lose tensors on FP4 layers, before it changes the model.

PEFT silently skips a targeted parameter that it cannot find, and an FP4 weight is not a parameter. No layer
sees the adapter's config, so no layer can object. Instead, torch's global hook for new child modules tells us
when a PEFT tuner wraps an FP4 model, and only that tuner gets the check. PEFT's classes are not patched.
"""

import contextlib
import copy
import importlib
import re
from collections.abc import Mapping
from typing import Any

import torch

from .experts_base import Experts
from .general_experts import GeneralExperts
from .linear import FP4Linear
from .subclasses import mix_in

_FOR_LINEAR = "Name the layer in target_modules instead of its weight in target_parameters"
_FOR_EXPERTS = (
    "PEFT adapts experts through target_parameters, also for 'all-linear' and for names such as 'down_proj'. "
    "Name only the attention's projections, as in target_modules=['q_proj', 'k_proj', 'v_proj', 'o_proj']"
)
_ALTERNATIVES = (
    "or keep the layer dense with `exclude`, or merge the adapter into the dense model and quantize that"
)


def guard_tuners(model: torch.nn.Module) -> None:
    """Guards the tuners that wrapped the model before it was quantized, as they may add another adapter."""
    for module in model.modules():
        if _is_tuner(module):
            mix_in(_CheckedTuner, module)


class _CheckedTuner(torch.nn.Module):
    def inject_adapter(self, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        configs: Any = self.peft_config
        if (reason := _refusal(model, configs[adapter_name])) is None:
            return super().inject_adapter(model, adapter_name, *args, **kwargs)  # type: ignore[misc]
        # PEFT and transformers have already registered the adapter, which would block a second attempt.
        del configs[adapter_name]
        if not configs and getattr(model, "_hf_peft_config_loaded", False):
            model._hf_peft_config_loaded = False
        raise ValueError(reason)


def _is_tuner(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "inject_adapter")


def _guard_new_tuner(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if child is not None and _is_tuner(parent) and _fp4_layers(child):
        mix_in(_CheckedTuner, parent)


def _fp4_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, FP4Linear | Experts)}


def _refusal(model: Any, config: Any) -> str | None:
    layers = _fp4_layers(model)
    targets = tuple(f".{name}" for name in _target_parameters(model, config, layers))
    copied = tuple(getattr(config, "modules_to_save", None) or ())
    if getattr(config, "peft_type", None) == "LN_TUNING":  # LN tuning trains copies of its targets.
        if isinstance(modules := config.target_modules or (), str):
            modules = [path for path in layers if re.fullmatch(config.target_modules, path)]
        copied += tuple(modules)
    for path, layer in layers.items():
        parts = [part for part in path.split(".") if part != "base_layer"]
        for name in (".".join((*parts, matrix)) for matrix in _dense_parameters(layer)):
            if f".{name}".endswith(targets):
                advice = _FOR_LINEAR if isinstance(layer, FP4Linear) else _FOR_EXPERTS
                return (
                    f"the adapter targets the parameter {name}, which is FP4, so its tensors would be "
                    f"dropped. {advice}, {_ALTERNATIVES}"
                )
        if any(".".join(parts[: depth + 1]).endswith(copied) for depth in range(len(parts))):
            return (
                f"the adapter copies {path} whole, as for modules_to_save, but FP4 weights can be neither "
                f"trained nor loaded from an adapter. Take it out of the adapter, {_ALTERNATIVES}"
            )
    return None


def _dense_parameters(layer: torch.nn.Module) -> list[str]:
    """Returns the names of the parameters that an adapter could target in the dense layer."""
    if isinstance(layer, FP4Linear):
        return ["weight"]
    first = "up_proj" if isinstance(layer, GeneralExperts) and "gate" not in layer.stacks else "gate_up_proj"
    return [first, "down_proj", f"{first}_bias", "down_proj_bias"]


def _target_parameters(model: Any, config: Any, layers: Mapping[str, torch.nn.Module]) -> list[str]:
    """Returns the `target_parameters` that PEFT would use in the dense model.

    PEFT turns some `target_modules` into parameters if experts have them, so the experts get empty stand-ins
    while it converts the config.
    """
    experts = [layer for layer in layers.values() if isinstance(layer, Experts)]
    if experts and hasattr(getattr(model, "config", None), "model_type"):
        config = copy.deepcopy(config)
        with contextlib.ExitStack() as stand_ins, contextlib.suppress(ModuleNotFoundError):
            conversion = importlib.import_module("peft.utils.transformers_weight_conversion")
            for layer in experts:
                for name in _dense_parameters(layer):
                    layer._parameters[name] = torch.nn.Parameter(torch.empty(0))
                    stand_ins.callback(layer._parameters.pop, name)
            conversion.convert_peft_config_for_transformers(config, model=model, conversions=None)
    return list(getattr(config, "target_parameters", None) or ())


torch.nn.modules.module.register_module_module_registration_hook(_guard_new_tuner)
