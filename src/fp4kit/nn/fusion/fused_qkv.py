"""The forward pass of an attention whose q, k and v share one launch."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from ...core.tensor import FP4Tensor
from ...ops.functional import linear
from ..aliases import allow_aliases
from ..base import is_plain
from ..linear import FP4Linear, are_alike, can_fuse, scope
from ..overrides import Method, is_watched
from .attention_source import QKV


def is_self_attention(module: torch.nn.Module) -> bool:
    """Excludes cross-attention and shared KV layers, where computing k and v with q would be wasted."""
    causal = getattr(module, "is_causal", None) is True and not getattr(module, "is_kv_shared_layer", False)
    return causal and all(name in module._modules for name in QKV)


def _addresses(weights: Sequence[FP4Tensor]) -> tuple[int, ...]:
    tensors = (tensor for w in weights for tensor in (w.codes, w.scales, w.global_scale))
    return tuple(tensor.data_ptr() for tensor in tensors if type(tensor) is torch.Tensor)


class SharedLaunch:
    """Holds q, k and v during one call of an attention. The first layer to be called computes all three."""

    def __init__(self, layers: list[FP4Linear], weights: FP4Tensor) -> None:
        self.layers, self.weights = layers, weights
        self.input: Any = None
        self.results: list[torch.Tensor | None] = []

    def result(self, layer: FP4Linear, x: torch.Tensor) -> torch.Tensor | None:
        """Returns the layer's result once, or None if the layer must compute it, as for another input."""
        for index, member in enumerate(self.layers):
            if member is layer:
                if self.input is None:
                    self._launch(x)
                if self.input is x:
                    result = self.results[index]
                    self.results[index] = None
                    return result
        return None

    def _launch(self, x: torch.Tensor) -> None:
        first = self.layers[0]
        start = 0
        bias = None if first.bias is None else torch.cat([layer.bias for layer in self.layers])
        tokens, rule = first._prepare_input(x), first.activation_rule
        y = linear(tokens, self.weights, bias, activations=first.activations, activation_rule=rule)
        self.input = x
        for layer in self.layers:
            self.results.append(y.narrow(-1, start, layer.out_features))
            start += layer.out_features


class FusedQKV(torch.nn.Module):
    """Stores q, k and v as consecutive rows of one weight. If a buffer is replaced, they run separately."""

    _unfused: Method  # This `forward` is known not to change its input between q, k and v.
    _norms: tuple[str, ...]  # It calls these children between the projections.
    _fused: FP4Tensor | None = None
    _views: tuple[FP4Tensor, ...] = ()  # These are the three layers' views of the fused weight.
    # The views' addresses reveal an assignment to `.data`, which keeps a tensor's identity.
    _addresses: tuple[int, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layers: list[Any] = [self._modules.get(name) for name in QKV]
        if not self._can_share(layers):
            return super().forward(*args, **kwargs)
        assert self._fused is not None
        outer = scope.launch
        scope.launch = SharedLaunch(layers, self._fused)
        try:
            return super().forward(*args, **kwargs)
        finally:
            scope.launch = outer

    def _can_share(self, layers: list[Any]) -> bool:
        """Returns whether this call may compute q, k and v in one GEMM.

        It may not if a hook or an adapter could change the input in place after that GEMM. Nor may it with
        gradients, since autograd would take a write to one result as a write to all three.
        """
        if torch.is_grad_enabled() or self._unfused.is_replaced() or not can_fuse(layers):
            return False
        for name in self._norms:
            if (norm := self._modules.get(name)) is not None and is_watched(norm):
                return False
        return self._are_fused(layers)

    def _are_fused(self, layers: list[FP4Linear]) -> bool:
        if self._fused is None:
            return False
        for layer, view in zip(layers, self._views, strict=True):
            w = layer.fp4_weight
            is_view = w.codes is view.codes and w.scales is view.scales
            if not is_view or w.global_scale is not view.global_scale:
                return False
            if (layer.bias is None) != (layers[0].bias is None):
                return False
        return torch.compiler.is_compiling() or self._addresses == _addresses(self._views)

    def _fuse_weights(self, *_: Any) -> None:
        """Concatenates the three weights, and makes each layer's buffers views of the result."""
        children = [self._modules.get(name) for name in QKV]
        # The weights stay fused beneath PEFT's adapters, so they share a launch again once those are
        # unloaded.
        layers: list[Any] = [getattr(child, "base_layer", child) for child in children]
        if (alike := are_alike(layers)) and self._are_fused(layers):
            return
        self._fused = None
        self._views = ()
        if not alike:
            return
        weights = [layer.fp4_weight for layer in layers]
        kinds = {
            (w.shape[1], w.device, w.global_scale is None, layer.bias is None)
            for layer, w in zip(layers, weights, strict=True)
        }
        if len(kinds) > 1 or len(set(layers)) < len(layers) or not is_plain(weights[0]):
            return
        rows = [len(w) for w in weights]
        parts = {"codes": [w.codes for w in weights], "scales": [w.scales for w in weights]}
        if weights[0].global_scale is not None:
            parts["global_scale"] = [w.global_scale.expand(len(w)) for w in weights]
        fused = {name: allow_aliases(torch.cat(tensors)) for name, tensors in parts.items()}
        for name, tensor in fused.items():
            for layer, view in zip(layers, tensor.split(rows), strict=True):
                layer._buffers[name] = view.detach()
        self._fused = FP4Tensor(fused["codes"], fused["scales"], weights[0].format, fused.get("global_scale"))
        self._views = tuple(layer.fp4_weight for layer in layers)
        self._addresses = _addresses(self._views)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        self._fuse_weights()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fuses the weights again, since pickle gives each view memory of its own."""
        super().__setstate__(state | {"_fused": None})  # type: ignore[no-untyped-call, unused-ignore]
        self._fuse_weights()
