"""Whatever a graph cannot honour takes the plain loop, and the report says why."""

import functools
import itertools

import generating
import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

import fp4kit
from fp4kit.integrations.graphs import capture, fused_ops
from fp4kit.integrations.hf.decoding import checking

pytestmark = [pytest.mark.once_on_cpu, pytest.mark.slow(ci=2), pytest.mark.usefixtures("trusted")]
transformers = tiny.transformers


@pytest.fixture
def model(device):
    return generating.model("llama", device)


def reason(model, **options):
    report = generating.compare(model, "plain", **options)
    assert (report.replays, report.captures) == (0, 0)
    return report.reason


def in_each_step(monkeypatch, change):
    """Passes the queries through a function, in a way that nothing can see before the model runs."""
    llama = transformers.models.llama.modeling_llama
    original = llama.rotate_half
    monkeypatch.setattr(llama, "rotate_half", lambda x: original(change(x) if x.shape[2] == 1 else x))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"disable_compile": True}, "disable_compile"),
        ({"num_beams": 2}, "neither greedy"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"output_attentions": True}, "attentions"),
        ({"use_cache": False}, "use_cache"),
        ({"max_new_tokens": 3}, "fewer than 4"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
@pytest.mark.slow(quick=1, ci=3)
def test_options(model, options, words):
    assert words in reason(model, **options)
    assert generating.compare(model).reason is None


def test_there_is_no_report_before_the_first_call(model):
    assert fp4kit.last_generation(model) is None
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        fp4kit.last_generation("a name")


def test_a_running_or_refused_call_leaves_the_report_alone(model):
    report, seen = generating.compare(model), []
    with pytest.raises(ValueError, match="no_such_option"):
        generating.generate(model, no_such_option=1)

    def look(input_ids, scores):
        seen.append(fp4kit.last_generation(model))
        return scores

    generating.generate(model, logits_processor=[look])
    assert seen == [report] * generating.NEW_TOKENS


def test_a_device_without_graphs(device, monkeypatch):
    monkeypatch.undo()
    assert "on cpu" in reason(generating.model("llama", "cpu"))


def test_an_assistant(model, device):
    assistant = generating.model("llama", device)
    assert "neither" in reason(model, **generating.prompt(device, rows=1), assistant_model=assistant)
    assert "assistant" in fp4kit.last_generation(assistant).reason


def test_a_cache_that_is_passed_in(model):
    cache = transformers.DynamicCache(config=model.config)
    generating.generate(model, past_key_values=cache)
    assert "passed in" in fp4kit.last_generation(model).reason
    assert cache.get_seq_length() == 7 + generating.NEW_TOKENS - 1


def test_a_loop_of_the_callers_own(model, device):
    assert model.generate(**generating.prompt(device), custom_generate=lambda *_, **__: "mine") == "mine"
    assert fp4kit.last_generation(model).loop == "plain"


def test_modes(model, device):
    with torch.autocast(device):
        assert "autocast" in reason(model)
    with FlopCounterMode(display=False):
        generating.generate(model)
    assert fp4kit.last_generation(model).loop == "plain"


def test_a_function_mode(model, device):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 2 * result if func is torch.nn.functional.embedding else result

    with torch.device(device):  # This is a function mode too, but a harmless one.
        generating.compare(model)
    with Doubling():
        assert "function mode" in reason(model)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook", "globally"])
@pytest.mark.slow(quick=1, ci=3)
def test_a_hook_sees_every_step(model, register):
    generating.compare(model)
    layer, calls = model.model.layers[1].mlp, []
    add = getattr(layer, register, torch.nn.modules.module.register_module_forward_hook)
    with add(lambda module, *_: calls.append(module)):
        assert "hook" in reason(model)
    assert calls.count(layer) == 2 * generating.NEW_TOKENS
    assert generating.compare(model).captures == 0


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_replaced_forward(model, owner, monkeypatch):
    generating.compare(model)
    target = model.model.norm if owner == "instance" else type(model.model.norm)
    original = target.forward
    with monkeypatch.context() as patch:
        patch.setattr(target, "forward", functools.wraps(original)(lambda *args: -original(*args)))
        assert "forward of model." in reason(model)
    generating.compare(model)


def test_inputs_that_the_user_prepares(model):
    original = model.prepare_inputs_for_generation

    @functools.wraps(original)
    def fade(*args, **kwargs):
        for layer in kwargs.get("cache", kwargs.get("past_key_values")).layers:
            if layer.is_initialized:
                layer.values = 0.9 * layer.values
        return original(*args, **kwargs)

    model.prepare_inputs_for_generation = fade
    assert "prepare_inputs_for_generation" in reason(model)


def test_a_module_of_the_users_own(model):
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x

    model.model.norm = torch.nn.Sequential(model.model.norm, Probe())
    assert "model.norm.1 is not from" in reason(model)


@pytest.mark.parametrize(
    ("model_type", "head", "settings", "words"),
    [
        ("t5", "Seq2SeqLM", {"decoder_start_token_id": 0}, "an encoder and a decoder"),
        ("gpt_neo", "CausalLM", {"attention_types": [[["global", "local"], 1]]}, "does not declare"),
        ("deepseek_v32", "CausalLM", {}, "the model's cache needs"),
        ("llama", "CausalLM", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "waits for"),
    ],
    ids=["t5", "gpt_neo", "deepseek_v32", "dynamic_rope"],
)
def test_architectures(model_type, head, settings, words, device):
    assert words in reason(generating.model(model_type, device, head, **settings))


def test_dropout_leaves_the_random_numbers_as_they_were(device):
    model = generating.model("gpt2", device).train()
    assert "random numbers" in reason(model, do_sample=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * x.abs().max().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.flatten().tolist()[0],
        lambda x: x + x[x > 0].mean(),
        lambda x: x + len(x.nonzero()),
    ],
    ids=["item", "bool", "tolist", "mask", "nonzero"],
)
@pytest.mark.slow(quick=1, ci=3)
def test_a_step_that_waits_for_the_gpu_is_never_captured(model, change, monkeypatch):
    in_each_step(monkeypatch, change)
    monkeypatch.setattr(capture, "capture", lambda *_: pytest.fail("it began a capture"))
    assert "waits for the GPU" in reason(model)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.cpu().to(x.device),
        lambda x: x.masked_fill(x > 1, x.mean()),
        lambda x: x + torch.linalg.inv(torch.eye(2, device=x.device) * (2 + x.abs().max())).sum(),
    ],
    ids=["copy", "masked_fill", "inverse"],
)
def test_an_operator_that_waits_inside_is_never_captured(model, change, monkeypatch):
    in_each_step(monkeypatch, change)
    monkeypatch.setattr(capture, "capture", lambda *_: pytest.fail("it began a capture"))
    assert "in each step" in reason(model)
    assert torch.cuda.get_sync_debug_mode() == 0


def test_constants_from_the_host_are_no_obstacle(model, device, monkeypatch):
    in_each_step(monkeypatch, lambda x: x * torch.tensor([0.5], device=device) * torch.tensor(3.0).sqrt())
    generating.compare(model)


@pytest.mark.parametrize("kind", ["attribute", "new tensor", "tensor in place"])
def test_state_outside_the_cache_is_found_and_left_intact(model, kind, device, monkeypatch):
    def count(x):
        if kind == "tensor in place":
            return x * model.steps.add_(0.1)
        model.steps = model.steps + 0.1
        return x * model.steps

    def answer(**options):
        model.steps = 1.0 if kind == "attribute" else torch.ones((), device=device)
        return generating.generate(model, **options)

    in_each_step(monkeypatch, count)
    generating.assert_same(answer(disable_compile=True), answer())
    assert "state outside its cache" in fp4kit.last_generation(model).reason


def test_state_outside_the_model_is_found(model, monkeypatch):
    counter = itertools.count()
    in_each_step(monkeypatch, lambda x: x + 1e-12 * next(counter))
    assert "state outside its cache" in reason(model)


def test_a_kernel_that_torch_cannot_see(model, monkeypatch):
    def hidden(x):
        x = x.clone()
        with torch.utils._python_dispatch._disable_current_modes():
            x.mul_(1.001)
        return x

    in_each_step(monkeypatch, hidden)
    assert "not torch operators" in reason(model)


@pytest.mark.parametrize("factor", [1.05, torch.nan])
@pytest.mark.slow(quick=1, ci=3)
def test_a_wrong_graph_is_caught_and_not_made_again(model, factor, monkeypatch):
    original, calls = fused_ops.rotate, []

    def rotate(x, matrix):
        calls.append(None)
        return factor * original(x, matrix)

    monkeypatch.setattr(fused_ops, "rotate", rotate)
    assert "differed from the model's" in reason(model)
    calls.clear()
    assert "differed from the model's" in reason(model)
    assert not calls


@pytest.mark.parametrize(("factor", "loop"), [(1, "graph"), (1.5, "plain")])
def test_the_check_allows_for_the_models_own_rounding(model, factor, loop, monkeypatch):
    original = fused_ops.rotate
    monkeypatch.setattr(fused_ops, "rotate", lambda x, matrix: factor * original(x, matrix))
    monkeypatch.setattr(checking, "_MOST_ERROR", 0)
    generating.generate(model.bfloat16())
    assert fp4kit.last_generation(model).loop == loop


def test_a_capture_that_fails(model, monkeypatch):
    def fail(run, device):
        raise RuntimeError("no such luck\nand much advice")

    monkeypatch.setattr(capture, "capture", fail)
    assert reason(model, do_sample=True) == "capturing failed: no such luck"


@pytest.mark.parametrize("when", ["foreseen", "in the capture"])
def test_memory_that_runs_out_in_the_middle_of_an_answer(when, device, small_caches, monkeypatch):
    model = generating.model("gemma3_text", device)

    def fail(run, device):
        raise torch.OutOfMemoryError

    def fill_the_gpu(input_ids, scores):
        if input_ids.shape[1] == 12 and when == "foreseen":
            patch.setattr(capture, "memory", lambda device: capture.Memory(1000, 2**34))
        elif input_ids.shape[1] == 12:
            patch.setattr(capture, "capture", fail)
        return scores

    expected = generating.generate(model, disable_compile=True)
    with monkeypatch.context() as patch:
        generating.assert_same(generating.generate(model, logits_processor=[fill_the_gpu]), expected)
    report = fp4kit.last_generation(model)
    assert (report.loop, report.replays, report.kept_bytes) == ("graph", 9, 0)
    assert "too little free memory" in report.reason
    assert generating.compare(model).reason is None


def test_a_model_that_drops_its_cache(device):
    """Phi-3 starts again when it passes the length for which it was first trained."""
    report = generating.compare(generating.model("phi3", device, original_max_position_embeddings=12))
    assert (report.replays, report.reason) == (5, "the model has dropped its cache")
