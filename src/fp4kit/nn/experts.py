"""FP4Experts, the module form of `moe`."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import reference
from ..core import validation
from ..core.problems import MoE, Projection, Prologue, float_dtype
from ..core.tensor import FP4Tensor
from ..ops import unfused_moe
from ..ops.functional import dequantize, moe
from .base import FP4Module, autocast
from .experts_base import CommonScale, Experts, accept_dense_argument_names, zero_unused_rows
from .low_rank import LowRank, adapted

_PREFIXES = "gate_", "up_", "down_"


class FP4Experts(FP4Module, Experts):
    """The experts of a mixture-of-experts layer, without its router. The arguments are those of `moe`.

    The weights are frozen, and kept as they come, as buffers: `gate_codes`, `gate_scales`,
    `gate_global_scale`, and the same for `up` and `down`. The biases are parameters, and casting the module
    changes only them. A shuffled layout is part of a name, as in `gate_cublas_scales`.

    Args:
        activation_scales: calibrated global scales for NVFP4 activations, of the inputs of gate, up and
            down. Each is float32 [E], or None to take it from the input of each call.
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
        activation_rule: str | None = None,
        activation_scales: tuple[torch.Tensor | None, ...] = (None, None, None),
    ) -> None:
        super().__init__()
        biases = gate_bias, up_bias, down_bias
        prologue = Prologue.of(activations, activation_rule)
        validation.check_experts(
            Projection(gate, gate_bias), Projection(up, up_bias), Projection(down, down_bias), prologue
        )
        validation.gating_of(gating, swiglu_alpha, swiglu_limit)
        if not isinstance(activation_scales, tuple | list) or len(activation_scales) != len(_PREFIXES):
            raise TypeError("activation_scales must be a tuple of three, for gate, up and down")
        self.gating, self.swiglu_alpha, self.swiglu_limit = gating, swiglu_alpha, swiglu_limit
        self.activations, self.activation_rule = activations, activation_rule
        self._has_activation_scales = any(scale is not None for scale in activation_scales)
        for projection in zip(_PREFIXES, (gate, up, down), biases, activation_scales, strict=True):
            self._register_weight(*projection)

    @property
    def gate(self) -> FP4Tensor:
        return self._weights("gate_")

    @property
    def up(self) -> FP4Tensor:
        return self._weights("up_")

    @property
    def down(self) -> FP4Tensor:
        return self._weights("down_")

    @accept_dense_argument_names
    def forward(
        self,
        x: torch.Tensor | FP4Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        _updates: Sequence[LowRank] = (),
    ) -> torch.Tensor:
        if self._forward_hooks and isinstance(x, torch.Tensor) and x.requires_grad:
            x = x.clone()  # A hook may change the input in place, but the backward pass needs the original.
        return self._moe(autocast(x), topk_ids, topk_weights, _updates)

    def extra_repr(self) -> str:
        experts, inner, hidden = self.gate.shape
        sizes = f"{experts} experts, {hidden} -> {inner} -> {self.down.shape[1]}"
        return f"{sizes}, {self.gate.format}, gating={self.gating}{self._activations_repr()}"

    def _moe(
        self,
        x: torch.Tensor | FP4Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        updates: Sequence[LowRank],
        out_dtype: torch.dtype | None = None,
        common_scale: CommonScale | None = None,
    ) -> torch.Tensor:
        self._check_dense_forward()
        has_own_scales = self.activations == "nvfp4" and (
            self._has_activation_scales or common_scale is not None
        )
        if updates or self._is_activation_changed() or (has_own_scales and isinstance(x, torch.Tensor)):
            return self._unfused_moe(x, ids, weights, updates, common_scale).to(out_dtype or float_dtype(x))
        return moe(
            x,
            self.gate,
            self.up,
            self.down,
            ids,
            weights,
            gate_bias=self._parameters["gate_bias"],
            up_bias=self._parameters["up_bias"],
            down_bias=self._parameters["down_bias"],
            gating=self.gating,
            swiglu_alpha=self.swiglu_alpha,
            swiglu_limit=self.swiglu_limit,
            activations=self.activations,
            activation_rule=self.activation_rule,
            out_dtype=out_dtype,
        )

    def _unfused_moe(
        self,
        x: torch.Tensor | FP4Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        updates: Sequence[LowRank],
        common_scale: CommonScale | None,
    ) -> torch.Tensor:
        """Runs three grouped GEMMs, as `moe` takes no activation scales, custom activation or adapter."""
        projections = Projection(self.gate), Projection(self.up), Projection(self.down)
        validation.check_moe(MoE(x, *projections, ids, weights, Prologue.of(self.activations)))
        if not torch.compiler.is_compiling():
            reference.check_ids(ids, len(self.gate))
        gating = validation.gating_of(self.gating, self.swiglu_alpha, self.swiglu_limit)
        # Quantizing an FP4 x a second time could change it, as the rule "ceil" does.
        x_activations = None if isinstance(x, FP4Tensor) else self.activations
        x = dequantize(x, torch.bfloat16) if isinstance(x, FP4Tensor) else x

        def mlp(rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            def project(role: str, x: torch.Tensor, activations: Any, scale: Any = None) -> torch.Tensor:
                y = self._project(f"{role}_", x, activations, offsets, torch.float32, common_scale=scale)
                return adapted(y, x, offsets, role, updates)

            gate, up = (project(role, rows, x_activations) for role in ("gate", "up"))
            changed = self._is_activation_changed()
            hidden = self._activate(gate, up) if changed else reference.gated(gate, up, gating)
            hidden = hidden.to(rows.dtype)
            if common_scale is not None:
                hidden = zero_unused_rows(hidden, offsets)
            return project("down", hidden, self.activations, common_scale)

        return unfused_moe.moe(x, ids, weights, len(self.gate), mlp)
