"""The forward pass of a gated MLP that calls `swiglu`."""

from typing import Any

import torch

from ..functional import swiglu
from ..tensor import FP4Tensor
from .base import is_plain
from .linear import are_alike
from .patterns import GatedMLP


class FusedMLP(torch.nn.Module):
    _mlp: GatedMLP
    _activation_type: type | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        mlp = self._mlp
        children: dict[str, Any] = self._modules
        gate, up = children[mlp.gate], children[mlp.up]
        fusable = len(args) == 1 and not kwargs and are_alike((gate, up))
        if fusable and mlp.activation is not None:
            activation = children[mlp.activation]
            fusable = type(activation) is self._activation_type and not _is_watched(activation)
        if not fusable or _is_watched(gate) or _is_watched(up) or gate.out_features != up.out_features:
            return super().forward(*args, **kwargs)
        weights, biases = (gate.fp4_weight, up.fp4_weight), (gate.bias, up.bias)
        if mlp.gate == mlp.up:
            if not is_plain(weights[0]):
                return super().forward(*args)
            weights, biases = _halves(weights[0]), biases if gate.bias is None else gate.bias.chunk(2)
        x = gate._tokens(args[0])
        hidden = swiglu(x, *weights, gate_bias=biases[0], up_bias=biases[1], activations=gate.activations)
        return children[mlp.down](hidden)


def _halves(w: FP4Tensor) -> tuple[FP4Tensor, FP4Tensor]:
    """Indexing would check each view again, which takes longer than the launch."""
    scale = w.global_scale
    scales = (scale, scale) if scale is None or scale.numel() == 1 else scale.chunk(2)
    first, second = (
        FP4Tensor._unchecked(codes, block_scales, w.format, own)
        for codes, block_scales, own in zip(w.codes.chunk(2), w.scales.chunk(2), scales, strict=True)
    )
    return first, second


def _is_watched(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch.nn.modules.module._global_forward_hooks
        or torch.nn.modules.module._global_forward_pre_hooks
    )
