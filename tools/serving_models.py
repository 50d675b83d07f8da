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
_MXFP4 = _NVFP4 | {
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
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


def config_of(shape: str, layers: int | None, weights: str) -> dict[str, Any]:
    """`weights` is "own" for the shape's usual format, "mxfp4", or "fp8", which vLLM makes itself."""
    config = SHAPES[shape] | {
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "max_position_embeddings": 131072,
    }
    if weights == "fp8":
        del config["quantization_config"]
    elif weights == "mxfp4" and config["quantization_config"] is _NVFP4:
        config["quantization_config"] = _MXFP4
    return config | ({"num_hidden_layers": layers} if layers else {})


@register_model_loader(LOAD_FORMAT)
class RandomLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        config = transformers.AutoConfig.from_pretrained(model_config.model)
        is_mxfp4 = config.quantization_config.get("format") == _MXFP4["format"]
        del config.quantization_config
        with torch.device("meta"):
            dense = transformers.AutoModelForCausalLM.from_config(config)
        device = next(model.parameters()).device
        shapes = {name: tensor.shape for name, tensor in dense.state_dict().items()}
        tensors = (
            _tensors(name, shape, config.model_type, is_mxfp4, device) for name, shape in shapes.items()
        )
        model.load_weights(each for some in tensors for each in some)


@torch.inference_mode()
def refill_fp8_model(model: torch.nn.Module) -> None:
    """Replaces vLLM's dummy weights, which are so small that some layers' inputs vanish, by usual ones."""
    for name, tensor in model.named_parameters():
        if tensor.dtype == torch.float8_e4m3fn:
            tensor.copy_(torch.randn(tensor.shape, device=tensor.device).mul_(100).clamp_(-448, 448))
        elif name.endswith("weight_scale"):
            tensor.fill_(1e-4)
        elif "norm" in name:
            tensor.fill_(1)
        elif name.endswith("weight"):
            tensor.normal_(0, 1 if "embed" in name else 0.02)


def _tensors(name: str, shape: torch.Size, model_type: str, is_mxfp4: bool, device: torch.device) -> Tensors:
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
        if is_mxfp4:
            scales = random_bytes(117, 120, len(matrices), n, k // 32)
        divisor = torch.full((1,), 2.0**15, dtype=torch.float32, device=device)
        for matrix, own_codes, own_scales in zip(matrices, codes, scales, strict=True):
            yield f"{matrix}.weight_packed", own_codes
            yield f"{matrix}.weight_scale", own_scales
            if is_mxfp4:
                continue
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
