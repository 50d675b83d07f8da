"""Popular models' shapes with random FP4 weights, and the loader that gives those to vLLM.

vLLM's own dummy weights leave codes unset and scales near zero, which makes a GPU faster than real data does.
These go through each method's own weight loaders, as a checkpoint's would, and are the same for all methods.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

LOAD_FORMAT = "random_fp4"

_NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
        }
    },
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "quantization_config": _NVFP4,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "quantization_config": _NVFP4,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "vocab_size": 201088,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}

Tensors = Iterator[tuple[str, torch.Tensor]]


def config_of(shape: str, layers: int | None) -> dict[str, Any]:
    config = SHAPES[shape] | {
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "max_position_embeddings": 131072,
    }
    return config | ({"num_hidden_layers": layers} if layers else {})


@register_model_loader(LOAD_FORMAT)
class RandomLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        config = transformers.AutoConfig.from_pretrained(model_config.model)
        del config.quantization_config
        with torch.device("meta"):
            dense = transformers.AutoModelForCausalLM.from_config(config)
        device = next(model.parameters()).device
        shapes = {name: tensor.shape for name, tensor in dense.state_dict().items()}
        tensors = (_tensors(name, shape, config.model_type, device) for name, shape in shapes.items())
        model.load_weights(each for some in tensors for each in some)


def _tensors(name: str, shape: torch.Size, model_type: str, device: torch.device) -> Tensors:
    """What a checkpoint would store for one tensor of transformers' dense model."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))

    def random_bytes(low: int, high: int, *sizes: int) -> torch.Tensor:
        return torch.randint(low, high, sizes, generator=generator, device=device, dtype=torch.uint8)

    if model_type == "gpt_oss" and name.endswith("_proj"):
        experts, k, n = shape
        yield f"{name}_blocks", random_bytes(0, 256, experts, n, k // 32, 16)
        yield f"{name}_scales", random_bytes(117, 120, experts, n, k // 32)
    elif model_type != "gpt_oss" and name.endswith(("_proj", "_proj.weight")):
        matrices = _matrix_names(name, shape)
        n, k = shape[:-1].numel() // len(matrices), shape[-1]
        codes = random_bytes(0, 256, len(matrices), n, k // 2)
        scales = random_bytes(0x68, 0x70, len(matrices), n, k // 16).view(torch.float8_e4m3fn)
        divisor = torch.full((1,), 2.0**15, dtype=torch.float32, device=device)
        for matrix, own_codes, own_scales in zip(matrices, codes, scales, strict=True):
            yield f"{matrix}.weight_packed", own_codes
            yield f"{matrix}.weight_scale", own_scales
            yield f"{matrix}.weight_global_scale", divisor
            if len(shape) == 3:  # vLLM's own experts read this even when they run weight-only.
                yield f"{matrix}.input_global_scale", divisor
    elif "norm" in name:
        yield name, torch.ones(shape, dtype=torch.bfloat16, device=device)
    else:
        values = torch.empty(shape, dtype=torch.bfloat16, device=device)
        yield name, values.normal_(0, 1 if "embed" in name else 0.02, generator=generator)


def _matrix_names(name: str, shape: torch.Size) -> list[str]:
    if len(shape) == 2:
        return [name.removesuffix(".weight")]
    layer, _, stack = name.rpartition(".")
    projections = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    return [f"{layer}.{expert}.{projection}" for expert in range(shape[0]) for projection in projections]
