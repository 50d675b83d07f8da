"""Checkpoints and models with several known traps at once, run on each device."""

import copy

import folders
import pytest
import tiny
import torch
from folders import DATA, change, decode, edit_json, load
from operands import quantize_on_cpu

import fp4kit

pytestmark = [pytest.mark.once_on_cpu, pytest.mark.filterwarnings("ignore:.*(these scales|NVFP4 experts)")]

Q, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts.1.gate_proj"
PARTS = "weight", "weight_scale", "weight_scale_2"


@pytest.mark.parametrize("config", ["lying", "absent"])
def test_the_tensors_decide_what_is_fp4(config, device, tmp_path):
    """A dense q beside FP4 k and v, one dense expert, and a packed head."""
    folder = folders.copy("modelopt_nvfp4_moe", tmp_path / "mixed")
    stored, ids = folders.tensors(folder), folders.expected("modelopt_nvfp4_moe")[0]
    head = quantize_on_cpu(stored["lm_head.weight"])
    packed_head = head.codes, head.scales, head.global_scale
    change(folder, {"lm_head.weight": decode(*packed_head)})
    with fp4kit.use_backend(None):  # a GPU's may be forced
        wanted = folders.logits(load(folder), ids)

    change(folder, {f"lm_head.{part}": tensor for part, tensor in zip(PARTS, packed_head, strict=True)})
    for name in Q, EXPERT:
        dense = decode(*(stored[f"{name}.{part}"] for part in PARTS))
        change(folder, {key: None for key in stored if key.startswith(name)} | {f"{name}.weight": dense})
    (folder / "hf_quant_config.json").unlink()
    lies = {"ignore": ["lm_head*", "mlp.gate", "*k_proj"]}
    edit_json(folder / "config.json", lambda own: own["quantization_config"].update(lies))
    if config == "absent":
        edit_json(folder / "config.json", lambda own: own.pop("quantization_config"))

    model = load(folder, device=device)
    torch.testing.assert_close(folders.logits(model, ids), wanted, atol=1e-4, rtol=0)
    assert isinstance(model.lm_head, fp4kit.FP4Linear)


@pytest.mark.parametrize("name", ["modelopt_nvfp4_moe", "gpt_oss_mxfp4", "ct_nvfp4", "torchao_nvfp4"])
def test_saving_after_a_cast_and_a_move_and_saving_that_again(name, device, tmp_path):
    model, ids = load(DATA / name).to(device, torch.bfloat16), folders.expected(name)[0]
    before = folders.logits(model, ids)
    fp4kit.save_model(model, tmp_path / "first")
    assert torch.equal(folders.logits(model, ids), before)
    fp4kit.save_model(load(tmp_path / "first", device=device, dtype=torch.bfloat16), tmp_path / "second")
    assert folders.packed(tmp_path / "second") == folders.packed(DATA / name)
    first, second = (folders.contents(tmp_path / own)["model.safetensors"] for own in ("first", "second"))
    assert first == second


@pytest.mark.parametrize("to", ["modelopt", "compressed-tensors"])
def test_layers_and_experts_of_zeros_survive_saving(to, device, tmp_path):
    """compressed-tensors stores the reciprocal of a global scale."""
    dense = tiny.build("qwen3_moe")
    with torch.no_grad():
        for layer in dense.model.layers:
            layer.self_attn.v_proj.weight.zero_()
            layer.mlp.experts.gate_up_proj[::2] = layer.mlp.experts.down_proj[1] = 0
    model = fp4kit.quantize_model(copy.deepcopy(dense).to(device))
    twin = tiny.twin(dense, tiny.fp4_paths(model), "nvfp4")
    fp4kit.save_model(model, tmp_path, to=to)
    tiny.assert_same(fp4kit.load_model(tmp_path, device=device), twin)
