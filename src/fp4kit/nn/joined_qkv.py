"""The forward pass of an attention whose q, k and v share one launch."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from ..functional import linear
from ..tensor import FP4Tensor
from .base import is_plain
from .linear import FP4Linear, are_alike, scope

_QKV = "q_proj", "k_proj", "v_proj"


def is_self_attention(module: torch.nn.Module) -> bool:
    """Others may give k and v another input, or none, and their share of the launch would be wasted."""
    causal = getattr(module, "is_causal", None) is True and not getattr(module, "is_kv_shared_layer", False)
    return causal and all(name in module._modules for name in _QKV)


def _addresses(weights: Sequence[FP4Tensor]) -> tuple[int, ...]:
    tensors = (own for w in weights for own in (w.codes, w.scales, w.global_scale))
    return tuple(own.data_ptr() for own in tensors if type(own) is torch.Tensor)


class SharedLaunch:
    """Lasts for one call of an attention. Whichever of its layers is called first computes for all."""

    def __init__(self, layers: list[FP4Linear], weights: FP4Tensor) -> None:
        self.layers, self.weights = layers, weights
        self.tokens: Any = None
        self.results: list[torch.Tensor | None] = []

    def result(self, layer: FP4Linear, x: torch.Tensor) -> torch.Tensor | None:
        """None unless it is the first time that one of the layers is given the same tensor."""
        for place, member in enumerate(self.layers):
            if member is layer:
                if self.tokens is None:
                    self._launch(x)
                if self.tokens is x:
                    result, self.results[place] = self.results[place], None
                    return result
        return None

    def _launch(self, x: torch.Tensor) -> None:
        first, start = self.layers[0], 0
        bias = None if first.bias is None else torch.cat([layer.bias for layer in self.layers])
        y = linear(first._tokens(x), self.weights, bias, activations=first.activations)
        self.tokens = x
        for layer in self.layers:
            self.results.append(y.narrow(-1, start, layer.out_features))
            start += layer.out_features


class JoinedQKV(torch.nn.Module):
    """The three layers' buffers are consecutive rows of one weight. If one is replaced, they run apart."""

    _joined: FP4Tensor | None = None
    _views: tuple[FP4Tensor, ...] = ()  # what each layer was given
    _addresses: tuple[int, ...] = ()  # of those, as a new `.data` keeps a tensor's identity

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Gradient checkpointing, when compiled, forbids the scope's side effect.
        if (self.training and torch.is_grad_enabled()) or (layers := self._joined_layers()) is None:
            return super().forward(*args, **kwargs)
        assert self._joined is not None
        outer, scope.launch = scope.launch, SharedLaunch(layers, self._joined)
        try:
            return super().forward(*args, **kwargs)
        finally:
            scope.launch = outer

    def _layers(self) -> list[Any]:
        """An adapter of PEFT's calls the layer that it wraps with the same tensor."""
        children: dict[str, Any] = self._modules
        return [children[name]._modules.get("base_layer", children[name]) for name in _QKV]

    def _joined_layers(self) -> list[FP4Linear] | None:
        layers = self._layers()
        if self._joined is None or not are_alike(layers):
            return None
        for layer, view in zip(layers, self._views, strict=True):
            w = layer.fp4_weight
            if (
                w.codes is not view.codes
                or w.scales is not view.scales
                or w.global_scale is not view.global_scale
            ):
                return None
            if (layer.bias is None) != (layers[0].bias is None):
                return None
        return layers if torch.compiler.is_compiling() or self._addresses == _addresses(self._views) else None

    def _join(self, *_: Any) -> None:
        if self._joined_layers() is not None:
            return
        self._joined, self._views = None, ()
        if not are_alike(layers := self._layers()):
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
        joined = {name: torch.cat(tensors) for name, tensors in parts.items()}
        for name, tensor in joined.items():
            for layer, view in zip(layers, tensor.split(rows), strict=True):
                layer._buffers[name] = view.detach()
        self._joined = FP4Tensor(
            joined["codes"], joined["scales"], weights[0].format, joined.get("global_scale")
        )
        self._views = tuple(layer.fp4_weight for layer in layers)
        self._addresses = _addresses(self._views)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        self._join()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """pickle gives each view memory of its own."""
        super().__setstate__(state | {"_joined": None})  # type: ignore[no-untyped-call, unused-ignore]
        self._join()
