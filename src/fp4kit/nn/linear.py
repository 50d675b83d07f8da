"""FP4Linear, the module form of `linear`."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from ..core import validation
from ..core.formats import FLOAT_DTYPES
from ..core.problems import Prologue
from ..core.tensor import FP4Tensor
from ..ops.functional import dequantize, quantize
from .base import FP4Module, autocast
from .dense_view import dense_view
from .overrides import Method, is_watched


class _Scope(threading.local):
    def __init__(self) -> None:
        self.launch: Any = None  # This is a `SharedLaunch` while a fused attention is running.


scope = _Scope()


class FP4Linear(FP4Module, torch.nn.Linear):
    """`linear` as a module, with frozen FP4 weights. Gradients flow to the input and the bias.

    It is an nn.Linear, so libraries that look for those, such as PEFT, find it. Its buffers are `codes`,
    `scales`, `global_scale` and `activation_scale`; casting the module changes none of them.

    Args:
        weight: [N, K], kept as it comes.
        bias: [N]. It becomes the only parameter.
        activations: "nvfp4" or "mxfp4" quantizes the input too, and "fp8" permits FP8, as in `linear`.
        activation_rule: the `rule` of that quantization, as in `quantize`.
        activation_scale: a calibrated global scale for NVFP4 activations, as a float32 scalar. Without one,
            each call takes it from its input.
    """

    _dense_forward = Method(torch.nn.Linear)  # This is the `forward` of the dense class that it replaces.
    _is_fusable = True
    _path = "this layer"

    def __init__(
        self,
        weight: FP4Tensor,
        bias: torch.Tensor | None = None,
        *,
        activations: str | None = None,
        activation_rule: str | None = None,
        activation_scale: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        validation.check_linear_layer(weight, bias, Prologue.of(activations, activation_rule))
        self.out_features, self.in_features = weight.shape
        self.activations, self.activation_rule = activations, activation_rule
        self._dense_dtype = torch.float32 if bias is None else bias.dtype
        self._register_weight("", weight, bias, activation_scale)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        format: str = "nvfp4",
        *,
        rule: str | None = None,
        activations: str | None = None,
        activation_rule: str | None = None,
    ) -> Self:
        """Quantize a layer, which may be on the meta device. The two share their bias."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        weight = quantize(linear.weight, format, rule=rule)
        layer = cls(weight, linear.bias, activations=activations, activation_rule=activation_rule)
        layer._dense_dtype = linear.weight.dtype
        return layer.train(linear.training)

    @property
    def fp4_weight(self) -> FP4Tensor:
        return self._weights("")

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A read-only stand-in for nn.Linear's weight, which is dequantized whenever its values are used."""
        if torch.compiler.is_compiling():
            return dequantize(self.fp4_weight, self._dense_dtype)
        return dense_view(self.fp4_weight, self._dense_dtype)

    def forward(self, input: torch.Tensor | FP4Tensor) -> torch.Tensor:
        if scope.launch is not None and (shared := scope.launch.result(self, input)) is not None:
            return shared  # type: ignore[no-any-return]
        if self._dense_forward.is_replaced():
            return self._run_replaced_forward(input)
        return self._multiply(input)

    def reset_parameters(self) -> None:
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.fp4_weight.format}{self._activations_repr()}"

    def _multiply(self, x: Any) -> torch.Tensor:
        return self._project("", self._prepare_input(x), self.activations)

    def _run_replaced_forward(self, x: Any) -> torch.Tensor:
        """Runs a replacement of nn.Linear's `forward`, which reads dequantized values from `weight`."""
        kind = self._dense_forward.kind
        if self.activations or isinstance(x, FP4Tensor) or not issubclass(kind, torch.nn.Linear):
            raise RuntimeError(
                f"{self._dense_forward} was replaced, but {self._path} is an FP4 layer that cannot run code "
                "for dense operands; use a hook, replace FP4Linear.forward, or keep the layer dense"
            )
        return kind.forward(self, x)

    def _prepare_input(self, x: Any) -> Any:
        """Prepares the input for this layer's matmul, or for a fused op that runs in its place."""
        return autocast(x)

    def _is_calibrated(self) -> bool:
        return self.activations == "nvfp4" and self._buffers["activation_scale"] is not None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Accepts a global scale in either shape: fused q, k and v have one for each row, others a scalar."""
        key = f"{prefix}global_scale"
        current = self._buffers["global_scale"]
        if current is not None and isinstance(given := state_dict.get(key), torch.Tensor):
            if given.shape == () and current.shape == (self.out_features,):
                state_dict[key] = given.expand(current.shape).contiguous()
            elif given.shape == (self.out_features,) and current.shape == ():
                self._buffers["global_scale"] = current.expand(given.shape).clone()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        dtype = fn(self.fp4_weight.codes.new_empty(0, dtype=self._dense_dtype)).dtype
        self._dense_dtype = dtype if dtype in FLOAT_DTYPES else torch.float32
        return super()._apply(fn, recurse)


_FORWARD = FP4Linear.forward


def are_alike(layers: Sequence[Any]) -> bool:
    """Returns whether one GEMM can serve all the layers.

    Calibrated ones each quantize the input differently.
    """
    first = layers[0]
    if not isinstance(first, FP4Linear) or not first._is_fusable:
        return False
    for layer in layers:
        if type(layer) is not type(first) or layer._weight_buffers != first._weight_buffers:
            return False
        if layer.activations != first.activations or layer._is_calibrated():
            return False
        if layer.activation_rule != first.activation_rule:
            return False
    return True


def can_fuse(layers: Sequence[Any]) -> bool:
    """Returns whether the layers are alike, and calling them would do nothing but multiply."""
    if not are_alike(layers) or type(layers[0]).forward is not _FORWARD:
        return False
    for layer in layers:  # noqa: SIM110  (a generator takes longer, and this runs in every step of decoding)
        if is_watched(layer) or layer._dense_forward.is_replaced():
            return False
    return True
