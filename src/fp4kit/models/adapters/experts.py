"""Lets PEFT's `ParamWrapper` adapt FP4 experts, with the same tensors and names as on dense ones.

That wrapper looks for a 3-D parameter, and adds its update to the parameter for each call. Here it finds a
stand-in, and passes the update's factors to the experts.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...nn.experts_base import Activation, Experts
from ...nn.general_experts import UnroutedExperts
from ...nn.low_rank import LowRank
from ...nn.subclasses import mix_in


@contextlib.contextmanager
def showing_dense_parameters(model: torch.nn.Module) -> Iterator[None]:
    """Gives the experts their dense parameters, without values, while PEFT looks for its targets."""
    dtype = next((own.dtype for own in model.parameters() if own.is_floating_point()), torch.float32)
    for layer in _experts(model):
        for name in _dense_shapes(layer):
            layer._parameters[name] = torch.nn.Parameter(_stand_in(layer, name, dtype), requires_grad=False)
    try:
        yield
    finally:
        for layer in _experts(model):  # PEFT may have replicated some layers.
            for name in _dense_shapes(layer):
                del layer._parameters[name]
        adopt_wrappers(model)


def adopt_wrappers(model: torch.nn.Module) -> None:
    for module in model.modules():
        wrapper: Any = module
        if "parameter_name" in vars(module) and isinstance(wrapper.get_base_layer(), Experts):
            mix_in(_ExpertsWrapper, module)


class _ExpertsWrapper(torch.nn.Module):
    """It is PEFT's own wrapper again if the experts become dense."""

    def get_param(self: Any) -> Any:
        layer = self.get_base_layer()
        if self.parameter_name in layer._parameters or not isinstance(layer, Experts):
            return super().get_param()  # type: ignore[misc]
        # PEFT casts the factors to this dtype.
        dtype = next((own.dtype for own in self.lora_A.parameters()), torch.float32)
        return _stand_in(layer, self.parameter_name, dtype)

    def forward(self: Any, x: Any, *args: Any, _updates: Sequence[LowRank] = (), **kwargs: Any) -> Any:
        layer = self.get_base_layer()
        if not isinstance(layer, Experts):
            return super().forward(x, *args, **kwargs)
        if kwargs.pop("adapter_names", None):
            raise ValueError("PEFT's LoRA on experts does not support batches with mixed adapters")
        updates = list(_updates)  # Each adapted parameter has a wrapper, and those are nested.
        for name in () if self.disable_adapters or self.merged else self.active_adapters:
            if name in self.lora_A:
                updates += _low_rank(layer, self.parameter_name, *self.get_delta_factors(name))
        return self.base_layer(x, *args, _updates=updates, **kwargs)


def _low_rank(
    layer: Experts, name: str, left: torch.Tensor, right: torch.Tensor, scale: float
) -> list[LowRank]:
    """Converts the update `scale * left @ right` of a dense parameter."""
    is_transposed = getattr(layer, "is_transposed", isinstance(layer, UnroutedExperts))
    a, b = (left.mT * scale, right.mT) if is_transposed else (right * scale, left)
    if name != "gate_up_proj":
        return [LowRank(name.removesuffix("_proj"), a, b)]
    gate, up = b.chunk(2, 1) if getattr(layer, "is_concatenated", True) else (b[:, 0::2], b[:, 1::2])
    return [LowRank("gate", a, gate), LowRank("up", a, up)]


def _experts(model: torch.nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]


def _dense_shapes(layer: Any) -> dict[str, tuple[int, ...]]:
    """Returns the dense weights' shapes in their own order, on which the keys of an adapter depend."""
    if isinstance(layer._activation, Activation):
        return {name: own for name, own in layer._activation.dense_shapes.items() if name.endswith("_proj")}
    # An `FP4Experts` that was built by hand takes the layout of most of transformers' experts.
    count, inner, hidden = layer.gate.shape
    count = getattr(layer, "_total", count)  # A shard holds only some of the experts.
    return {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, *layer.down.shape[1:])}


def _stand_in(layer: Experts, name: str, dtype: torch.dtype) -> torch.Tensor:
    """It holds NaN, so that any code that takes it for the weights cannot give a plausible result."""
    device = (*layer.buffers(), *layer.parameters())[0].device
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(_dense_shapes(layer)[name])
