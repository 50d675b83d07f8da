"""vLLM's method for FP4 experts. vLLM routes the tokens, runs any shared experts, and adds up the ranks."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from ... import reference
from ...core.formats import NVFP4
from ...core.problems import Epilogue, Gating, MoE, Prologue
from ...core.validation import gating_of
from ...dispatch import plan_cache
from ...ops import library, unfused_moe
from ...ops.functional import grouped_linear, quantize
from . import start_up
from .expert_loader import DOWN, GATE, ROLES, UP, ExpertLoader, inner_share
from .scheme import SCALES, Scheme
from .stacked_experts import StackedExperts


class FP4KitMoEMethod(FusedMoEMethodBase):
    def __init__(self, config: Any, scheme: Scheme, stacked: StackedExperts | None) -> None:
        super().__init__(config)
        self._scheme = scheme
        self._stacked = stacked
        self._gating = _gating(config, scheme)
        self._prologue = Prologue.of(scheme.activations, scheme.activation_rule)
        self._epilogue = Epilogue(gating=None if self._gating == Gating() else self._gating)
        # With data or context parallelism, vLLM gathers the tokens of all ranks for the experts.
        self._max_tokens = start_up.max_tokens() * config.dp_size * config.pcp_size
        if stacked is not None:
            stacked.claim(scheme.prefix)

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, inner_share(self.moe)

    def create_weights(self, layer: Any, num_experts: int, params_dtype: torch.dtype, **_: Any) -> None:
        if layer.expert_map_manager.num_fused_shared_experts:
            raise self._scheme.fault("shared experts that vLLM fuses with the routed ones are not supported")
        lora = get_current_vllm_config().lora_config
        if lora is not None and "experts" in (lora.target_modules or ["experts"]):
            raise self._scheme.fault(
                "experts take no LoRA, so name the other layers in --lora-target-modules"
            )
        if layer.apply_router_weight_on_input and self.moe.experts_per_token != 1:
            raise self._scheme.fault("routing weights can apply to the input only with a top k of 1")
        # In vLLM, this activation also means that the rows of gate and up alternate.
        interleaved = self.moe.activation.value == "swigluoai" and self._stacked is None
        self._loader = ExpertLoader(layer, self._scheme, interleaved)
        self._loader.create_parameters(num_experts, params_dtype)
        # Layers of one kind differ only in their parameters.
        self._kind = self._scheme.format.name, interleaved, self._prologue, self._epilogue
        expert_map = layer.expert_map_manager.expert_map
        self._maps_ids = expert_map is not None  # Reading the buffer would slow every call.
        local_ids = None if expert_map is None else torch.empty(len(expert_map) + 1, dtype=torch.int32)
        layer.register_buffer("fp4_local_ids", local_ids, persistent=False)

    def process_weights_after_loading(self, layer: Any) -> None:
        scheme, loader = self._scheme, self._loader
        if self._stacked is not None:
            self._stacked.load(loader, scheme, self.moe.intermediate_size, self.moe.hidden_dim)
        loader.clear_the_rest()
        for role in ROLES:
            scheme.check_loaded(loader.tensor(role, SCALES), loader.tensor(role, scheme.names.global_scale))
            scheme.repair_activation_scales(loader.tensor(role, scheme.names.activation_scale))

        if self._maps_ids:
            # vLLM gives padding the id -1, which indexes the extra entry, and so stays an empty slot.
            layer.fp4_local_ids[:-1] = layer.expert_map_manager.expert_map
            layer.fp4_local_ids[-1] = -1
        self._warm_up(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's modular kernels need one."""

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """Keeps vLLM 0.26 from wrapping this method in a modular kernel."""

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        *_: Any,
        **__: Any,
    ) -> torch.Tensor:
        if layer.apply_router_weight_on_input:
            x = (x * topk_weights).to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        if self._maps_ids:
            topk_ids = layer.fp4_local_ids[topk_ids]
        return self._moe(x, topk_ids, topk_weights)

    def _moe(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tensors = x, ids, weights, *self._loader.parameters()
        is_eager = not library.is_traced(tensors)
        if is_eager and (result := plan_cache.replays.run(self._kind, tensors)) is not None:
            return result
        gate, up, down = self._loader.projections()
        if self._scheme.activations == NVFP4.name:
            return unfused_moe.moe(x, ids, weights, len(gate.w), self._calibrated_mlp).to(x.dtype)
        problem = MoE(x, gate, up, down, ids, weights, self._prologue, self._epilogue)
        if is_eager and (plan := plan_cache.moe.eager_plan(problem)) is not None:
            return plan_cache.replays.record(self._kind, tensors, problem, plan)
        return library.moe(problem)

    def _calibrated_mlp(self, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """`moe` would take NVFP4's global scale from the batch, and not each expert's calibrated one."""
        projections = dict(zip(ROLES, self._loader.projections(), strict=True))
        experts = unfused_moe.group_of_each(len(rows), offsets).clamp(max=len(offsets) - 1)

        def project(role: str, x: torch.Tensor) -> torch.Tensor:
            scales = self._loader.tensor(role, self._scheme.names.activation_scale)[experts]
            w, bias = projections[role]
            q = quantize(x, NVFP4.name, rule=self._scheme.activation_rule, global_scale=scales)
            return grouped_linear(q, w, offsets, bias, out_dtype=torch.float32)

        hidden = reference.gated(project(GATE, rows), project(UP, rows), self._gating)
        return project(DOWN, hidden.to(rows.dtype))

    def _warm_up(self, layer: Any) -> None:
        config = self.moe
        gate = self._loader.projections()[0].w
        top_k = config.experts_per_token
        slots = torch.arange(self._max_tokens * top_k, dtype=torch.int32, device=gate.device)
        ids = (slots % len(gate)).view(-1, top_k)
        weights = torch.ones_like(ids, dtype=torch.float32)

        def call(x: torch.Tensor) -> None:
            self._moe(x, ids[: len(x)], weights[: len(x)])

        kind = self._kind, gate.shape, config.has_bias
        largest_x = self._max_tokens, config.hidden_dim
        start_up.warm_up(kind, call, largest_x, layer.params_dtype, gate.device, top_k)
        self._loader.forget_projections()


def _gating(config: Any, scheme: Scheme) -> Gating:
    """Follows vLLM's `apply_moe_activation`."""
    activation, limit = config.activation.value, config.swiglu_limit
    if activation == "silu":
        return gating_of("swiglu", None, limit)
    if activation == "swigluoai":
        # vLLM's gpt-oss does not pass on its config's limit.
        limit = limit or getattr(get_current_vllm_config().model_config.hf_text_config, "swiglu_limit", None)
        return gating_of("gpt-oss", config.swiglu_alpha, limit)
    if activation == "swigluoai_uninterleave" and limit is not None and config.swiglu_beta in (None, 0, 1):
        return gating_of("gpt-oss" if config.swiglu_beta else "swiglu", config.swiglu_alpha or 1.0, limit)
    raise scheme.fault(f"its experts' activation is {activation!r}, and only SwiGLU and gpt-oss's are fused")
