"""The real vLLM, without the plugin, loads what we write, and holds the values that we meant."""

import copy
import json
import subprocess
from pathlib import Path

import folders
import pytest
import servers
import tiny
import torch

import fp4kit

pytestmark = servers.NEEDS_VLLM

# The model type, and the options of `quantize_model`.
CASES = {
    "llama": ("llama", {}),
    "llama mxfp4": ("llama", {"format": "mxfp4"}),
    "a quantized head": ("llama", {"include": ["*", "lm_head"]}),
    "gpt2": ("gpt2", {}),
    "experts": ("qwen3_moe", {}),
    "experts mxfp4": ("qwen3_moe", {"format": "mxfp4"}),
    "numbered experts": ("mixtral", {}),
    "latent attention": ("deepseek_v2", {}),
    "gpt-oss": ("gpt_oss", {}),
    "llama 4": ("llama4", {}),
    "llama 4 mxfp4": ("llama4", {"format": "mxfp4"}),
    "linear attention and a tower": ("qwen3_5_moe", {}),
    "dense stacks of experts": ("qwen3_5_moe", {"exclude": ["layers.0.mlp.experts"]}),
    "dense stacks beside mxfp4": ("qwen3_5_moe", {"format": "mxfp4", "exclude": ["layers.0.mlp.experts"]}),
    "a tower whose layers vLLM renames": ("glm4v", {}),
    "a multimodal model's head": ("qwen3_5", {"include": ["*", "lm_head"]}),
}
MULTIMODAL = "llama4", "qwen3_5", "qwen3_5_moe", "glm4v"


def write(model_type, options, folder):
    """Gives the outputs of the command and of `save_model`, each with the dense twin."""
    dense = tiny.build(model_type, "ImageTextToText" if model_type in MULTIMODAL else "CausalLM")
    dense.save_pretrained(folder / "dense")
    flags = [
        f"--{name}={own}"
        for name, value in options.items()
        for own in ([value] if name == "format" else value)
    ]
    folders.succeed("quantize", folder / "dense", folder / "command", "--device=cpu", *flags)
    fp4kit.save_model(model := fp4kit.quantize_model(copy.deepcopy(dense), **options), folder / "saved")
    format = options.get("format", "mxfp4" if model_type == "gpt_oss" else "nvfp4")
    tiny.twin(dense, tiny.fp4_paths(model), format).save_pretrained(folder / "twin")
    return [folder / "command", folder / "twin", folder / "saved", folder / "twin"]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """One process loads them all, since starting vLLM takes longer than the rest."""
    root = tmp_path_factory.mktemp("vllm")
    pairs = [own for name, case in CASES.items() for own in write(*case, root / name)]
    folders.succeed("quantize", root / "llama/dense", root / "unshared", "--no-share-global-scales")
    pairs += [root / "unshared", root / "llama/twin"]

    source = folders.copy(root / "llama/command", root / "calibrated")
    scales = {
        f"model.layers.{n}.self_attn.{own}_scale": torch.tensor([n + 2.0]) for n in (0, 1) for own in "kv"
    }
    folders.change(source, scales)
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    folders.edit_json(
        source / "config.json", lambda own: own["quantization_config"].update(kv_cache_scheme=scheme)
    )
    folders.succeed("convert", source, root / "kv modelopt", "--to", "modelopt")
    folders.succeed(
        "convert", root / "kv modelopt", root / "kv compressed-tensors", "--to", "compressed-tensors"
    )
    pairs += [root / "kv modelopt", root / "llama/twin", root / "kv compressed-tensors", root / "llama/twin"]
    source = folders.copy(root / "llama mxfp4/command", root / "calibrated mxfp4")
    folders.change(source, scales)
    folders.edit_json(
        source / "config.json", lambda own: own["quantization_config"].update(kv_cache_scheme=scheme)
    )
    folders.succeed("convert", source, root / "kv quark", "--to", "quark")
    pairs += [root / "kv quark", root / "llama mxfp4/twin"]

    command = [servers.PYTHON, Path(__file__).with_name("own_loader.py"), *pairs]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr
    reports = (json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"folder"'))
    return {Path(own.pop("folder")).relative_to(root).as_posix(): own for own in reports}


@pytest.mark.parametrize("way", ["command", "saved"])
@pytest.mark.parametrize("case", CASES)
def test_vllm_holds_the_dense_twins_values(case, way, loaded):
    report = loaded[f"{case}/{way}"]
    assert report.get("wrong") == [], report
    assert report["fp4"] > 0


def test_unshared_scales_would_be_noticed(loaded):
    assert {name.split(".")[-2] for name in loaded["unshared"]["wrong"]} == {"qkv_proj", "gate_up_proj"}


@pytest.mark.parametrize("to", ["modelopt", "compressed-tensors", "quark"])
def test_vllm_finds_converted_kv_cache_scales(to, loaded):
    report = loaded[f"kv {to}"]
    assert (report.get("wrong"), report.get("kv_scales")) == ([], [2, 2, 3, 3]), report
