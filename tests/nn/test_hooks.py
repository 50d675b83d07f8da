"""Hooks and replaced methods have the effect that they have on a dense model with the same values."""

import copy
import functools
import pickle
import types

import pytest
import tiny
import torch
from operands import each
from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.utils import parametrize
from twins import dense_twin, twins

import fp4kit

pytestmark = pytest.mark.once_on_cpu
transformers = pytest.importorskip("transformers")


def assert_as_dense(model_type, change, before, gradients=False):
    """`change` is given the first decoder layer. The quantized model is returned."""
    model = tiny.build(model_type)
    dense, layers = copy.deepcopy(model), "model.layers.0"
    if before:
        change(model.get_submodule(layers))
    dense = dense_twin(dense, fp4kit.quantize_model(model))
    if not before:
        change(model.get_submodule(layers))
    run = embedding_gradient if gradients else tiny.outputs
    unchanged = run(dense)
    change(dense.get_submodule(layers))
    expected = run(dense)
    assert not torch.allclose(expected, unchanged, rtol=1e-3, atol=1e-3)
    with torch.inference_mode(not gradients):
        torch.testing.assert_close(run(model), expected, rtol=1e-4, atol=1e-4)
    return model


def embedding_gradient(model):
    ids = tiny.inputs(model)["input_ids"]
    return torch.autograd.grad(model(ids, labels=ids).loss, model.get_input_embeddings().weight)[0]


def zero_input(module, args):
    args[0][..., :32] = 0


def zero_input_afterwards(module, args, result):
    args[0][..., :32] = 0


def zero_result(module, args, result):
    result[..., :32] = 0


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


FORWARD_HOOKS = {
    "input": lambda own: own.register_forward_pre_hook(zero_input),
    "result": lambda own: own.register_forward_hook(zero_result, always_call=True),
    "kwargs": lambda own: own.register_forward_pre_hook(lambda _, a, k: ((a[0] * 2,), k), with_kwargs=True),
}
BACKWARD_HOOKS = {
    "inputs": lambda own: own.register_full_backward_hook(lambda _, inputs, results: (inputs[0] * 5,)),
    "results": lambda own: own.register_full_backward_pre_hook(lambda _, results: (results[0] * 5,)),
    "tensor": lambda own: own.register_forward_hook(lambda _, a, y: (y.register_hook(lambda g: 5 * g), y)[1]),
}
PLACES = [
    ("qwen3", "self_attn.v_proj"),
    ("qwen3", "mlp.up_proj"),
    ("qwen3", "mlp.act_fn"),
    ("qwen3_moe", "mlp.experts.act_fn"),
    ("llama4_text", "feed_forward.experts.act_fn"),
]


@pytest.mark.slow(quick=30)
@each("before", [False, True])
@each("model_type path", PLACES)
@each("kind", [*FORWARD_HOOKS, *BACKWARD_HOOKS])
def test_hooks(kind, model_type, path, before):
    register, handles = (FORWARD_HOOKS | BACKWARD_HOOKS)[kind], []
    model = assert_as_dense(
        model_type,
        lambda layer: handles.append(register(layer.get_submodule(path))),
        before,
        gradients=kind in BACKWARD_HOOKS,
    )
    handles[0].remove()
    tiny.assert_same(model, dense_twin(tiny.build(model_type), model))


@each("model_type", ["llama", "qwen3", "olmo2", "gemma4_text", "qwen3_moe"])
def test_without_hooks_the_usual_attentions_share_a_launch(model_type):
    attention = fp4kit.quantize_model(tiny.build(model_type)).model.layers[0].self_attn
    with torch.no_grad():
        assert attention._can_share([attention.q_proj, attention.k_proj, attention.v_proj])


def test_a_hook_on_q_may_change_the_input_of_k():
    assert_as_dense(
        "llama", lambda own: own.self_attn.q_proj.register_forward_hook(zero_input_afterwards), True
    )


@each("path", ["v_proj", "v_proj.base_layer", "q_proj.lora_dropout.default"])
def test_hooks_in_an_adapter(path):
    peft = pytest.importorskip("peft")

    def change(layer):
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
        peft.inject_adapter_in_model(config, nn.Sequential(layer))
        layer.self_attn.get_submodule(path).register_forward_pre_hook(zero_input)

    assert_as_dense("llama", change, before=False)


GLOBAL_HOOKS = {
    "forward_hook": lambda module, args, result: result * 1.5,
    "forward_pre_hook": lambda module, args: args[0].mul_(1.5) if not torch.is_grad_enabled() else None,
    "full_backward_hook": lambda module, inputs, results: (inputs[0] * 1.5,),
    "full_backward_pre_hook": lambda module, results: (results[0] * 1.5,),
}


@each("model_type", ["llama", "qwen3_moe"])
@each("kind", GLOBAL_HOOKS)
@pytest.mark.filterwarnings("ignore:.*backward hook", "ignore:For backward hooks")
def test_global_hooks(kind, model_type, monkeypatch):
    monkeypatch.setattr(all_modules, "_global_is_full_backward_hook", None)  # which registering sets for good

    def hook(module, *args):
        is_chosen = isinstance(module, nn.Linear) or "SiLU" in type(module).__name__
        return GLOBAL_HOOKS[kind](module, *args) if is_chosen else None

    dense, run = tiny.build(model_type), embedding_gradient if "backward" in kind else tiny.outputs
    with getattr(all_modules, f"register_module_{kind}")(hook):
        model = fp4kit.quantize_model(copy.deepcopy(dense))
        torch.testing.assert_close(run(model), run(dense_twin(dense, model)), rtol=1e-4, atol=1e-4)


@each("model_type", ["qwen3_moe", "gemma4_text", "gpt_oss"])
def test_global_hooks_see_the_modules_of_the_dense_model(model_type):
    def called(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        with all_modules.register_module_forward_hook(lambda module, *_: seen.append(names.get(module))):
            tiny.outputs(model)
        return seen

    assert called(fp4kit.quantize_model(tiny.build(model_type))) == called(tiny.build(model_type))


@each("before", [False, True])
@each("model_type path", [*PLACES, ("qwen3", "mlp"), ("qwen3_moe", "mlp.experts")])
@pytest.mark.filterwarnings("ignore:fp4kit leaves layers unquantized")
def test_a_forward_replaced_on_an_instance(model_type, path, before):
    def change(layer):
        module = layer.get_submodule(path)
        module.forward = doubled(module.forward)

    assert_as_dense(model_type, change, before)


def test_a_layer_that_stays_dense_is_named():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    model[0].forward = doubled(model[0].forward)
    parametrize.register_parametrization(model[1], "bias", nn.Tanh())
    with pytest.warns(UserWarning, match="each has") as caught:
        assert tiny.fp4_paths(fp4kit.quantize_model(model)) == {"2"}
    assert [str(own.message)[-1] for own in caught] == ["0", "1"]
    with pytest.raises(ValueError, match="0 has a replaced forward"):
        fp4kit.quantize_model(model)


def test_a_parametrized_bias():
    def change(layer):
        for linear in layer.self_attn.v_proj, layer.mlp.up_proj:
            parametrize.register_parametrization(linear, "bias", nn.Sigmoid())

    assert_as_dense("llama", change, before=False)


@each("before", [False, True])
@each(
    "model_type path name",
    [
        ("llama", "mlp", "forward"),
        ("llama", "mlp.act_fn", "forward"),
        ("llama", "mlp.up_proj", "forward"),
        ("qwen3_moe", "mlp.experts.act_fn", "forward"),
        ("qwen3_moe", "mlp.experts", "_apply_gate"),
        ("gpt_oss", "mlp.experts", "_apply_gate"),
    ],
)
def test_a_method_replaced_on_a_class(model_type, path, name, before, monkeypatch):
    dense = tiny.build(model_type)
    kind, model = type(dense.model.layers[0].get_submodule(path)), copy.deepcopy(dense)
    if not before:
        fp4kit.quantize_model(model)
    with monkeypatch.context() as patch:
        patch.setattr(kind, name, doubled(getattr(kind, name)))
        if before:
            fp4kit.quantize_model(model)
        dense = dense_twin(dense, model)
        tiny.assert_same(model, dense)
    tiny.assert_same(model, dense)


@each("model_type path", [("llama", "mlp"), ("qwen3_moe", "mlp.experts")])
def test_an_activation_replaced_by_a_function(model_type, path, monkeypatch):
    def change(layer):
        del layer.get_submodule(path).act_fn
        layer.get_submodule(path).act_fn = torch.tanh

    assert_as_dense(model_type, change, before=False)
    model, dense = twins(model_type)
    monkeypatch.setattr(type(dense.model.layers[0].get_submodule(path)), "act_fn", torch.tanh, raising=False)
    tiny.assert_same(model, dense)


@each("model_type", ["qwen3", "qwen3_moe", "nemotron_h"])
def test_hooks_and_replaced_methods_are_traced_whole(model_type, monkeypatch):
    torch.compiler.reset()
    model = fp4kit.quantize_model(tiny.build(model_type))
    block = model.model.layers[1].mixer if model_type == "nemotron_h" else model.model.layers[0].mlp
    compiled, x = torch.compile(block, fullgraph=True, backend="eager"), torch.randn(2, 3, 64)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), block(x))
        getattr(block, "experts", block).act_fn.register_forward_hook(zero_result)
        monkeypatch.setattr(nn.Linear, "forward", doubled(nn.Linear.forward))
        torch.compiler.reset()  # as for a dense model, since torch.compile does not look for new hooks
        torch.testing.assert_close(compiled(x), block(x))


def test_the_forward_of_fp4_linear_replaced(monkeypatch):
    model, dense = twins("llama")
    for path in tiny.fp4_paths(model):
        dense.get_submodule(path).register_forward_hook(lambda module, args, result: 2 * result)
    monkeypatch.setattr(fp4kit.FP4Linear, "forward", doubled(fp4kit.FP4Linear.forward))
    tiny.assert_same(model, dense)


@each(
    "model_type path options",
    [
        ("qwen3_moe", "model.layers.0.mlp.experts", {}),
        ("llama4_text", "model.layers.0.feed_forward.experts", {}),
        ("gpt2", "transformer.h.0.attn.c_attn", {}),
        ("llama", "model.layers.0.self_attn.q_proj", {"activations": "mxfp4"}),
    ],
)
def test_a_class_forward_that_fp4_layers_cannot_run_is_refused(model_type, path, options, monkeypatch):
    dense = tiny.build(model_type)
    kind, model = type(dense.get_submodule(path)), fp4kit.quantize_model(copy.deepcopy(dense), **options)
    monkeypatch.setattr(kind, "forward", doubled(kind.forward))
    with pytest.raises(RuntimeError, match=f"{kind.__name__}.forward was replaced, but {path} "):
        tiny.outputs(model)


def test_experts_whose_class_has_a_new_forward_stay_dense(monkeypatch):
    kind = type((model := tiny.build("qwen3_moe")).model.layers[0].mlp.experts)
    monkeypatch.setattr(kind, "forward", doubled(kind.forward))
    with pytest.warns(UserWarning, match="a replaced forward: model.layers.0.mlp.experts"):
        assert type(fp4kit.quantize_model(model).model.layers[0].mlp.experts) is kind


def new_gate(experts, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return experts.act_fn(up) * gate


@each("before", [False, True])
@each(
    "model_type change",
    [
        ("qwen3_moe", lambda own: setattr(own, "act_fn", nn.Tanh())),
        ("qwen3_moe", lambda own: setattr(own, "_apply_gate", doubled(own._apply_gate))),
        ("qwen3_moe", lambda own: setattr(own, "_apply_gate", types.MethodType(new_gate, own))),
        ("qwen3_moe", lambda own: own.register_forward_hook(zero_result)),
        ("gpt_oss", lambda own: setattr(own, "limit", 0.2)),
    ],
)
def test_changed_experts(model_type, change, before):
    assert_as_dense(model_type, lambda layer: change(layer.mlp.experts), before)


@each("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_an_activation_of_its_own(duplicate):
    model = fp4kit.quantize_model(tiny.build("qwen3_moe"))
    dense, other = dense_twin(tiny.build("qwen3_moe"), model), duplicate(model)
    other.model.layers[0].mlp.experts.act_fn = nn.Tanh()
    tiny.assert_same(model, dense)
    dense.model.layers[0].mlp.experts.act_fn = nn.Tanh()
    tiny.assert_same(other, dense)


@each("model_type path", [("llama", "self_attn.v_proj"), ("qwen3_moe", "mlp.experts")])
def test_accelerates_hooks_move_to_the_fp4_layer(model_type, path):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model = assert_as_dense(
        model_type, lambda layer: hooks.add_hook_to_module(layer.get_submodule(path), Doubling()), True
    )
    assert f"model.layers.0.{path}" in tiny.fp4_paths(model)
    hooks.remove_hook_from_module(model, recurse=True)
    tiny.assert_same(model, dense_twin(tiny.build(model_type), model))


def test_hooks_for_the_state_and_the_attributes_that_they_read():
    model, seen = nn.Sequential(nn.Linear(64, 64)), []
    model[0].label = "first"
    kinds = "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"
    handles = [
        getattr(model[0], f"register_{kind}_hook")(lambda module, *_: seen.append((module, module.label)))
        for kind in kinds
    ]
    fp4kit.quantize_model(model).load_state_dict(model.state_dict())
    assert seen == [(model[0], "first")] * 4
    for handle in handles:
        handle.remove()
    model.load_state_dict(model.state_dict())
    assert len(seen) == 4


@each("model_type", ["qwen3_moe", "llama4_text"])
def test_loaded_experts_have_their_activation_too(model_type, tmp_path):
    model, dense = twins(model_type)
    fp4kit.save_model(model, tmp_path)
    model = fp4kit.load_model(tmp_path)
    for own in model, dense:
        experts = next(module for name, module in own.named_modules() if name.endswith(".experts"))
        experts.act_fn.register_forward_hook(zero_result)
    tiny.assert_same(model, dense)


def test_experts_take_the_dense_ones_argument_names():
    def by_name(forward):
        return lambda x, ids, weights: forward(hidden_states=x, top_k_index=ids, top_k_weights=weights)

    model, dense = twins("qwen3_moe")
    for own in model, dense:
        experts = own.model.layers[0].mlp.experts
        experts.forward = by_name(experts.forward)
    tiny.assert_same(model, dense)


def test_a_hook_may_change_the_input_of_an_mlp_before_the_backward_pass():
    gradients = []
    for model in twins("llama"):
        embedding = model.requires_grad_(False).get_input_embeddings().weight.requires_grad_()
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, result: args[0].add_(result))
        model(**tiny.inputs(model)).logits.sum().backward()
        gradients.append(embedding.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_layers_that_a_replaced_forward_has_captured_stay_dense():
    model = tiny.build("llama")
    mlp = model.model.layers[0].mlp
    up, down = mlp.up_proj, mlp.down_proj
    mlp.forward = lambda x: down(up(x))
    with pytest.warns(UserWarning, match="holds the dense layer"):
        fp4kit.quantize_model(model)
    assert (mlp.up_proj, mlp.down_proj) == (up, down)
