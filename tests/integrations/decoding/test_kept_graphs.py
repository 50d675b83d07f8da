"""Graphs are kept between calls, within their memory, and a stale one is never replayed."""

import copy
import functools
import gc
import pickle
import types
import weakref

import generating
import numpy as np
import pytest
import tiny
import torch

import fp4kit
from fp4kit.integrations.graphs import capture, store
from fp4kit.integrations.graphs.fingerprint import Fingerprint

pytestmark = [pytest.mark.once_on_cpu, pytest.mark.slow(ci=2)]
transformers = tiny.transformers


@pytest.fixture
def model(device):
    """It has a graph already."""
    model = generating.model("llama", device)
    generating.generate(model)
    assert fp4kit.last_generation(model).captures == 1
    return model


def test_a_kept_graph_repeats_the_first_calls_bits(device):
    model = generating.model("llama", device)
    first, second = (generating.generate(model).logits for _ in range(2))
    assert fp4kit.last_generation(model).captures == 0
    assert torch.equal(torch.stack(first), torch.stack(second))


def test_other_prompts(model, device):
    shapes = (2, 30), (2, 300), (1, 7), (2, 290), (2, 7)
    reports = [generating.compare(model, **generating.prompt(device, *shape)) for shape in shapes]
    assert [report.captures for report in reports] == [0, 1, 1, 0, 0]


def test_weights_that_change_in_place_need_no_new_graph(model):
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.flip(0))
    model.model.norm.weight.data.mul_(2)
    assert generating.compare(model).captures == 0


def _assign_state(model):
    state = {key: own.flip(0) if own.dim() else own for key, own in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


CHANGES = {
    "assigned state": _assign_state,
    "data": lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
    "view": lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight.data[:1]),
    "bias": lambda model: setattr(model.model.layers[0].mlp.down_proj, "bias", None),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "vocabulary": lambda model: model.resize_token_embeddings(160, mean_resizing=False),
    "head": lambda model: fp4kit.quantize_model(model, include="lm_head"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow(quick=1, ci=3)
def test_a_changed_model_gets_a_new_graph(model, change):
    CHANGES[change](model)
    assert generating.compare(model).captures == 1


def test_a_patched_function_gets_a_new_graph(model, monkeypatch, trusted):
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert generating.compare(model).captures == 1


def test_a_patch_that_is_not_a_plain_function(model, monkeypatch, trusted):
    llama = transformers.models.llama.modeling_llama
    original = llama.rotate_half
    for factor in 2, 3:
        monkeypatch.setattr(llama, "rotate_half", functools.partial(lambda by, x: by * original(x), factor))
        assert generating.compare(model).captures == 1


def test_a_sweep_over_numpys_numbers(model):
    """A later number gets the address of an earlier one."""
    captures = []
    for scaling in np.array([0.1, 0.3, 0.5, 0.7, 0.1]):
        model.model.layers[0].self_attn.scaling = scaling
        captures.append(generating.compare(model).captures)
    assert captures == [1, 1, 1, 1, 0]


def test_an_attribute_that_contains_itself(model):
    model.notes = {"children": []}
    model.notes["children"].append(model.notes)
    assert [generating.compare(model).captures for _ in range(2)] == [1, 0]


def test_a_namespace_that_holds_the_model_does_not_keep_it_alive(device):
    model = generating.model("llama", device)
    model.context = types.SimpleNamespace(model=model)
    generating.compare(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_an_object_with_slots(model):
    class Options:
        __slots__ = ("scale",)

    model.options = Options()
    for model.options.scale in 1, 2:
        assert generating.compare(model).captures == 1


def test_a_fingerprint_keeps_no_weight_alive(device):
    model = generating.model("llama", device)
    reference = weakref.ref(model.model.layers[0].self_attn.q_proj.fp4_weight.codes.untyped_storage())
    before = Fingerprint(model)
    del model.model.layers[0]
    gc.collect()
    assert reference() is None
    assert Fingerprint(model).settings != before.settings


class Wrapper(torch.Tensor):
    """It keeps its data in another tensor, as other libraries' quantized weights do."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(own.inner if isinstance(own, cls) else own for own in args), **kwargs or {})


def test_a_weight_that_wraps_another_tensor(model, trusted):
    weight = model.model.norm.weight.detach()
    del model.model.norm.weight
    for factor in 2, 3:
        model.model.norm.weight = Wrapper(factor * weight)
        assert generating.compare(model).captures == 1


def test_another_back_end_gets_a_new_graph(model):
    with fp4kit.use_backend("reference"):
        assert generating.compare(model).captures == 1


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_adapters(model_type, device):
    peft = pytest.importorskip("peft")
    model = generating.model(model_type, device)
    answers = [generating.generate(model).logits[-1]]

    def check(model):
        assert generating.compare(model).captures == 1
        answers.append(generating.generate(model).logits[-1])
        assert fp4kit.last_generation(model).captures == 0

    # On experts, "all-linear" also adapts the routers, which PEFT does through a parametrization.
    targets = ["q_proj", "down_proj"] if model_type == "llama" else "all-linear"
    options = {"exclude_modules": ["o_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(target_modules=targets, **options)
    adapted = peft.get_peft_model(model, config).eval()
    check(adapted)
    with adapted.disable_adapter():
        check(adapted)
    assert generating.compare(adapted).captures == 0
    check(adapted.merge_and_unload())
    base, on, off, merged = answers
    torch.testing.assert_close((off, merged), (base, on), rtol=1e-3, atol=1e-3)
    assert (on - base).abs().max() > 0.1


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_learned_prompts(model, kind):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(
        model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    generating.assert_same(generating.generate(adapted), generating.generate(adapted, disable_compile=True))


def test_a_longer_call_compiles_nothing_again(model, device):
    """transformers notes the length of the longest static cache on the model."""
    config = transformers.CompileConfig(backend="eager")
    options = generating.prompt(device) | {"cache_implementation": "static", "compile_config": config}
    for limit, captures in (8, 1), (9, 0):
        model.generate(**options, max_new_tokens=limit)
        assert fp4kit.last_generation(model).captures == captures
    assert generating.compare(model).captures == 0


def test_the_patches_of_torchs_compiler_need_no_new_graph(model, monkeypatch):
    for name in "__init__", "__setstate__":
        monkeypatch.setattr(torch.nn.Module, name, functools.partialmethod(getattr(torch.nn.Module, name)))
    assert generating.compare(model).captures == 0


def test_a_huge_limit_allocates_no_huge_cache(device):
    model = generating.model("llama", device)

    def stop(input_ids, scores):
        return torch.full((2,), input_ids.shape[1] == 12, device=device)

    generating.compare(model, max_new_tokens=10**9, stopping_criteria=[stop])
    ((_, graph),) = store.store_of(model)._graphs
    assert graph.buffers.capacity == 1024


def test_the_least_recently_used_graph_goes_first(model, device, monkeypatch):
    monkeypatch.setattr(store, "MOST_GRAPHS", 2)
    reports = [generating.compare(model, **generating.prompt(device, rows)) for rows in (1, 2, 3, 2, 1)]
    assert [report.captures for report in reports] == [1, 0, 1, 0, 1]


def test_graphs_stay_within_their_share_of_the_memory(device, monkeypatch):
    real = capture.capture
    monkeypatch.setattr(capture, "capture", lambda *args: real(*args)._replace(bytes=0))
    monkeypatch.setattr(capture, "memory", lambda device: capture.Memory(2**30, 20 * 2**20))
    model = generating.model("llama", device)
    # A row takes a little over a quarter of the MiB that is allowed, so four rows are too many to keep.
    reports = [generating.compare(model, **generating.prompt(device, rows)) for rows in (1, 2, 4, 3)]
    assert [report.kept_bytes // 2**18 for report in reports] == [1, 3, 3, 3]
    assert generating.compare(model, **generating.prompt(device, 3)).captures == 0


@pytest.mark.parametrize("how", ["release_graphs", "move", "dequantize", "del"])
@pytest.mark.slow(quick=1, ci=3)
def test_the_memory_is_freed_without_the_garbage_collector(how, device):
    model = generating.model("llama", device)
    gc.collect()
    gc.disable()
    try:
        generating.generate(model)
        ((_, graph),) = store.store_of(model)._graphs
        references = [weakref.ref(graph.buffers.layers[0].keys)]
        del graph
        if how == "del":
            references.append(weakref.ref(model.lm_head.weight))
            del model
        elif how == "release_graphs":
            fp4kit.release_graphs(model)
        else:
            model.to("meta") if how == "move" else model.dequantize()
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.slow(quick=1, ci=3)
def test_a_copy_has_graphs_of_its_own(model, duplicate):
    twin = duplicate(model)
    assert fp4kit.last_generation(twin) is None
    twin.lm_head.weight.data.neg_()
    assert generating.compare(twin).captures == 1
    assert generating.compare(model).captures == 0


def test_saving_and_loading(model, device, tmp_path):
    model.save_pretrained(tmp_path)
    config = {"quantization_config": fp4kit.FP4Config(), "device_map": device}
    for loaded in (
        fp4kit.load_model(tmp_path, device=device),
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, **config),
    ):
        assert loaded.config.architectures == ["LlamaForCausalLM"]
        assert generating.compare(loaded).captures == 1


def test_a_nested_class_still_returns_its_hidden_states(device):
    class Nested(transformers.LlamaModel, transformers.GenerationMixin):
        pass

    model = fp4kit.quantize_model(Nested(tiny.config("llama")).to(device))
    assert len(model(**generating.prompt(device), output_hidden_states=True).hidden_states) == 3


def test_dense_models_are_left_alone(model):
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert type(model.dequantize()) is transformers.LlamaForCausalLM
    generating.generate(model)
    assert fp4kit.last_generation(model) is None
