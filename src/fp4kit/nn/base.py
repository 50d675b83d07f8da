"""The base class of the FP4 modules, which holds their weights and multiplies by them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from ..core.checks import check_device, check_tensor
from ..core.formats import CODE_DTYPES, FORMATS
from ..core.tensor import FP4Tensor
from ..core.torch_internals import is_any_autocast_enabled
from ..ops import unfused_moe
from ..ops.functional import grouped_linear, linear, quantize
from .aliases import with_own_storage
from .save_guards import guard_saving


class _WeightBuffers(NamedTuple):
    """The names of one weight's buffers, with its format and layouts."""

    codes: str
    scales: str
    global_scale: str
    format: str
    scale_layout: str
    code_layout: str


class FP4Module(torch.nn.Module):
    """Holds weights and scales as buffers, which move between devices but ignore casts.

    Biases are ordinary parameters.
    """

    _is_hf_initialized = True  # transformers would otherwise try to give it random weights.
    activation_rule: str | None = None  # A module from an older pickle has none of its own.
    _methods: frozenset[str] | None = None  # These say how the codes were chosen, if that is known.

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)  # nn.Linear's constructor would allocate a dense weight.
        self._weight_buffers: dict[str, _WeightBuffers] = {}
        guard_saving()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call, unused-ignore]
        guard_saving()

    def _register_weight(
        self, prefix: str, w: FP4Tensor, bias: torch.Tensor | None, activation_scale: torch.Tensor | None
    ) -> None:
        if activation_scale is not None:
            _check_activation_scale(f"{prefix}activation_scale", activation_scale, w)

        def name(layout: str, part: str) -> str:
            """Puts the layout in the buffer's name, so that a state in another layout fails to load."""
            return prefix + (part if layout == "plain" else f"{layout}_{part}")

        names = name(w.code_layout, "codes"), name(w.scale_layout, "scales"), f"{prefix}global_scale"
        self._weight_buffers[prefix] = _WeightBuffers(*names, w.format, w.scale_layout, w.code_layout)
        tensors = w.codes.view(torch.uint8), w.scales.view(torch.uint8), w.global_scale, activation_scale
        for buffer, tensor in zip((*names, f"{prefix}activation_scale"), tensors, strict=True):
            self.register_buffer(buffer, None if tensor is None else self._unaliased(tensor).detach())
        if bias is not None and not isinstance(bias := self._unaliased(bias), torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach())
        self.register_parameter(f"{prefix}bias", bias)

    def _unaliased(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies a tensor that the module already holds, so that two keys of a state never share memory."""
        held = map(_address, (*self.buffers(), *self.parameters()))
        return tensor.detach().clone() if _address(tensor) in held else tensor

    def _weights(self, prefix: str) -> FP4Tensor:
        codes, scales, global_scale, format, scale_layout, code_layout = self._weight_buffers[prefix]
        buffers: dict[str, Any] = self._buffers
        return FP4Tensor._unchecked(
            buffers[codes], buffers[scales], format, buffers[global_scale], scale_layout, code_layout
        )

    def _project(
        self,
        prefix: str,
        x: torch.Tensor | FP4Tensor,
        activations: str | None,
        offsets: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        biased: bool = True,
        common_scale: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Calls `linear`, or `grouped_linear` if there are offsets, with the weight of that prefix.

        NVFP4 activations use the calibrated global scale if there is one. Otherwise, a rank that holds only a
        part of the input passes `common_scale`, which computes the scale of the whole input.
        """
        w = self._weights(prefix)
        bias = getattr(self, f"{prefix}bias") if biased else None
        if isinstance(x, FP4Tensor):
            return _multiply(x, w, offsets, bias, out_dtype)
        rule = self.activation_rule if activations else None
        scale = self._buffers[f"{prefix}activation_scale"] if activations == "nvfp4" else None
        if scale is None:
            if activations != "nvfp4" or common_scale is None:
                return _multiply(x, w, offsets, bias, out_dtype, activations, rule)
            scale = common_scale(x)
        elif offsets is not None:
            scale = scale[unfused_moe.group_of_each(x.shape[0], offsets).clamp(max=len(w) - 1)]
        q = quantize(x, "nvfp4", rule=rule, global_scale=scale)
        y = _multiply(q, w, offsets, bias, out_dtype or x.dtype)
        if x.requires_grad and torch.is_grad_enabled():
            # This adds zeros, which carry the gradient past the quantization (a straight-through estimator).
            y = y + _multiply(x - x.detach(), w, offsets, None, out_dtype)
        return y

    def _activations_repr(self) -> str:
        options = {"activations": self.activations, "activation_rule": self.activation_rule}
        return "".join(f", {name}={value}" for name, value in options.items() if value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call, unused-ignore]
        for name in () if keep_vars else self._buffers:
            if prefix + name in destination:
                destination[prefix + name] = with_own_storage(destination[prefix + name])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Views float8 scales as bytes first, since torch would convert them by value."""
        for buffers in self._weight_buffers.values():
            for key, dtypes in (
                (prefix + buffers.codes, CODE_DTYPES),
                (prefix + buffers.scales, (FORMATS[buffers.format].scale_dtype, torch.uint8)),
            ):
                if key in state_dict:
                    check_tensor(key, state_dict[key], dtypes)
                    state_dict[key] = state_dict[key].view(torch.uint8)
        for name, buffers in self._weight_buffers.items():
            if (key := prefix + buffers.scales) in state_dict:
                state_dict[key] = self._weights(name)._padded_like_own(state_dict[key])
            if self._methods and (codes := state_dict.get(prefix + buffers.codes)) is not None:
                own = self._weights(name).codes
                if own.is_meta or codes.is_meta or not torch.equal(own, codes.to(own.device)):
                    self._methods = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        buffers = set(map(id, self._buffers.values()))

        def uncast(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in buffers:
                return fn(tensor)
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

        super()._apply(uncast, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        return self


def autocast(x: Any) -> Any:
    """Casts the input as autocast does for torch's own matmuls."""
    if isinstance(x, torch.Tensor) and is_any_autocast_enabled() and x.is_floating_point():
        kind = x.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


def is_plain(w: FP4Tensor) -> bool:
    return w.scale_layout == w.code_layout == "plain"


def _multiply(
    x: torch.Tensor | FP4Tensor,
    w: FP4Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None = None,
    rule: str | None = None,
) -> torch.Tensor:
    if offsets is None:
        return linear(x, w, bias, activations=activations, activation_rule=rule, out_dtype=out_dtype)
    return grouped_linear(
        x, w, offsets, bias, activations=activations, activation_rule=rule, out_dtype=out_dtype
    )


def _check_activation_scale(argument: str, scale: torch.Tensor, w: FP4Tensor) -> None:
    check_tensor(argument, scale, (torch.float32,))
    check_device(argument, scale.device, "the weights", w.device)
    if scale.shape != w.shape[:-2]:
        raise ValueError(
            f"{argument} must have shape {tuple(w.shape[:-2])}, one for each matrix, got {tuple(scale.shape)}"
        )


def _address(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, int]:
    return tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
