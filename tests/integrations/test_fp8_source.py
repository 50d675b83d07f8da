"""Quantizing an FP8 checkpoint gives what quantizing its dense twin gives."""

import copy

import folders
import packers
import pytest
import tiny
import torch

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:.*(vLLM|transformers' own|written dense)")
MODELS = {
    "biases": ("llama", (32, 48), r"_proj\."),
    "experts": ("qwen3_moe", (128, 128), r"_proj\."),
    "latent attention": ("deepseek_v3", (1, 32), r"_proj\w*\."),
    "transposed stacks": ("gpt_oss", (32, 32), r"experts\.\w+_proj$"),
    "stacks of linear layers": ("granitemoe", (32, 32), r"put_linear\."),
}


def sources(name, root):
    model_type, block, pattern = MODELS[name]
    folders.dense(dense := root / "dense")  # This gives it a tokenizer.
    tiny.build(model_type).bfloat16().save_pretrained(dense)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    return dense, packers.pack(
        dense, root / "fp8", {pattern: packers.fp8(block)}, quantization_config=settings
    )


def quantized(source, *flags):
    folders.succeed("quantize", source, out := source.with_suffix(".fp4"), "--device=cpu", *flags)
    return out


def assert_same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_the_command(name, tmp_path):
    wanted, found = map(quantized, sources(name, tmp_path))
    assert folders.contents(found) == folders.contents(wanted)


@pytest.mark.slow(quick=2)
@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained(name, tmp_path):
    config = fp4kit.FP4Config(exclude="layers.0")
    wanted, found = (
        tiny.transformers.AutoModelForCausalLM.from_pretrained(
            own, quantization_config=config, dtype=torch.float32
        )
        for own in sources(name, tmp_path)
    )
    assert tiny.fp4_paths(found) == tiny.fp4_paths(wanted) != set()
    tiny.assert_same(found, wanted)


@pytest.mark.parametrize(("name", "dtype"), [("experts", torch.float8_e4m3fn), ("biases", torch.bfloat16)])
def test_layers_that_are_left_out_keep_their_values(name, dtype, tmp_path):
    """They stay FP8 if their blocks are those that servers read."""
    wanted, found = (quantized(source, "--exclude=layers.0") for source in sources(name, tmp_path))
    assert folders.tensors(found)["model.layers.0.self_attn.q_proj.weight"].dtype == dtype
    tiny.assert_same(folders.load(found), folders.load(wanted))


@pytest.mark.slow(quick=2)
@pytest.mark.filterwarnings("ignore:.*has no FP4 layers")
@pytest.mark.parametrize("name", ["experts", "transposed stacks", "stacks of linear layers"])
def test_fp8_experts_load_as_ordinary_ones(name, tmp_path):
    wanted, found = map(folders.load, sources(name, tmp_path))
    assert_same_state(found, wanted)

    found.save_pretrained(tmp_path / "saved")
    reloaded, report = type(found).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    assert_same_state(reloaded, wanted)

    # Trainer resumes like this.
    for weight in found.parameters():
        weight.data.zero_()
    found.load_state_dict(folders.tensors(tmp_path / "saved"), strict=False)
    assert_same_state(*map(fp4kit.quantize_model, (found, wanted)))


@pytest.mark.parametrize("name", ["experts", "transposed stacks"])
def test_a_state_of_0_1_0_with_linear_layers_for_each_fp8_expert(name, tmp_path):
    _, source = sources(name, tmp_path)
    model = folders.load(quantized(source, "--exclude=layers.0"))
    wanted = copy.deepcopy(model)
    prefix = "model.layers.0.mlp.experts."
    old = {key: own for key, own in wanted.state_dict().items() if not key.startswith(prefix)}
    for key, stack in wanted.get_submodule(prefix[:-1]).named_parameters():
        kind = "bias" if "bias" in key else "weight"
        stack = stack.mT if name == "transposed stacks" and kind == "weight" else stack
        halves = (stack[:, 0::2], stack[:, 1::2]) if name == "transposed stacks" else stack.chunk(2, 1)
        parts = {"down": stack} if "down" in key else dict(zip(("gate", "up"), halves, strict=True))
        for role, part in parts.items():
            old |= {f"{prefix}stacks.{role}.{expert}.{kind}": own for expert, own in enumerate(part)}
        model.get_parameter(prefix + key).data.zero_()
    model.load_state_dict(old)
    assert_same_state(model, wanted)


@pytest.mark.parametrize("size", [1, 64])
def test_fp8s_activation_scales_do_not_become_nvfp4s(size, tmp_path):
    _, source = sources("biases", tmp_path)
    folders.change(source, {"model.layers.0.mlp.up_proj.input_scale": torch.ones(size)})
    assert not [
        key
        for key in folders.tensors(quantized(source, "--to=modelopt"))
        if "input_" in key and "scale" in key
    ]


@pytest.mark.slow(quick=1)
@pytest.mark.parametrize("name", ["biases", "experts"])
def test_calibrating(name, tmp_path):
    dense, source = sources(name, tmp_path)
    (text := tmp_path / "text.txt").write_text(bytes(torch.randint(32, 127, (4096,)).tolist()).decode())
    wanted, found = (
        quantized(own, "--calibrate", f"--text={text}", "--tokens=1024") for own in (dense, source)
    )
    assert folders.contents(found) == folders.contents(wanted)


def test_an_fp4_source_is_refused(tmp_path):
    result = folders.run("quantize", folders.DATA / "modelopt_mixed", tmp_path / "out")
    assert (result.exit_code, "is already nvfp4" in result.stderr) == (1, True)
