"""Tiny random models of any architecture, and what they must give once quantized, from the oracle alone."""

import copy
import json
import re
import shutil

import oracle
import pytest
import torch

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

VOCABULARY = 128
# A whole model gets this rule by default. It is not imported, so that the tests notice a change.
MODEL_RULE = "mse"
# The layers that servers fuse in the models that the tests build.
FUSED = (
    *("q_proj k_proj v_proj", "query key value", "q k v", "gate_proj up_proj", "q_a_proj kv_a_proj_with_mqa"),
    *("in_proj_qkv in_proj_z in_proj_b in_proj_a", "in_proj_qkvz in_proj_ba"),
)
_SIZES = {
    "hidden_size d_model n_embd embed_dim dim out_hidden_size projection_dim embedding_size": 64,
    "vision_output_dim projector_input_dim projector_output_dim word_embed_proj_dim lru_width": 64,
    "intermediate_size intermediate_size_mlp d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner": 96,
    "moe_intermediate_size ffn_hidden_size dense_intermediate_size expert_ffn_hidden_size": 96,
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": 32,
    "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers": 2,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 2,
    "num_key_value_heads linear_num_key_heads linear_num_value_heads index_n_heads": 2,
    "head_dim d_kv v_head_dim global_head_dim linear_key_head_dim linear_value_head_dim index_head_dim": 32,
    "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input laurel_rank mamba_head_dim": 32,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_chunk_size": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_num_heads mamba_n_heads": 4,
    "num_experts_per_tok top_k_experts moe_topk moe_k": 2,
    "n_group topk_group n_groups n_shared_experts first_k_dense_replace": 1,
    "num_kv_shared_layers": 0,
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
}
_SIZE_OF = {name: size for names, size in _SIZES.items() for name in names.split()}
_DERIVED = "qk_head_dim", "mamba_d_head", "moe_layers", "per_layer_config", "time_step_rank"
_NEEDED = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_SETTINGS = {
    "gemma3n_text": {"intermediate_size": [96, 96]},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_oss": {"intermediate_size": 64},  # square, so that no shape gives a transposition away
    "llama": {"attention_bias": True, "mlp_bias": True},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "whisper": {"max_source_positions": 8, "num_mel_bins": 8},
}


def _shrunk(config):
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(own := vars(config).get(name), transformers.PretrainedConfig):
            settings[name] = _shrunk(own)
        elif name in _SIZE_OF and (isinstance(value, int) or (value is None and name in _NEEDED)):
            settings[name] = _SIZE_OF[name]
        elif re.search("(pad|bos|eos|start)_token_id", name) and value is not None:
            settings[name] = 0
        elif isinstance(value, list) and re.search("layers?_(block_)?type", name):
            kinds = list(dict.fromkeys(value))
            settings[name] = [kinds[0], kinds[min(1, len(kinds) - 1)]]
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            settings[name] = value[:2]
        elif name not in _DERIVED:
            settings[name] = value
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings | copy.deepcopy(_SETTINGS.get(config.model_type, {}))


def config(model_type, **settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind()) | settings)


def build(model_type, head="CausalLM", **settings):
    """In float32. Every bias is non-zero, and the matrices' global scales differ."""
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    model = auto.from_config(config(model_type, **settings), dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.normal_(std=0.1)
            elif weight.dim() > 1:
                weight.normal_(std=0.1).mul_(0.5 + torch.rand(len(weight), *[1] * (weight.dim() - 1)))
    return model


def perturbed(model):
    for weight in model.parameters():
        weight.data.mul_(1 + torch.rand_like(weight))
    return model


def load_dense(kind, folder, **options):
    return kind.from_pretrained(folder, use_kernels=False, **options)


def inputs(model):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, VOCABULARY, (2, 7), generator=generator)
    given = {"input_ids": tokens}
    if model.main_input_name == "input_features":
        given = {"input_features": torch.randn(2, 8, 16, generator=generator)}
    if model.config.is_encoder_decoder:
        given["decoder_input_ids"] = tokens
    return {name: tensor.to(model.device) for name, tensor in given.items()}


@torch.no_grad()
def outputs(model):
    return model(**inputs(model), use_cache=False)[0].float().cpu()


def assert_same(model, expected):
    torch.testing.assert_close(outputs(model), outputs(expected), rtol=1e-4, atol=1e-4)


def rounded(weight, format="nvfp4", global_scale=None, rule=None):
    """The float32 values that [..., K] has after quantizing, by default by the plain rule of a tensor."""
    weight = weight.detach().cpu()
    if format == "nvfp4" and global_scale is None:
        global_scale = float(oracle.automatic_global_scale(weight))
    codes, scales = oracle.quantize(weight, format, rule, global_scale)
    scales = oracle.SCALE_VALUES[format][scales.int()].repeat_interleave(oracle.BLOCK[format], -1)
    return (oracle.CODE_VALUES[oracle.unpack(codes).int()] * scales * (global_scale or 1)).float()


def fp4_paths(model):
    kinds = "FP4Linear", "FP4Experts", "GeneralExperts", "UnroutedExperts"
    return {path for path, module in model.named_modules() if type(module).__name__ in kinds}


def shared_scale(dense, path, paths):
    """The NVFP4 global scale of a linear layer: that of the largest weight among those fused with it."""
    parent, dot, name = path.rpartition(".")
    group = next((own.split() for own in FUSED if name in own.split()), [name])
    weights = [dense.get_submodule(own).weight for name in group if (own := parent + dot + name) in paths]
    return float(oracle.automatic_global_scale(torch.cat([own.detach().cpu().flatten() for own in weights])))


def twin(dense, paths, format="nvfp4", rule=None):
    """A dense copy, in which those modules have the values that `quantize_model` gives their weights."""
    model = copy.deepcopy(dense)
    for path in paths:
        module = model.get_submodule(path)
        for name, weight in list(module.named_parameters(recurse=False)):
            if name.endswith("bias"):
                continue
            values = weight.detach().clone()  # which unties it
            if values.dim() == 2:
                matrices = [values.T if type(module).__name__ == "Conv1D" else values]
            elif getattr(module, "is_transposed", True):  # these have one global scale for a stack
                matrices = [values.mT]
            else:
                matrices = list(values)
            scale = shared_scale(dense, path, paths) if values.dim() == 2 and format == "nvfp4" else None
            for matrix in matrices:
                matrix.copy_(rounded(matrix, format, scale, rule or MODEL_RULE))
            setattr(module, name, torch.nn.Parameter(values))
    return model


def is_projection(key, tensor):
    """Whether a producer would quantize it."""
    kept = re.search(r"emb|wte|wpe|lm_head|shared\.|router|conv|\.(gate|shared_expert_gate)\.weight", key)
    is_matrix = tensor.dim() == (2 if key.endswith(".weight") else 3 if key.endswith("_proj") else None)
    return is_matrix and not kept and tensor.shape[-1] % 16 == 0


def _is_transposed(key, tensors):
    layer = key.rpartition(".")[0]
    if f"{layer}.gate_up_proj" not in tensors:
        return False
    gate_up, down = tensors[f"{layer}.gate_up_proj"], tensors[f"{layer}.down_proj"]
    return gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1])


def produce(source, folder, producer, chosen=is_projection, calibrated=lambda name: None):
    """Packs a `save_pretrained` folder under its own names, and leaves the values of the result in `source`.

    Stacks of experts keep their axes, so those that are [E, K, N] are packed along the middle one.
    """
    tensors, packed = safetensors.load_file(source / "model.safetensors"), {}
    for key, tensor in tensors.items():
        if not chosen(key, tensor):
            packed[key] = tensor
            continue
        name, is_stack = key.removesuffix(".weight"), tensor.dim() == 3
        turned = (lambda own: own.mT) if is_stack and _is_transposed(key, tensors) else (lambda own: own)
        weight = turned(tensor)
        codes, scales = map(turned, oracle.quantize(weight, "nvfp4"))
        scales, g = scales.view(torch.float8_e4m3fn), torch.tensor(oracle.automatic_global_scale(weight))
        gx = None if calibrated(name) is None else torch.tensor(calibrated(name))
        if is_stack:
            own = {"": codes, "_weight_scale": scales, "_weight_scale_2": g, "_input_scale": gx}
        elif producer == "modelopt":
            own = {".weight": codes, ".weight_scale": scales, ".weight_scale_2": g, ".input_scale": gx}
        else:
            own = {".weight_packed": codes, ".weight_scale": scales, ".weight_global_scale": 1 / g.view(1)}
            own[".input_global_scale"] = None if gx is None else 1 / gx.view(1)
        packed |= {name + suffix: part.contiguous() for suffix, part in own.items() if part is not None}
        tensors[key] = turned(rounded(weight)).contiguous()
    shutil.copytree(source, folder)
    settings = json.loads((source / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": producer}
    (folder / "config.json").write_text(json.dumps(settings))
    rewrite(folder, lambda _: packed)
    rewrite(source, lambda _: tensors)


def rewrite(folder, change):
    file = folder / "model.safetensors"
    safetensors.save_file(change(safetensors.load(file.read_bytes())), folder / "new", {"format": "pt"})
    (folder / "new").replace(file)
