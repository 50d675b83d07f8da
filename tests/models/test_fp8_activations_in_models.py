"""`activations="fp8"` reaches every layer of a model, and no checkpoint. The forced reference rounds."""

import folders
import fp8_oracle
import pytest
import tiny
import torch
from blocks import MLP, Attention
from operands import (
    BF16,
    FP32,
    assert_fp8_contract,
    assert_same_bytes,
    assert_within,
    each,
    random_experts,
    random_floats,
    random_fp4,
    random_routing,
)
from torch.testing import assert_close

import fp4kit

transformers = pytest.importorskip("transformers")

FP8 = {"activations": "fp8"}


@pytest.fixture
def rounding():
    with fp4kit.use_backend("reference"):
        yield


def activations(model):
    return {module.activations for module in model.modules() if hasattr(module, "activations")}


@pytest.mark.usefixtures("rounding")
def test_a_layer_rounds_and_ignores_a_scale_for_nvfp4(format):
    x, w = random_floats((9, 64), BF16, "cpu"), random_fp4(format, (8, 64), "cpu")
    layer = fp4kit.FP4Linear(w, activation_scale=torch.tensor(0.01), **FP8)
    assert_fp8_contract(layer(x), True, "linear", x, w)
    assert repr(layer).endswith("activations=fp8)")


@pytest.mark.usefixtures("rounding")
@each("make", [MLP, Attention])
@torch.no_grad()
def test_fused_layers_round_as_separate_ones_do(make, format):
    x, dense = torch.randn(5, 64), make()
    exact = fp4kit.quantize_model(make(), format)
    exact.load_state_dict((fused := fp4kit.quantize_model(dense, format, **FP8)).state_dict())
    assert type(fused) is not make
    assert_close(fused(x), make.forward(fused, x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(fused(x)[0], exact(x)[0], rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("rounding")
def test_experts_round_both_matmuls(format):
    x, routing = random_floats((6, 128), FP32, "cpu"), random_routing((6,), "cpu")
    weights = random_experts(format, "cpu")
    expected = fp8_oracle.moe(fp8_oracle.ROUNDED, fp8_oracle.ROUNDED, x, *weights, *routing)
    assert_within(fp4kit.FP4Experts(*weights, **FP8)(x, *routing), *expected)


@pytest.mark.usefixtures("rounding")
def test_experts_that_a_hook_keeps_unfused_round_too():
    experts = fp4kit.quantize_model(tiny.build("qwen3_moe"), **FP8).model.layers[0].mlp.experts
    x = random_floats((6, experts.gate.shape[-1]), FP32, "cpu")
    routing = random_routing((6,), "cpu", len(experts.gate), top_k=2)
    fused, calls = experts(x, *routing), []
    experts.act_fn.register_forward_hook(lambda *_: calls.append(1))
    assert_close(experts(x, *routing), fused)
    assert calls
    with pytest.raises(ValueError, match="when x is already an FP4Tensor"):
        experts(fp4kit.quantize(x), *routing)


def test_k_needs_only_the_weights_blocks():
    model = fp4kit.quantize_model(torch.nn.Sequential(torch.nn.Linear(48, 8)), **FP8)
    assert activations(model) == {"fp8"}


@each("model_type settings", [("llama", {}), ("qwen3_moe", {}), ("qwen3_moe", {"hidden_act": "sigmoid"})])
def test_the_option_is_chosen_at_loading_and_never_saved(model_type, settings, format, tmp_path):
    dense = tiny.build(model_type, **settings)
    dense.save_pretrained(tmp_path / "dense")
    for name, options in {"fp8": FP8, "exact": {}}.items():
        config = fp4kit.FP4Config(format, **options)
        model = type(dense).from_pretrained(tmp_path / "dense", quantization_config=config)
        assert activations(model) == {options.get("activations")}
        model.save_pretrained(tmp_path / name)
    files = [
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("fp8", "exact")
    ]
    assert files[0] == files[1]

    exact, permitted = (folders.load(tmp_path / "fp8", **options) for options in ({}, FP8))
    assert (activations(exact), activations(permitted)) == ({None}, {"fp8"})
    expected = tiny.outputs(exact)
    with fp4kit.use_backend(None):
        assert_same_bytes(tiny.outputs(permitted), tiny.outputs(exact))
    with fp4kit.use_backend("reference"):
        assert 1e-4 < (tiny.outputs(permitted) - expected).norm() / expected.norm() < 0.2


def test_a_rule_is_refused_before_any_work(tmp_path):
    for call in (
        fp4kit.FP4Config,
        lambda **options: fp4kit.FP4Linear.from_linear(torch.nn.Linear(32, 8), **options),
        lambda **options: fp4kit.FP4Experts(*random_experts("nvfp4", "cpu"), **options),
        lambda **options: fp4kit.quantize_model(MLP(), **options),
        lambda **options: fp4kit.load_model(tmp_path / "absent", **options),
    ):
        with pytest.raises(ValueError, match=r"^activation_rule must be None for fp8"):
            call(activation_rule="even", **FP8)
