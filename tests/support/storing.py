"""Writes stored/VERSION: what a user of this release may keep, and the results that it must give for ever.

Run it once for a release that stores anything differently, with the oldest transformers that we support:

    python tests/support/storing.py 0.1.0

Never write a release's folder again. The modules here stand for a user's program, so never change them.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import fp4kit

STORED = Path(__file__).parents[1] / "data" / "stored"
WIDTH, INNER, EXPERTS, TOKENS, VOCABULARY = 64, 32, 3, 5, 32


class Attention(nn.Module):
    """Its three layers are joined, which stores a global scale for each row."""

    is_causal = True

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(WIDTH, n) for n in (32, 16, 16))

    def forward(self, x):
        return torch.cat((self.q_proj(x), self.k_proj(x), self.v_proj(x)), -1)


class DenseExperts(nn.Module):
    """In transformers' common form."""

    has_gate, has_bias, is_transposed, is_concatenated = True, False, False, True

    def __init__(self, activation):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, WIDTH) / 4)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) / 4)
        self.act_fn = activation


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(WIDTH)
        self.silu_experts, self.gelu_experts = DenseExperts(nn.SiLU()), DenseExperts(nn.GELU())

    def forward(self, x, *routing):
        x = self.norm(self.attention(x))
        return self.silu_experts(x, *routing) + self.gelu_experts(x, *routing)


def weights(*shape, **options):
    return fp4kit.quantize(torch.randn(shape) / 4, **options)


def activation_scale(*shape):
    return (1 + torch.rand(shape)) / 100


def aiter_linear():
    w = weights(32, WIDTH, format="mxfp4", scale_layout="aiter")
    codes = fp4kit.layouts.to_aiter_codes(w.codes)
    return fp4kit.FP4Linear(
        fp4kit.FP4Tensor(codes, w.scales, "mxfp4", scale_layout="aiter", code_layout="aiter")
    )


def experts(format, scale_layout="plain", **options):
    shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    stacks = [weights(EXPERTS, *own, format=format, scale_layout=scale_layout) for own in shapes.values()]
    biases = {f"{role}_bias": torch.randn(EXPERTS, n) for role, (n, _) in shapes.items()}
    return fp4kit.FP4Experts(*stacks, **biases, **options)


# Each call makes other random weights.
MODULES = {
    "linear_nvfp4": lambda: fp4kit.FP4Linear.from_linear(nn.Linear(WIDTH, 8)),
    "linear_mxfp4": lambda: fp4kit.FP4Linear.from_linear(nn.Linear(WIDTH, 8), "mxfp4"),
    "linear_calibrated": lambda: fp4kit.FP4Linear(
        weights(8, WIDTH), activations="nvfp4", activation_scale=activation_scale()
    ),
    "linear_cublas": lambda: fp4kit.FP4Linear(weights(8, WIDTH, scale_layout="cublas")),
    "linear_aiter": aiter_linear,
    "experts_mxfp4": lambda: experts("mxfp4", gating="gpt-oss"),
    "experts_cublas": lambda: experts("nvfp4", "cublas"),
    "experts_calibrated": lambda: experts(
        "nvfp4", activations="nvfp4", activation_scales=[activation_scale(EXPERTS) for _ in range(3)]
    ),
    "block_nvfp4": lambda: fp4kit.quantize_model(Block()),
    "block_mxfp4": lambda: fp4kit.quantize_model(Block(), "mxfp4"),
}
_SETTINGS = {"qwen3_moe": {"moe_intermediate_size": 32}, "gpt_oss": {"layer_types": ["full_attention"]}}
_MIXED = [{"format": "mxfp4", "include": "experts"}, {}]
# The architecture, `to`, and the options of each call of `quantize_model`.
CHECKPOINTS = {
    "compressed_tensors": ("llama", "compressed-tensors", [{}]),
    "compressed_tensors_mixed": ("mixtral", "compressed-tensors", _MIXED),
    "modelopt": ("gpt_oss", "modelopt", [{"format": "nvfp4", "include": ["*", "self_attn"]}]),
    "quark": ("qwen3_moe", "quark", _MIXED),
    "gpt_oss": ("gpt_oss", "gpt-oss", _MIXED[:1]),
}


@torch.no_grad()
def result(module, sample):
    routing = () if isinstance(module, fp4kit.FP4Linear) else (sample["topk_ids"], sample["topk_weights"])
    return module.eval()(sample["x"], *routing)


def activation_scales(model):
    """Those of its linear layers, in the order of their names."""
    layers = {path: own for path, own in model.named_modules() if isinstance(own, fp4kit.FP4Linear)}
    scales = (layers[path].activation_scale for path in sorted(layers))
    return torch.tensor([float(scale) for scale in scales if scale is not None])


def _write_checkpoint(folder, model_type, to, calls, ids):
    """Returns what it must give. The logits are a dense model's, with weights that the oracle has rounded."""
    import tiny

    sizes = {"num_hidden_layers": 1, "vocab_size": VOCABULARY, "head_dim": 16}
    sizes |= dict.fromkeys(("hidden_size", "intermediate_size"), 32)
    sizes |= _SETTINGS.get(model_type, {})
    model = tiny.build(model_type, **sizes).bfloat16()
    dense = tiny.build(model_type, **sizes)  # its rotary frequencies stay in float32, as a loaded model's do
    dense.load_state_dict(model.state_dict())
    for options in calls:
        earlier = tiny.fp4_paths(model)
        paths = tiny.fp4_paths(fp4kit.quantize_model(model, **options)) - earlier
        dense = tiny.twin(dense, paths, options.get("format", "nvfp4"))
    for layer in model.modules():
        if isinstance(layer, fp4kit.FP4Linear):
            layer.activation_scale = activation_scale()
    fp4kit.save_model(model, folder, to=to, shard_bytes=12_000)
    with torch.no_grad():
        return {"logits": dense(ids, use_cache=False).logits, "activation_scales": activation_scales(model)}


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    scores, ids = torch.randn(TOKENS, EXPERTS).topk(2)
    sample = {"x": torch.randn(TOKENS, WIDTH), "topk_ids": ids, "topk_weights": scores.softmax(-1)}
    sample["input_ids"] = torch.randint(VOCABULARY, (1, TOKENS))
    for name, make in MODULES.items():
        save_file((module := make()).state_dict(), folder / f"{name}.safetensors")
        sample[name] = result(module, sample)
    for name, case in CHECKPOINTS.items():
        expected = _write_checkpoint(folder / name, *case, sample["input_ids"])
        sample |= {f"{name}.{key}": tensor for key, tensor in expected.items()}
    save_file(sample, folder / "sample.safetensors")


if __name__ == "__main__":
    write(STORED / sys.argv[1])
