import copy
import gc
import sys
import weakref

import folders
import oracle
import pytest
import tiny
import torch
from torch import nn

import fp4kit

pytestmark = pytest.mark.once_on_cpu


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 5, bias=False))


def assert_same_function(model, expected, device="cpu"):
    x = torch.randn(2, 3, 64)
    with torch.no_grad():
        torch.testing.assert_close(model(x.to(device)).cpu(), expected(x), rtol=1e-4, atol=1e-4)


def held_bytes(model):
    storages = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("make", "paths"),
    [
        (mlp, {"0", "2"}),
        (lambda: nn.Linear(64, 7), {""}),
        (lambda: nn.TransformerEncoderLayer(64, 2, 96, batch_first=True), {"linear1", "linear2"}),
    ],
)
def test_plain_modules(make, paths, format, device):
    dense = make().eval()
    model = fp4kit.quantize_model(copy.deepcopy(dense).to(device), format)
    assert tiny.fp4_paths(model) == paths
    assert_same_function(model, tiny.twin(dense, paths, format), device)


def test_a_plain_module_needs_nothing_of_transformers(monkeypatch):
    """Not even when some version of it is imported, which may be too old for us."""
    monkeypatch.setitem(sys.modules, "fp4kit.integrations.hf", None)
    assert tiny.fp4_paths(fp4kit.quantize_model(mlp())) == {"0", "2"}
    model = tiny.build("llama")
    with pytest.raises(ImportError):
        fp4kit.quantize_model(model)
    assert not tiny.fp4_paths(model)


def test_a_shared_module_stays_shared():
    dense = nn.Sequential(shared := nn.Linear(64, 64), nn.Tanh(), shared)
    model = fp4kit.quantize_model(copy.deepcopy(dense))
    assert model[0] is model[2]
    assert_same_function(model, tiny.twin(dense, ["0"]))


def test_hooks_still_run_and_can_be_removed():
    model = mlp()
    expected = tiny.twin(model, ["0", "2"])
    handle = model[2].register_forward_hook(lambda module, inputs, y: 3 * y)
    fp4kit.quantize_model(model)
    assert_same_function(model, lambda x: 3 * expected(x))
    handle.remove()
    assert_same_function(model, expected)


def test_layers_that_are_not_whole_blocks_are_named():
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 8))
    with pytest.warns(UserWarning, match="not whole blocks of 32: 1"):
        assert tiny.fp4_paths(fp4kit.quantize_model(model, "mxfp4")) == {"0"}


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "gemma4_text"])
def test_a_meta_model_takes_a_state(model_type, format):
    dense = tiny.build(model_type)
    source = fp4kit.quantize_model(copy.deepcopy(dense), format)
    model = fp4kit.quantize_model(copy.deepcopy(dense).to("meta"), format)
    model.load_state_dict(source.state_dict(), assign=True)
    for name, buffer in list(model.named_buffers()):
        if buffer.is_meta:  # in no state, such as the rotary frequencies
            path, _, last = name.rpartition(".")
            setattr(model.get_submodule(path), last, dense.get_buffer(name))
    tiny.assert_same(model, tiny.twin(dense, tiny.fp4_paths(source), format))


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ({"include": "layers.0.mlp"}, "0.mlp.experts 0.mlp.shared_expert.gate_proj"),
        ({"include": "layers.0.mlp", "exclude": "mlp.gate"}, "0.mlp.experts 0.mlp.shared_expert.gate_proj"),
        ({"include": ["layers.1.*.q_proj", "layers.0.*.experts"]}, "1.self_attn.q_proj 0.mlp.experts"),
        ({"include": "1.mlp.shared_expert_gate"}, "1.mlp.shared_expert_gate"),
    ],
)
def test_filters(filters, names):
    model = fp4kit.quantize_model(tiny.build("qwen2_moe"), **filters)
    found = {path for path in tiny.fp4_paths(model) if not path.endswith(("up_proj", "down_proj"))}
    assert found == {f"model.layers.{name}" for name in names.split()}


@pytest.mark.parametrize("filters", [{"include": "mlp.gate"}, {"exclude": "mlp.gate"}, {"include": "proj"}])
def test_a_pattern_matches_only_whole_names(filters):
    with pytest.raises(ValueError, match="matches no module"):
        fp4kit.quantize_model(tiny.build("llama"), **filters)


@pytest.mark.parametrize(
    ("model_type", "head", "path"),
    [
        ("llama", "CausalLM", "lm_head"),
        ("llama", "SequenceClassification", "score"),
        ("hunyuan_v1_moe", "CausalLM", "model.layers.0.mlp.gate.wg"),
    ],
)
def test_heads_and_routers_are_kept(model_type, head, path):
    assert type(fp4kit.quantize_model(tiny.build(model_type, head)).get_submodule(path)) is nn.Linear


def test_experts_with_a_further_step_are_kept():
    model = tiny.build("mixtral")
    model.model.layers[0].mlp.experts.has_post_expert_norm = True
    with pytest.warns(UserWarning, match="their kind is unknown: model.layers.0.mlp.experts"):
        assert tiny.fp4_paths(fp4kit.quantize_model(model, include="experts")) == {
            "model.layers.1.mlp.experts"
        }


def test_adapters_are_kept(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.build("llama"), peft.LoraConfig(r=16, target_modules=["q_proj"]))
    assert not [path for path in tiny.fp4_paths(fp4kit.quantize_model(model)) if "lora" in path]
    with pytest.raises(ValueError, match="has an adapter"):
        model.get_base_model().save_pretrained(tmp_path)


def test_mse_is_the_rule_of_quantize(format):
    dense = nn.Linear(64, 32)
    values = oracle.decode(fp4kit.quantize_model(dense, format, rule="mse").fp4_weight)
    assert torch.equal(values, oracle.decode(fp4kit.quantize(dense.weight, format, rule="mse")))
    assert (values - dense.weight).norm() < (tiny.rounded(dense.weight, format) - dense.weight).norm()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_bad_weights_leave_the_model_as_it_was(value, format):
    model = tiny.build("mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[3, 5, 7] = value
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts.3.down_proj hold NaN or Inf"):
        fp4kit.quantize_model(model, format)
    assert not tiny.fp4_paths(model)


def test_weights_that_are_quantized_otherwise_are_named():
    model = mlp()
    model[2].to(torch.float8_e4m3fn)
    with pytest.raises(TypeError, match=r"the weights of 2 must be .*, got torch\.float8_e4m3fn"):
        fp4kit.quantize_model(model)
    assert not tiny.fp4_paths(model)


def test_save_model_takes_no_name_for_a_tokenizer(tmp_path):
    with pytest.raises(TypeError, match="tokenizer must be a tokenizer or a processor, got str"):
        fp4kit.save_model(fp4kit.quantize_model(tiny.build("llama")), tmp_path, tokenizer="gpt2")


def test_a_second_call_quantizes_only_what_is_left(device, tmp_path):
    dense = tiny.build("llama")
    model = fp4kit.quantize_model(copy.deepcopy(dense), "mxfp4", include=["k_proj", "up_proj"])
    first = tiny.fp4_paths(model)
    fp4kit.quantize_model(model)
    expected = tiny.twin(tiny.twin(dense, first, "mxfp4"), tiny.fp4_paths(model) - first)
    fp4kit.save_model(model, tmp_path)
    for own in model, fp4kit.load_model(tmp_path):
        tiny.assert_same(own.to(device), expected)
    with pytest.raises(ValueError, match="no layer that is left"):
        fp4kit.quantize_model(model)


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "gemma4_text"])
def test_dense_weights_are_freed_and_never_come_back(model_type, device):
    model = tiny.build(model_type).to(device)
    storages = {name: weakref.ref(own.untyped_storage()) for name, own in model.named_parameters()}
    paths = tiny.fp4_paths(fp4kit.quantize_model(model))
    gc.collect()
    alive = [name for name, own in storages.items() if name.rpartition(".")[0] in paths and own()]
    assert all(name.endswith(".bias") for name in alive), alive
    before = held_bytes(model)
    tiny.outputs(model)
    assert held_bytes(model) == before


@pytest.mark.parametrize("cast", [lambda model: model.half(), lambda model: model.to(torch.bfloat16)])
def test_casts_leave_the_scales_alone(cast, device, tmp_path):
    fp4kit.save_model(
        fp4kit.quantize_model(tiny.build("gpt_oss").to(device), "nvfp4", include=["*", "self_attn"]), tmp_path
    )
    model = fp4kit.load_model(tmp_path, device=device)
    before = {name: own.clone() for name, own in model.named_buffers() if "scale" in name or "codes" in name}
    assert tiny.outputs(cast(model)).isfinite().all()
    torch.testing.assert_close({name: model.get_buffer(name) for name in before}, before, rtol=0, atol=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_generate(model_type, cache, device):
    dense = tiny.build(model_type)
    model = fp4kit.quantize_model(copy.deepcopy(dense).to(device))
    options = {"cache_implementation": cache, "max_new_tokens": 5, "disable_compile": True}
    found, expected = (
        own.generate(**tiny.inputs(own), output_logits=True, return_dict_in_generate=True, **options).logits
        for own in (model, tiny.twin(dense, tiny.fp4_paths(model)))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_converting_an_encoder_decoders_own_head_keeps_its_other_ties(model_type, tmp_path):
    model = fp4kit.quantize_model(tiny.build(model_type, "Seq2SeqLM"), include=["*", "lm_head"])
    fp4kit.save_model(model, tmp_path / "saved")
    folders.succeed("convert", tmp_path / "saved", tmp_path / "converted", "--to", "modelopt")
    tiny.assert_same(fp4kit.load_model(tmp_path / "converted"), model)


def test_the_dense_experts_of_a_partly_fp4_layer_share_their_global_scales(tmp_path):
    tiny.build("qwen3_moe").save_pretrained(tmp_path / "dense")
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt", lambda key, _: ".experts.0." in key)
    state = fp4kit.quantize_model(fp4kit.load_model(tmp_path / "fp4")).state_dict()
    gate, up = (state[f"model.layers.0.mlp.experts.stacks.{role}.1.global_scale"] for role in ("gate", "up"))
    assert gate == up
