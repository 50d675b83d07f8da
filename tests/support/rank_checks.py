"""What each rank of test_parallel.py checks for itself, against a whole model that it also holds."""

import copy

import pytest
import ranks
import tiny
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import fp4kit
from fp4kit import parallel
from fp4kit.nn.shards import RowShard, Shard

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
IDS = torch.arange(2, 20).view(2, 9)
BY_HEADS = {"self_attn.[qkv]_proj": "column", "o_proj": "row"}


def quantized(model_type, settings=None, **options):
    return fp4kit.quantize_model(tiny.build(model_type, **settings or {}), **options)


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


def assert_same_gradients(part, whole):
    """After two backward passes, and from `torch.autograd.grad`."""
    found = []
    for model in part, whole:
        model.zero_grad()
        for ids in IDS, IDS.flip(1):
            torch.manual_seed(0)
            model(ids, labels=ids, use_cache=False).loss.backward()
        trained = {name: own for name, own in model.named_parameters() if own.requires_grad}
        loss = model(IDS, labels=IDS, use_cache=False).loss + sum(
            own.square().sum() for own in trained.values()
        )
        direct = torch.autograd.grad(loss, list(trained.values()))
        found.append({name: (own.grad, direct[n]) for n, (name, own) in enumerate(trained.items())})
    assert found[0].keys() == found[1].keys()
    for name, expected in found[1].items():
        owner = part.get_submodule(name.rpartition(".")[0].partition(".stacks")[0])
        if isinstance(owner, Shard) and not isinstance(owner, RowShard):
            expected = tuple(own[owner._span] for own in expected)
        assert_close(found[0][name], expected, **CLOSE, msg=lambda text, name=name: f"{name}: {text}")


def check_gradients(mesh):
    for model_type in "llama", "qwen3", "qwen3_moe", "gpt_oss", "gemma3_text":
        assert_same_gradients(parallel.shard(quantized(model_type), mesh), quantized(model_type))
    assert_same_gradients(parallel.shard(quantized("qwen3"), mesh, BY_HEADS), quantized("qwen3"))
    folder = ranks.DATA / "modelopt_nvfp4_moe"
    assert_same_gradients(
        parallel.load_model(folder, mesh, dtype=torch.float32), fp4kit.load_model(folder, dtype=torch.float32)
    )
    for options in (
        {"target_modules": "all-linear"},
        {"target_modules": ["v_proj", "down_proj"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["q_norm"]},
    ):
        part, whole = (with_lora(quantized("qwen3"), **options) for _ in range(2))
        assert_same_gradients(parallel.shard(part, mesh), whole)

    for settings in {}, {"hidden_act": "gelu"}:
        options = {"target_modules": ["gate_proj", "up_proj", "down_proj"]}
        part, whole = (with_lora(quantized("qwen3_moe", settings), **options) for _ in range(2))
        assert_same_gradients(parallel.shard(part, mesh), whole)

    part, whole = parallel.shard(quantized("qwen3").requires_grad_(False), mesh), quantized("qwen3")
    for model in part, whole:
        model.requires_grad_(True).train().gradient_checkpointing_enable()
    assert_same_gradients(part, whole)
    part, whole = (quantized("llama", {"attention_dropout": 0.5}).train() for _ in range(2))
    assert_same_gradients(parallel.shard(part, mesh), whole)


def check_partial_gradients_are_refused(mesh):
    def make():
        torch.manual_seed(0)
        layers = nn.LayerNorm(64), nn.Linear(64, 64), nn.PReLU(), nn.Linear(64, 8)
        return fp4kit.quantize_model(nn.Sequential(*layers))

    part, whole = parallel.shard(make(), mesh, {"1": "column", "3": "row"}), make()
    with pytest.raises(RuntimeError, match="only its share of the gradient"):
        ranks.with_gradient(part)
    part.zero_grad()
    part[2].requires_grad_(False)
    assert_close(ranks.with_gradient(part), ranks.with_gradient(whole), **CLOSE)
    assert_close(part[0].weight.grad, whole[0].weight.grad, **CLOSE)

    part, factor = parallel.shard(quantized("qwen3_moe"), mesh), torch.ones(1, requires_grad=True)
    part.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, args, y: y * factor)
    with pytest.raises(RuntimeError, match="only its share of the gradient"):
        part(IDS, labels=IDS).loss.backward()


def zero_first(module, args, result):
    return torch.cat((torch.zeros_like(result[..., :8]), result[..., 8:]), -1)


def check_hooks(mesh):
    for model_type, path in (
        ("qwen3", "self_attn.v_proj"),
        ("qwen3", "mlp.act_fn"),
        ("qwen3", "mlp.down_proj"),
        ("qwen3_moe", "mlp.experts"),
        ("qwen3_moe", "mlp.experts.act_fn"),
    ):
        for before in False, True:
            part, whole, handles = quantized(model_type), quantized(model_type), []
            if not before:
                parallel.shard(part, mesh)
            for model in part, whole:
                module = model.model.layers[0].get_submodule(path)
                handles.append(module.register_forward_hook(zero_first))
                handles.append(module.register_forward_pre_hook(lambda _, a: (a[0].flip(-1), *a[1:])))
                handles.append(module.register_full_backward_pre_hook(lambda _, g: (3 * g[0],)))
            if before:
                parallel.shard(part, mesh)
            tiny.assert_same(part, whole)
            assert_same_gradients(part, whole)
            for handle in handles:
                handle.remove()
            tiny.assert_same(part, quantized(model_type))

    part, whole = quantized("llama"), quantized("llama")
    for model in part, whole:
        layer = model.model.layers[0].mlp.up_proj
        layer.forward = lambda x, forward=layer.forward: forward(x).flip(-1)
    with pytest.raises(ValueError, match="up_proj cannot be sharded, as it has a replaced forward"):
        parallel.shard(part, mesh, {"up_proj": "column-gather"})
    tiny.assert_same(parallel.shard(part, mesh), whole)
    for model in part, whole:
        model.model.layers[1].mlp.act_fn = nn.Softmax(-1)
    tiny.assert_same(part, whole)


def check_hooks_on_a_cut_module(mesh):
    def by_queries(module, args, kwargs, result):
        return result[0] * module.q_proj(kwargs["hidden_states"]).norm(dim=-1, keepdim=True), result[1]

    part, whole = parallel.shard(quantized("llama"), mesh), quantized("llama")
    assert_same_gradients(copy.deepcopy(part), whole)
    for model in part, whole:
        model.model.layers[0].self_attn.register_forward_hook(by_queries, with_kwargs=True)
    tiny.assert_same(part, whole)


def check_attention(mesh):
    part, whole = parallel.shard(quantized("qwen3"), mesh), quantized("qwen3")
    with torch.no_grad():
        caches = [model(IDS).past_key_values for model in (part, whole)]
    assert [cache.layers[0].keys.shape[1] for cache in caches] == [1, 2]
    step = part(IDS, past_key_values=caches[0]).logits
    assert_close(step, whole(IDS, past_key_values=caches[1]).logits, **CLOSE)
    with pytest.raises(RuntimeError, match="only its share of the gradient"):
        step.sum().backward()
    options = {"max_new_tokens": 3, "cache_implementation": "static", "prefill_chunk_size": 4}
    assert_close(part.generate(IDS, **options), whole.generate(IDS, **options))
    for model in part, whole:
        model.set_attn_implementation("eager")
    with torch.no_grad():
        assert_close(*(model(IDS, output_attentions=True).attentions for model in (part, whole)), **CLOSE)
        with pytest.raises(RuntimeError, match="start a new cache"):
            part(IDS, past_key_values=caches[0])


def check_uncalibrated_activations(mesh):
    x = torch.linspace(-2, 2, 5 * 64).view(5, 64) * torch.linspace(0.1, 3, 64)
    for plan in ranks.PLANS.values():
        whole = ranks.network("nvfp4")
        whole[0].activations = whole[2].activations = "nvfp4"
        assert_close(parallel.shard(copy.deepcopy(whole), mesh, plan)(x), whole(x), **CLOSE)
    for settings in {}, {"hidden_act": "sigmoid"}:
        whole = quantized("qwen3_moe", settings, activations="nvfp4").model.layers[0].mlp
        assert_close(parallel.shard(copy.deepcopy(whole), mesh)(x[None]), whole(x[None]), **CLOSE)


def check_activation_rule(mesh):
    for settings in {}, {"hidden_act": "sigmoid"}:
        whole = quantized("qwen3_moe", settings, activations="mxfp4", activation_rule="ceil")
        part = parallel.shard(copy.deepcopy(whole), mesh)
        x = torch.linspace(-2, 2, 5 * 64).view(1, 5, 64) * torch.linspace(0.1, 3, 64)
        assert_close(*(model.model.layers[0].mlp(x) for model in (part, whole)), **CLOSE)
    for plan in ranks.PLANS.values():
        whole = ranks.network("mxfp4")
        for layer in whole[0], whole[2]:
            layer.activations, layer.activation_rule = "mxfp4", "ceil"
        assert_close(parallel.shard(copy.deepcopy(whole), mesh, plan)(x), whole(x), **CLOSE)


def check_fp8_activations(mesh):
    """A rank that holds a part of each token scales that part alone, so its rounding is not one process's."""
    x = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0))
    for model_type in "qwen3", "qwen3_moe":
        whole = quantized(model_type, activations="fp8")
        mlp = parallel.shard(copy.deepcopy(whole), mesh).model.layers[0].mlp
        exact = whole.model.layers[0].mlp(x)
        assert_close(mlp(x), exact, **CLOSE)
        with fp4kit.use_backend("reference"):
            assert 0.02 < (mlp(x) - exact).norm() / exact.norm() < 0.1


def check_compiling(mesh):
    part, whole = quantized("qwen3"), quantized("qwen3")
    parallel.shard(part, mesh).model.layers[0].compile(fullgraph=True, backend="aot_eager")
    tiny.assert_same(part, whole)
    assert_same_gradients(part, whole)


if __name__ == "__main__":
    two_ranks = init_device_mesh("cpu", (2,))
    for check in [own for name, own in globals().items() if name.startswith("check_")]:
        check(two_ranks)
    torch.distributed.destroy_process_group()
