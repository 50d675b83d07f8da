"""transformers' own entry points, with FP4Config."""

import copy
import pickle
from pathlib import Path

import folders
import numpy as np
import pytest
import tiny
import torch

import fp4kit

transformers = tiny.transformers
pytestmark = pytest.mark.once_on_cpu

DATA = Path(__file__).parents[1] / "data" / "producers"
SAMPLES = sorted(own.parent.name for own in DATA.glob("*/expected.npz") if "awq" not in own.parent.name)


def load(folder, head="CausalLM", config=None, **options):
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    options = {"quantization_config": config or fp4kit.FP4Config(), "dtype": torch.float32} | options
    return auto.from_pretrained(folder, **options)


def assert_gives_the_samples_logits(model, name):
    sample = {key: torch.from_numpy(own) for key, own in np.load(DATA / name / "expected.npz").items()}
    with torch.no_grad():
        logits = model(sample["input_ids"].to(model.device), use_cache=False).logits
    assert tiny.fp4_paths(model)
    torch.testing.assert_close(logits.cpu(), sample["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(name, device):
    assert_gives_the_samples_logits(load(DATA / name, device_map=device), name)


@pytest.mark.parametrize("device_map", [None, "auto", {"model": "cpu", "lm_head": "cpu"}])
def test_device_maps(device_map):
    assert_gives_the_samples_logits(load(DATA / "gpt_oss_mxfp4", device_map=device_map), "gpt_oss_mxfp4")


def test_offloading_is_refused_only_for_fp4_layers(tmp_path):
    options = {"offload_folder": tmp_path, "device_map": {"model": "cpu", "lm_head": "disk"}}
    assert_gives_the_samples_logits(load(DATA / "ct_nvfp4", **options), "ct_nvfp4")
    with pytest.raises(ValueError, match="is offloaded"):
        load(DATA / "ct_nvfp4", offload_folder=tmp_path, device_map={"model": "disk", "lm_head": "cpu"})


@pytest.mark.parametrize(
    ("option", "value"),
    [("torch_dtype", "float16"), ("subfolder", "other"), ("variant", "other")],
)
def test_load_model_refuses_options_that_it_would_not_follow(option, value):
    with pytest.raises(TypeError, match=f"load_model takes no {option};"):
        fp4kit.load_model(DATA / "ct_mixed", **{option: value})


def test_a_dense_tensor_of_another_shape_is_refused(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    tiny.rewrite(tmp_path, lambda tensors: tensors | {"model.norm.weight": torch.ones(63)})
    with pytest.raises((ValueError, RuntimeError), match=r"has shape|mismatched_sizes"):
        load(tmp_path)


def test_a_config_with_a_huge_size_is_refused_before_that_is_allocated(tmp_path):
    folder = folders.copy("ct_nvfp4", tmp_path / "model")
    folders.edit_json(folder / "config.json", lambda config: config.update(vocab_size=2**40))
    with pytest.raises(ValueError, match=r"model.safetensors: .* has shape \[128, 128\], but config.json"):
        fp4kit.load_model(folder)


def test_weights_that_are_not_finite_are_named_with_their_file(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    name = "model.layers.1.mlp.up_proj"
    tiny.rewrite(tmp_path, lambda tensors: tensors | {f"{name}.weight": tensors[f"{name}.weight"] / 0})
    with pytest.raises(ValueError, match=f"model.safetensors: the weights of {name} hold NaN or Inf"):
        load(tmp_path)


def test_transformers_own_parallelism_is_refused():
    """It would treat each rank's whole result as a part."""
    from transformers.distributed import DistributedConfig

    for loader in load, fp4kit.load_model:
        with pytest.raises(ValueError, match=r"use fp4kit\.parallel\.load_model"):
            loader(DATA / "ct_nvfp4", distributed_config=DistributedConfig(tp_size=1))


def test_a_loaded_model_can_be_copied():
    model = load(DATA / "modelopt_nvfp4_moe")
    for own in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_gives_the_samples_logits(own, "modelopt_nvfp4_moe")


@pytest.mark.parametrize("head", ["", "SequenceClassification"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_other_heads(head, is_packed, tmp_path):
    tiny.build("mixtral", pad_token_id=0).save_pretrained(tmp_path / "dense")
    if is_packed:
        tiny.produce(tmp_path / "dense", tmp_path / "fp4", "compressed-tensors")
    model = load(tmp_path / ("fp4" if is_packed else "dense"), head)
    expected = tiny.load_dense(type(model), tmp_path / "dense")
    if head:
        expected.score = model.score
    assert len(tiny.fp4_paths(model)) == 10
    expected = expected if is_packed else tiny.twin(expected, tiny.fp4_paths(model))
    fp4kit.save_model(model, tmp_path / "again")
    for own in model, fp4kit.load_model(tmp_path / "again"):
        tiny.assert_same(own, expected)


def test_the_language_model_of_a_multimodal_checkpoint(tmp_path):
    tiny.build("qwen3_5_moe", "ImageTextToText").save_pretrained(tmp_path / "dense")
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt")
    with pytest.warns(UserWarning, match="leaves out what Qwen3_5MoeForCausalLM does not run.*visual"):
        model = load(tmp_path / "fp4")
    tiny.assert_same(model, tiny.load_dense(type(model), tmp_path / "dense"))


def test_layers_that_the_architecture_keeps_in_float32(tmp_path):
    tiny.build("t5", "Seq2SeqLM").save_pretrained(tmp_path)
    mlp = load(tmp_path, "Seq2SeqLM", dtype=torch.float16).encoder.block[0].layer[1].DenseReluDense
    assert mlp(torch.ones(1, 64, dtype=torch.float16)).dtype == torch.float32


def test_a_recipe_applies_to_a_dense_checkpoint_and_can_be_used_again(tmp_path):
    dense, config = tiny.build("llama"), fp4kit.FP4Config("mxfp4", include="mlp", exclude="layers.0")
    dense.save_pretrained(tmp_path)
    paths = [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")]
    for own in config, config, fp4kit.FP4Config.from_dict(config.to_dict()):
        tiny.assert_same(load(tmp_path, config=own), tiny.twin(dense, paths, "mxfp4"))


def test_pipeline(device):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(128)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sample = np.load(DATA / "modelopt_nvfp4" / "expected.npz")
    pipeline = transformers.pipeline(
        "text-generation",
        str(DATA / "modelopt_nvfp4"),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words),
        model_kwargs={"quantization_config": fp4kit.FP4Config()},
        dtype=torch.float32,
        device=device,
    )
    prompt = " ".join(f"w{token}" for token in sample["input_ids"][0])
    text = pipeline(prompt, max_new_tokens=1, do_sample=False)[0]["generated_text"]
    assert text.removeprefix(prompt).strip() == f"w{sample['logits'][0, -1].argmax()}"


def test_calls_without_our_config_are_unaffected(tmp_path):
    load(DATA / "ct_nvfp4")
    dense = tiny.build("llama")
    dense.save_pretrained(tmp_path)
    model = tiny.load_dense(type(dense), tmp_path)
    assert getattr(model, "hf_quantizer", None) is None
    assert torch.equal(tiny.outputs(model), tiny.outputs(dense))
    pytest.importorskip("compressed_tensors")
    theirs = tiny.load_dense(type(dense), DATA / "ct_nvfp4")
    assert type(theirs.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert not tiny.fp4_paths(theirs)
