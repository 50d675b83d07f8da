"""Modules that hold FP4 weights."""

from collections.abc import Callable
from typing import Any, Self

import torch

from . import validation
from .arguments import check_tensor
from .formats import CODE_DTYPES, FORMATS
from .functional import moe
from .tensor import FP4Tensor

_PROJECTIONS = "gate", "up", "down"


class FP4Experts(torch.nn.Module):
    """The experts of a mixture-of-experts layer, without its router. The arguments are those of `moe`.

    The tensors are kept as they come, as buffers: `gate_codes`, `gate_scales`, `gate_global_scale`,
    `gate_bias`, and the same for `up` and `down`. Casting the module changes only the biases. A shuffled
    layout is part of the name, as in `gate_cublas_scales`, so that no other layout's state loads silently.
    """

    def __init__(
        self,
        gate: FP4Tensor,
        up: FP4Tensor,
        down: FP4Tensor,
        *,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        gating: str = "swiglu",
        swiglu_alpha: float | None = None,
        swiglu_limit: float | None = None,
        activations: str | None = None,
    ) -> None:
        super().__init__()
        biases = gate_bias, up_bias, down_bias
        validation.check_experts(gate, up, down, *biases, activations)
        validation.gating_of(gating, swiglu_alpha, swiglu_limit)
        self.gating, self.swiglu_alpha, self.swiglu_limit = gating, swiglu_alpha, swiglu_limit
        self.activations = activations
        self._packings = {}
        for name, w, bias in zip(_PROJECTIONS, (gate, up, down), biases, strict=True):
            self._packings[name] = w.format, w.scale_layout, w.code_layout
            self._hold(_key(name, w.code_layout, "codes"), w.codes.view(torch.uint8))
            self._hold(_key(name, w.scale_layout, "scales"), w.scales.view(torch.uint8))
            self._hold(f"{name}_global_scale", w.global_scale)
            self._hold(f"{name}_bias", bias)

    @property
    def gate(self) -> FP4Tensor:
        return self._weights("gate")

    @property
    def up(self) -> FP4Tensor:
        return self._weights("up")

    @property
    def down(self) -> FP4Tensor:
        return self._weights("down")

    def forward(
        self, x: torch.Tensor | FP4Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        return moe(
            x,
            self.gate,
            self.up,
            self.down,
            topk_ids,
            topk_weights,
            gate_bias=self._buffers["gate_bias"],
            up_bias=self._buffers["up_bias"],
            down_bias=self._buffers["down_bias"],
            gating=self.gating,
            swiglu_alpha=self.swiglu_alpha,
            swiglu_limit=self.swiglu_limit,
            activations=self.activations,
        )

    def extra_repr(self) -> str:
        experts, inner, hidden = self.gate.shape
        sizes = f"{experts} experts, {hidden} -> {inner} -> {self.down.shape[1]}"
        quantized = f", activations={self.activations}" if self.activations else ""
        return f"{sizes}, {self.gate.format}, gating={self.gating}{quantized}"

    def _hold(self, name: str, tensor: torch.Tensor | None) -> None:
        """One that is given twice is copied, or loading a state would write both to the same memory."""
        if tensor is not None:
            repeated = _start(tensor) in map(_start, self.buffers())
            tensor = tensor.detach().clone() if repeated else tensor.detach()
        self.register_buffer(name, tensor)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """torch would convert float8 scales to bytes by their values."""
        for name, (format, scale_layout, code_layout) in self._packings.items():
            for key, dtypes in (
                (prefix + _key(name, code_layout, "codes"), CODE_DTYPES),
                (prefix + _key(name, scale_layout, "scales"), (FORMATS[format].scale_dtype, torch.uint8)),
            ):
                if key in state_dict:
                    check_tensor(key, state_dict[key], dtypes)
                    state_dict[key] = state_dict[key].view(torch.uint8)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _weights(self, name: str) -> FP4Tensor:
        format, scale_layout, code_layout = self._packings[name]
        codes = self._buffers[_key(name, code_layout, "codes")]
        scales = self._buffers[_key(name, scale_layout, "scales")]
        assert codes is not None
        assert scales is not None
        global_scale = self._buffers[f"{name}_global_scale"]
        return FP4Tensor._unchecked(codes, scales, format, global_scale, scale_layout, code_layout)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The weights follow a move, but no cast."""
        weights = {id(tensor) for name, tensor in self._buffers.items() if not name.endswith("_bias")}

        def uncast(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in weights:
                return fn(tensor)
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

        super()._apply(uncast, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        return self


def _start(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, int]:
    return tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize


def _key(projection: str, layout: str, part: str) -> str:
    return f"{projection}_{part}" if layout == "plain" else f"{projection}_{layout}_{part}"
