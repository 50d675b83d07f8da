"""Makes gated MLPs call `swiglu`, and the q, k and v of an attention share one launch.

A module keeps its children, attributes and state, and its class becomes a subclass of what it was. That
checks on each call that fusing is still right, so adapters, hooks and replaced layers simply work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from ..functional import linear, swiglu
from ..tensor import FP4Tensor
from .linear import FP4Linear, scope
from .patterns import GatedMLP, gated_mlp

_QKV = "q_proj", "k_proj", "v_proj"


def fuse(model: torch.nn.Module) -> None:
    """It may be called again, after layers were replaced."""
    for module in model.modules():
        if not any(isinstance(child, FP4Linear) for child in module.children()):
            continue
        kind: type = type(module)
        if _is_self_attention(module):
            if not isinstance(module, _JoinedQKV):
                module.__class__ = _subclass(_JoinedQKV, kind)
                module.register_load_state_dict_post_hook(_JoinedQKV._join)
            module._join()  # type: ignore[operator]
        elif not isinstance(module, FusedMLP) and (mlp := gated_mlp(module)) is not None and mlp.is_silu:
            module.__class__ = _subclass(FusedMLP, kind)
            activation = None if mlp.activation is None else type(module._modules[mlp.activation])
            vars(module).update(_mlp=mlp, _activation_type=activation)


class _Fused(torch.nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find the subclass by its name."""
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call, unused-ignore]


@functools.cache
def _subclass(fusion: type, original: type) -> Any:
    return type(original.__name__, (fusion, original), {"__module__": original.__module__})


def _blank(fusion: type, original: type) -> Any:
    return object.__new__(_subclass(fusion, original))


def _are_alike(layers: Sequence[Any]) -> bool:
    """Whether one op can stand for them all. Calibrated ones each quantize the input in their own way."""
    first = layers[0]
    if not isinstance(first, FP4Linear) or type(first).forward is not FP4Linear.forward:
        return False
    for layer in layers:
        if type(layer) is not type(first) or layer._packings != first._packings:
            return False
        if layer.activations != first.activations or layer._is_calibrated():
            return False
    return True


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


class FusedMLP(_Fused):
    _mlp: GatedMLP
    _activation_type: type | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        mlp = self._mlp
        children: dict[str, Any] = self._modules
        gate, up = children[mlp.gate], children[mlp.up]
        fusable = len(args) == 1 and not kwargs and _are_alike((gate, up))
        if fusable and mlp.activation is not None:
            activation = children[mlp.activation]
            fusable = type(activation) is self._activation_type and not _is_watched(activation)
        if not fusable or _is_watched(gate) or _is_watched(up) or gate.out_features != up.out_features:
            return super().forward(*args, **kwargs)
        weights, biases = (gate.fp4_weight, up.fp4_weight), (gate.bias, up.bias)
        if mlp.gate == mlp.up:
            if not _is_plain(weights[0]):
                return super().forward(*args)
            weights, biases = _halves(weights[0]), biases if gate.bias is None else gate.bias.chunk(2)
        x = gate._tokens(args[0])
        hidden = swiglu(x, *weights, gate_bias=biases[0], up_bias=biases[1], activations=gate.activations)
        return children[mlp.down](hidden)


def _is_plain(w: FP4Tensor) -> bool:
    return w.scale_layout == w.code_layout == "plain"


def _halves(w: FP4Tensor) -> tuple[FP4Tensor, FP4Tensor]:
    """Indexing would check each view again, which takes longer than the launch."""
    scale = w.global_scale
    scales = (scale, scale) if scale is None or scale.numel() == 1 else scale.chunk(2)
    first, second = (
        FP4Tensor._unchecked(codes, block_scales, w.format, own)
        for codes, block_scales, own in zip(w.codes.chunk(2), w.scales.chunk(2), scales, strict=True)
    )
    return first, second


def _is_self_attention(module: torch.nn.Module) -> bool:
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


class _JoinedQKV(_Fused):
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
        if self._joined is None or not _are_alike(layers):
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
        if not _are_alike(layers := self._layers()):
            return
        weights = [layer.fp4_weight for layer in layers]
        kinds = {
            (w.shape[1], w.device, w.global_scale is None, layer.bias is None)
            for layer, w in zip(layers, weights, strict=True)
        }
        if len(kinds) > 1 or len(set(layers)) < len(layers) or not _is_plain(weights[0]):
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
