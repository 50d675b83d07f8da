"""Each way to an FP4 model gives the dense model of the quantized values, whatever the architecture."""

import copy

import pytest
import tiny
import torch
from typer.testing import CliRunner

import fp4kit
from fp4kit.cli import app

pytestmark = pytest.mark.once_on_cpu

# Its head, and how many FP4 modules it has.
ARCHITECTURES = {
    "llama": ("CausalLM", 14),
    "phi3": ("CausalLM", 8),  # fused projections
    "gpt2": ("CausalLM", 8),  # transposed weights
    "qwen3_next": ("CausalLM", 15),  # linear attention, and shared experts
    "mixtral": ("CausalLM", 10),  # stored under other names
    "granitemoe": ("CausalLM", 10),  # stacks that are stored as `input_linear.weight`
    "gpt_oss": ("CausalLM", 2),  # interleaved stacks with biases
    "llama4_text": ("CausalLM", 16),  # experts without ids
    "deepseek_v3": ("CausalLM", 17),
    "gemma4_text": ("CausalLM", 21),  # GELU experts
    "nemotron_h": ("CausalLM", 11),  # experts without a gate
    "t5": ("Seq2SeqLM", 32),
    "llava": ("ImageTextToText", 14),  # stored under other prefixes
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def case(request):
    """The dense model, the same quantized, and what that must equal."""
    head, count = ARCHITECTURES[request.param]
    dense = tiny.build(request.param, head)
    quantized = fp4kit.quantize_model(copy.deepcopy(dense))
    assert len(tiny.fp4_paths(quantized)) == count
    format = "mxfp4" if request.param == "gpt_oss" else "nvfp4"
    return dense, quantized, tiny.twin(dense, tiny.fp4_paths(quantized), format)


def quantize_command(*arguments):
    result = CliRunner().invoke(app, ["quantize", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_quantize_model(case, device):
    dense, _, expected = case
    tiny.assert_same(fp4kit.quantize_model(copy.deepcopy(dense).to(device)), expected)


@pytest.mark.filterwarnings("error:.*fp4kit", "ignore:.*transformers' own loaders", "ignore:vLLM")
@pytest.mark.parametrize("to", [None, "compressed-tensors", "modelopt", "quark"])
def test_save_and_load(case, to, device, tmp_path):
    _, quantized, expected = case
    fp4kit.save_model(quantized, tmp_path, to=to, shard_bytes=30_000)
    loaded = fp4kit.load_model(tmp_path, device=device)
    assert tiny.fp4_paths(loaded) == tiny.fp4_paths(quantized)
    tiny.assert_same(loaded, expected)


def test_quantizing_a_folder(case, device, tmp_path):
    dense, quantized, expected = case
    dense.save_pretrained(tmp_path / "dense", max_shard_size=100_000)
    quantize_command(tmp_path / "dense", tmp_path / "fp4")
    options = {"quantization_config": fp4kit.FP4Config(), "device_map": device}
    for model in (
        fp4kit.load_model(tmp_path / "fp4", device=device),
        type(dense).from_pretrained(tmp_path / "dense", **options),
    ):
        assert tiny.fp4_paths(model) == tiny.fp4_paths(quantized)
        tiny.assert_same(model, expected)


def test_a_producers_layout(case, device, tmp_path):
    dense = case[0]
    if dense.config.model_type in ("gpt2", "granitemoe"):
        pytest.skip("producers quantize only linear layers, and stacks under transformers' names")
    dense.save_pretrained(tmp_path / "dense")
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt")
    model = fp4kit.load_model(tmp_path / "fp4", device=device)
    if dense.config.model_type in ("llava", "gpt_oss"):  # Producers also quantize what servers build dense.
        assert tiny.fp4_paths(model) > tiny.fp4_paths(case[1])
    else:
        assert tiny.fp4_paths(model) == tiny.fp4_paths(case[1])
    tiny.assert_same(model, tiny.load_dense(type(dense), tmp_path / "dense"))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_mxfp4(model_type, device, tmp_path):
    dense = tiny.build(model_type)
    model = fp4kit.quantize_model(copy.deepcopy(dense), "mxfp4", include="experts")
    fp4kit.save_model(model, tmp_path)
    expected = tiny.twin(dense, [f"model.layers.{layer}.mlp.experts" for layer in (0, 1)], "mxfp4")
    tiny.assert_same(fp4kit.load_model(tmp_path, device=device), expected)


def test_experts_with_gate_and_up_in_one_matrix(device, tmp_path):
    def fused(tensors):
        for key in [key for key in tensors if ".experts." in key and "gate_proj" in key]:
            halves = tensors.pop(key), tensors.pop(key.replace("gate_proj", "up_proj"))
            tensors[key.replace("gate_proj", "gate_up_proj")] = torch.cat(halves)
        return tensors

    expected = tiny.build("qwen3_moe")
    expected.save_pretrained(tmp_path / "dense")
    tiny.rewrite(tmp_path / "dense", fused)
    chosen = lambda key, _: ".experts." in key  # noqa: E731
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "compressed-tensors", chosen)
    for name, stack in expected.named_parameters():
        if ".experts." in name:
            stack.data = torch.stack([tiny.rounded(matrix) for matrix in stack])
    tiny.assert_same(fp4kit.load_model(tmp_path / "fp4", device=device), expected)


def test_some_experts_left_dense(device, tmp_path):
    dense = tiny.build("mixtral")
    dense.save_pretrained(tmp_path / "dense")
    chosen = lambda key, _: ".experts." in key and "2.w3" not in key  # noqa: E731
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt", chosen)
    fp4kit.save_model(fp4kit.load_model(tmp_path / "fp4"), tmp_path / "again")
    for folder in "fp4", "again":
        model = fp4kit.load_model(tmp_path / folder, device=device)
        tiny.assert_same(model, tiny.load_dense(type(dense), tmp_path / "dense"))


@pytest.mark.parametrize(
    ("model_type", "head", "path"),
    [
        ("gemma2", "CausalLM", "lm_head"),
        ("t5", "Seq2SeqLM", "lm_head"),  # the same setting scales its logits
        ("bart", "Seq2SeqLM", "lm_head"),  # and here ties three embeddings
        ("bert", "MaskedLM", "cls.predictions.decoder"),  # its bias is tied too
    ],
)
def test_a_quantized_head_leaves_its_embedding_alone(model_type, head, path, device, tmp_path):
    dense = tiny.build(model_type, head)
    dense.save_pretrained(tmp_path / "dense")
    quantize_command(tmp_path / "dense", tmp_path / "streamed", "--include", path)
    model = fp4kit.quantize_model(copy.deepcopy(dense), include=path)
    fp4kit.save_model(model, tmp_path / "saved")
    for own in model, fp4kit.load_model(tmp_path / "saved"), fp4kit.load_model(tmp_path / "streamed"):
        own.tie_weights()
        tiny.assert_same(own.to(device), tiny.twin(dense, [path]))


def test_an_fp8_head_does_not_overwrite_the_embedding_that_the_config_ties(device, tmp_path):
    expected = tiny.build("gemma2")
    expected.save_pretrained(tmp_path / "dense")
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt")
    head = (expected.lm_head.weight.detach() * 64).to(torch.float8_e4m3fn)
    stored = {"lm_head.weight": head, "lm_head.weight_scale": torch.tensor(1 / 64)}
    tiny.rewrite(tmp_path / "fp4", lambda tensors: tensors | stored)
    expected = tiny.load_dense(type(expected), tmp_path / "dense")
    expected.lm_head.weight = torch.nn.Parameter(head.float() / 64)
    tiny.assert_same(fp4kit.load_model(tmp_path / "fp4", device=device), expected)


def test_an_fp4_embedding_is_expanded_for_its_tied_head_too(device, tmp_path):
    dense = tiny.build("gemma2")
    dense.save_pretrained(tmp_path / "dense")
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt", lambda _, tensor: tensor.dim() == 2)
    with pytest.warns(UserWarning, match="expands these FP4 weights.*embed_tokens"):
        model = fp4kit.load_model(tmp_path / "fp4", device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tiny.assert_same(model, tiny.load_dense(type(dense), tmp_path / "dense"))


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("nomic_bert", "MaskedLM"),  # q, k and v are stored as one matrix
        ("minimax_m3_vl", "ImageTextToText"),  # the model has gate and up as one
        ("qwen3_omni_moe_thinker", "ImageTextToText"),  # its blocks initialize their experts' weights
    ],
)
def test_a_producers_layers_that_are_not_the_models(model_type, head, device, tmp_path):
    if model_type not in tiny.transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    dense = tiny.build(model_type, head)
    dense.save_pretrained(tmp_path / "dense")
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt")
    model = fp4kit.load_model(tmp_path / "fp4", device=device)
    tiny.assert_same(model, tiny.load_dense(type(dense), tmp_path / "dense"))
