"""vLLM's method for an FP4 linear layer. vLLM's own loaders shard its tensors and join its projections."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter
from vllm.model_executor.utils import set_weight_attrs

from ...core.formats import FORMATS, NVFP4
from . import fusion, start_up
from .linear_op import OPERATOR, Arguments
from .scheme import SCALES, Scheme

# An output layer's result is so wide that warming it up for a whole prefill would take gigabytes.
_MAX_HEAD_TOKENS = 1024
_AXES = {"output_dim": 0, "input_dim": 1}


@register_weight_loader_v2_supported_method
class FP4KitLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._max_tokens = start_up.max_tokens()
        compiles = get_current_vllm_config().compilation_config.mode != CompilationMode.NONE
        self._compiler_fuses = compiles and fusion.install()

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        scheme = self._scheme
        n, k = sum(output_partition_sizes), input_size_per_partition
        for format in scheme.format, FORMATS.get(scheme.activations or "", scheme.format):
            if k % format.block:
                raise scheme.fault(
                    f"this rank gets {k} of its {input_size} inputs, which are not whole {format.name} "
                    f"blocks of {format.block}. A smaller tensor_parallel_size may divide them."
                )
        self._widths = output_partition_sizes
        self._dtype = params_dtype
        if isinstance(layer, ParallelLMHead):
            self._max_tokens = min(self._max_tokens, _MAX_HEAD_TOKENS)

        def loader(name: str) -> Callable[..., None]:
            def load(param: torch.Tensor, loaded_weight: torch.Tensor, *shard: Any, **options: Any) -> None:
                tensor = scheme.received(name, loaded_weight, input_size)
                sharded = _sharded(param, layer) if tensor.ndim else param
                attributes["weight_loader"](sharded, tensor, *shard, **options)

            return load

        codes = torch.empty(n, k // 2, dtype=torch.uint8)
        scales = torch.full((n, k // scheme.format.block), scheme.nan_byte, dtype=torch.uint8)
        for name, data in (scheme.names.codes, codes), (SCALES, scales.view(scheme.scale_dtype)):
            matrix = torch.nn.Parameter(data, requires_grad=False)
            set_weight_attrs(matrix, _AXES | {"weight_loader": loader(name)})
            layer.register_parameter(name, matrix)
        for name in scheme.scalars:
            data = torch.full((len(self._widths),), torch.nan, dtype=torch.float32)
            layer.register_parameter(name, PerTensorScaleParameter(data=data, weight_loader=loader(name)))

        # These are derived after each loading. They keep their memory, since CUDA graphs hold its address,
        # and they are persistent, since vLLM 0.26 would not reload them otherwise.
        row_scales = torch.empty(n, dtype=torch.float32) if scheme.has_global_scale else None
        layer.register_buffer("fp4_row_scales", row_scales)
        activation_scale = torch.empty((), dtype=torch.float32) if scheme.activations == NVFP4.name else None
        layer.register_buffer("fp4_activation_scale", activation_scale)

    def process_weights_after_loading(self, layer: Any) -> None:
        scheme, names = self._scheme, self._scheme.names
        global_scales = getattr(layer, names.global_scale).data if scheme.has_global_scale else None
        scheme.check_loaded(getattr(layer, SCALES), global_scales)
        if global_scales is not None:
            # q, k and v, or gate and up, each keep their own global scale.
            for rows, scale in zip(layer.fp4_row_scales.split(self._widths), global_scales, strict=True):
                rows.fill_(scale)
        if scheme.activations == NVFP4.name:
            # They all have the same input, which is quantized once.
            activation_scales = getattr(layer, names.activation_scale).data
            scheme.repair_activation_scales(activation_scales)
            layer.fp4_activation_scale.fill_(activation_scales.max())

        may_be_gated = self._compiler_fuses and self._widths == self._widths[:1] * 2
        for gated in (False, True) if may_be_gated else (False,):
            self._warm_up(layer, gated)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return OPERATOR(*self._arguments(layer, x.contiguous(), bias))

    def _arguments(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> Arguments:
        """The tensors are looked up for each call, since vLLM may offload or replace them."""
        return Arguments(
            x,
            getattr(layer, self._scheme.names.codes),
            getattr(layer, SCALES),
            layer.fp4_row_scales,
            bias,
            self._scheme.activations,
            self._scheme.activation_rule,
            layer.fp4_activation_scale,
            self._max_tokens,
            gated=False,
        )

    def _warm_up(self, layer: torch.nn.Module, gated: bool) -> None:
        codes = getattr(layer, self._scheme.names.codes)
        # With tensor parallelism or `skip_bias_add`, a layer that has a bias may be called without it.
        for bias in {None, getattr(layer, "bias", None)}:

            def call(x: torch.Tensor, bias: torch.Tensor | None = bias) -> None:
                OPERATOR(*self._arguments(layer, x, bias)._replace(gated=gated))

            kind = self._scheme.format, self._scheme.activations, codes.shape, gated, bias is None
            start_up.warm_up(kind, call, (self._max_tokens, 2 * codes.shape[1]), self._dtype, codes.device)


def _sharded(matrix: torch.Tensor, layer: torch.nn.Module) -> Any:
    """Wraps a matrix for vLLM's loaders. The layer holds a plain parameter, since a subclass slows calls."""
    wrapped = ModelWeightParameter(data=matrix.data, weight_loader=None, **_AXES)
    wrapped.tp_rank = getattr(layer, "tp_rank", wrapped.tp_rank)
    return wrapped
