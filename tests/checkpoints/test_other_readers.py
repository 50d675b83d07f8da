"""What we write is read without fp4kit, and described as its own producer would."""

import importlib.util
import json

import folders
import pytest
import tiny
import torch
from folders import DATA

import fp4kit

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*these scales")

READER = """
import sys, torch, transformers

for folder in sys.argv[1:]:
    expanding = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    native = expanding if folder.endswith("gpt_oss") else {}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True, use_kernels=False, **native
    )
    assert not any(report.values()), (folder, report)
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long))  # compressed-tensors expands the weights now
        for module in model.modules():
            module.quantization_enabled = False  # of activations
        torch.save(torch.nn.Module.float(model)(torch.load(folder + "/ids")).logits, folder + "/logits")
assert "fp4kit" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("compressed_tensors"), reason="needs compressed-tensors")
def test_transformers_reads_what_we_write(tmp_path):
    wanted = {}
    for name in "modelopt_nvfp4", "quark_mxfp4", "torchao_nvfp4", "modelopt_mixed", "quark_mixed", "ct_mixed":
        folders.succeed("convert", DATA / name, tmp_path / name, "--to", "compressed-tensors")
        fp4kit.save_model(folders.load(DATA / name), tmp_path / f"saved_{name}")
        wanted[name] = wanted[f"saved_{name}"] = folders.expected(name)
    fp4kit.save_model(folders.load(DATA / "gpt_oss_mxfp4"), tmp_path / "gpt_oss")
    wanted["gpt_oss"] = folders.expected("gpt_oss_mxfp4")
    # transformers ignores the global scales of NVFP4 experts, whoever wrote them.
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    for kind, format, settings in (
        ("llama", "nvfp4", {"tie_word_embeddings": True}),
        ("qwen3_moe", "mxfp4", experts),
    ):
        source = folders.dense(tmp_path / f"dense_{kind}", kind, **settings)
        folders.succeed("quantize", source, tmp_path / kind, "--format", format)
        ids = torch.randint(128, (2, 12))
        wanted[kind] = ids, folders.logits(folders.load(tmp_path / kind), ids)
    for name, (ids, _) in wanted.items():
        torch.save(ids, tmp_path / name / "ids")
    result = folders.python(READER, *(tmp_path / name for name in wanted))
    assert result.returncode == 0, result.stderr
    for name, (_, logits) in wanted.items():
        # That reader rounds weights to bfloat16.
        error = (torch.load(tmp_path / name / "logits") - logits).norm() / logits.norm()
        assert error < torch.finfo(torch.bfloat16).eps, name


@pytest.mark.parametrize(
    "name", ["nvfp4", "nvfp4_moe", "w4a16", "mxfp4", "mixtral", "llama4", "nvfp4_gpt_oss", "mixed"]
)
def test_modelopts_configs(name, tmp_path):
    folders.succeed("convert", source := DATA / f"modelopt_{name}", tmp_path, "--to", "modelopt")
    ours, theirs = (json.loads((own / "hf_quant_config.json").read_text()) for own in (tmp_path, source))
    assert ours["producer"]["name"] == theirs["producer"]["name"]
    assert ours["quantization"] == {"kv_cache_quant_algo": None} | theirs["quantization"]
    ours, theirs = (folders.config(own)["quantization_config"] for own in (tmp_path, source))
    for key in theirs.keys() - {"producer", "kv_cache_quant_algo"}:
        assert ours[key] == theirs[key], key


def test_quark_keeps_gpt_osss_gate_and_up_in_one_matrix(tmp_path):
    folders.succeed("convert", DATA / "gpt_oss_mxfp4", tmp_path, "--to", "quark")
    ours, theirs = folders.tensors(tmp_path), folders.tensors(DATA / "gpt_oss_mxfp4")
    layer = "model.layers.1.mlp.experts"
    for key, suffix in ("weight", "blocks"), ("weight_scale", "scales"), ("bias", "bias"):
        wanted = theirs[f"{layer}.gate_up_proj_{suffix}"][1]
        assert torch.equal(ours[f"{layer}.1.gate_up_proj.{key}"].flatten(), wanted.flatten())


def test_nvfp4_experts_come_with_a_warning(tmp_path):
    for name, warned in ("modelopt_nvfp4_moe", True), ("modelopt_nvfp4", False), ("gpt_oss_mxfp4", False):
        result = folders.succeed(
            "convert", folders.DATA / name, tmp_path / name, "--to", "compressed-tensors"
        )
        assert ("ignore the global scales" in result.stderr) == warned


def quantized_by_default(model_type, head, format, folder):
    """The outputs of the command and of `save_model`, and the model that they hold."""
    dense = tiny.build(model_type, head)
    dense.save_pretrained(folder / "dense")
    folders.succeed("quantize", folder / "dense", folder / "command", "--device=cpu", "--format", format)
    fp4kit.save_model(model := fp4kit.quantize_model(dense, format), folder / "saved")
    return (folder / "command", folder / "saved"), model


@pytest.mark.parametrize(
    ("model_type", "format", "is_read"),
    [
        ("llama", "nvfp4", True),
        ("mixtral", "mxfp4", True),
        ("qwen3_moe", "nvfp4", False),  # It would ignore the experts' global scales.
        ("gpt2", "nvfp4", False),  # It would give random weights to layers that are no nn.Linear.
        ("gpt2", "mxfp4", False),
        ("granitemoe", "mxfp4", False),  # It would do the same to experts that it expects in stacks.
        ("llama4_text", "nvfp4", False),
    ],
)
def test_transformers_reads_a_default_output_right_or_refuses_it(model_type, format, is_read, tmp_path):
    pytest.importorskip("compressed_tensors")
    outputs, model = quantized_by_default(model_type, "CausalLM", format, tmp_path)
    for folder in outputs:
        tiny.assert_same(fp4kit.load_model(folder), model)
        if not is_read:
            with pytest.raises((RuntimeError, ValueError)):
                tiny.load_dense(type(model), folder, dtype=torch.bfloat16)
            continue
        theirs = tiny.load_dense(type(model), folder, dtype=torch.bfloat16)
        torch.nn.Module.bfloat16(theirs)  # transformers 5.17 leaves the routers as they are stored.
        tiny.outputs(theirs)  # compressed-tensors expands the weights now.
        for name, weight in theirs.named_parameters():
            layer = model.get_submodule(name.rpartition(".")[0])
            if name.endswith("_proj.weight"):
                torch.testing.assert_close(weight, layer.weight.bfloat16(), rtol=2**-6, atol=0)
            elif name.endswith("experts.down_proj"):
                assert torch.equal(weight, fp4kit.dequantize(layer.down, torch.bfloat16))


def test_experts_alone_are_refused_too(tmp_path):
    """In ModelOpt's format, transformers would then find no tensor whose shape it could object to."""
    model = fp4kit.quantize_model(tiny.build("granitemoe"), include="experts")
    fp4kit.save_model(model, tmp_path)
    with pytest.raises(ValueError, match="fp4kit or vLLM"):
        tiny.load_dense(type(model), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "options", "to", "said"),
    [
        ("llama", {"share_global_scales": False}, None, r"global scales differ: .*q_proj \+ k_proj.*up_proj"),
        ("mixtral", {"share_global_scales": False}, None, r"global scales differ: .*experts.0.w1 \+ w3"),
        ("llama", {"exclude": "k_proj"}, None, "differ in format: .*k_proj"),
        ("llama", {"format": "mxfp4"}, "modelopt", "no MXFP4 in ModelOpt's format"),
        ("llama", {}, "quark", "needs calibrated activation scales"),
        ("llama", {"format": "mxfp4", "include": "lm_head"}, "quark", "output layer dense"),
        ("gpt2", {}, "modelopt", "transpose"),
        ("gpt_oss", {"format": "nvfp4"}, None, "gpt-oss's experts only in MXFP4"),
        ("gpt_oss", {"exclude": "layers.0"}, None, "all of gpt-oss's experts packed"),
        ("llava", {"include": "multi_modal_projector"}, None, "build these layers dense: .*linear_1"),
    ],
)
def test_what_an_option_breaks_in_servers_is_said(model_type, options, to, said, tmp_path):
    model = tiny.build(model_type, "ImageTextToText" if model_type == "llava" else "CausalLM")
    with pytest.warns(UserWarning, match=f"vLLM.*{said}"):
        fp4kit.save_model(fp4kit.quantize_model(model, **options), tmp_path, to=to)
    tiny.assert_same(fp4kit.load_model(tmp_path), model)


def test_convert_keeps_unshared_scales_and_names_them(tmp_path):
    source = folders.dense(tmp_path / "dense")
    folders.succeed("quantize", source, tmp_path / "fp4", "--no-share-global-scales", "--to", "modelopt")
    result = folders.succeed("convert", tmp_path / "fp4", tmp_path / "again", "--to", "modelopt")
    assert "self_attn.k_proj + q_proj + v_proj and 1 more" in result.stderr
    assert folders.contents(tmp_path / "again") == folders.contents(tmp_path / "fp4")


def test_the_index_lists_every_tensor_and_their_total_size(tmp_path):

    fp4kit.save_model(folders.load(DATA / "ct_nvfp4"), tmp_path, shard_bytes=40_000)
    index, stored = json.loads((tmp_path / folders.INDEX).read_text()), folders.tensors(tmp_path)
    assert len(set(index["weight_map"].values())) > 1
    assert index["weight_map"].keys() == stored.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored.values())
