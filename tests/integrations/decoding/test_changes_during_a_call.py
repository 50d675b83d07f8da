"""A logits processor, a stopping criterion or a streamer may change the model between two tokens."""

import asyncio
import contextlib
import functools

import generating
import pytest
import tiny
import torch

import fp4kit
from fp4kit.cli.generate import _show
from fp4kit.integrations.graphs import capture
from fp4kit.integrations.hf import generation
from fp4kit.integrations.hf.decoding import steps, trust

pytestmark = [pytest.mark.once_on_cpu, pytest.mark.slow(ci=2)]
transformers = tiny.transformers
llama = pytest.importorskip("transformers.models.llama.modeling_llama")


def as_processor(act):
    return {"logits_processor": [lambda input_ids, scores: (act(), scores)[1]]}


def as_criterion(act):
    return {"stopping_criteria": [lambda input_ids, scores: (act(), input_ids[:, 0] < 0)[1]]}


def as_streamer(act):
    class Streamer(transformers.TextStreamer):
        def put(self, value):
            if value.dim() == 1:  # The prompt has two dimensions.
                act()

    return {"streamer": Streamer(None)}


def as_allowed_tokens(act):
    def allowed(row, input_ids):
        if row == 0:
            act()
        return list(range(tiny.VOCABULARY))

    return {"prefix_allowed_tokens_fn": allowed}


def compare(build, change, carrier=as_processor, token=5):
    """Changes a new model at that token in each loop, and returns the report of the default one."""
    answers = []
    for is_plain in True, False:
        model, count = build(), iter(range(1, 100))
        with pytest.MonkeyPatch.context() as patch:

            def act(model=model, count=count, patch=patch):
                if next(count) == token:
                    change(model, patch)

            answers.append(generating.generate(model, **carrier(act), disable_compile=is_plain))
    generating.assert_same(*answers)
    return fp4kit.last_generation(model)


@pytest.fixture
def build(device):
    return functools.partial(generating.model, "llama", device)


def _scale(model, patch):
    model.model.layers[0].self_attn.scaling = 1.0


def _negate_in_place(model, patch):
    model.get_input_embeddings().weight.data.neg_()


def _hook_all_modules(model, patch):
    norm, hooks = model.model.norm, torch.nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, lambda module, args, output: -output if module is norm else output)


def _prepare_differently(model, patch):
    original = model.prepare_inputs_for_generation

    def fade(*args, **kwargs):
        for layer in kwargs.get("cache", kwargs.get("past_key_values")).layers:
            layer.values = 0.9 * layer.values
        return original(*args, **kwargs)

    model.prepare_inputs_for_generation = fade


class Negated(llama.LlamaRMSNorm):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "attribute": _scale,
    "config": lambda model, patch: setattr(model.config, "num_hidden_layers", 1),
    "weight": lambda model, patch: setattr(
        model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight)
    ),
    "data": lambda model, patch: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
    "view": lambda model, patch: setattr(model.model.norm.weight, "data", model.model.norm.weight.data[:1]),
    "module": lambda model, patch: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "class": lambda model, patch: setattr(model.model.norm, "__class__", Negated),
    "hook": lambda model, patch: model.model.norm.register_forward_hook(lambda module, args, y: -y),
    "hook on all modules": _hook_all_modules,
    "forward": lambda model, patch: setattr(model.model.norm, "forward", torch.neg),
    "inputs": _prepare_differently,
    "method": lambda model, patch: patch.setattr(llama.LlamaRMSNorm, "forward", lambda self, x: x),
    "helper": lambda model, patch: patch.setattr(llama, "rotate_half", torch.neg),
    "torch": lambda model, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow(quick=1, ci=4)
def test_each_kind_of_change(build, change):
    report = compare(build, CHANGES[change])
    assert (report.loop, report.replays) == ("graph", 4)
    assert report.reason is not None


@pytest.mark.parametrize("token", [1, 5])
@pytest.mark.parametrize("carrier", [as_processor, as_criterion, as_streamer, as_allowed_tokens])
@pytest.mark.slow(quick=1, ci=4)
def test_each_place_of_users_code(build, carrier, token):
    report = compare(build, _scale, carrier, token)
    assert (report.replays, report.reason) == (token - 1, "the model was changed in the middle of the call")


@pytest.mark.parametrize("carrier", [as_processor, as_streamer])
def test_a_weight_that_changes_in_place_keeps_the_graph(build, carrier):
    assert compare(build, _negate_in_place, carrier).reason is None


@pytest.mark.parametrize(("change", "launches"), [("attribute", 1), ("data", 0)])
def test_the_check_overlaps_a_step_unless_memory_may_have_been_freed(build, change, launches, monkeypatch):
    events, real = [], capture.capture

    def noting(run, device):
        graph = real(run, device)
        return graph._replace(replay=lambda: (events.append("replay"), graph.replay()))

    monkeypatch.setattr(capture, "capture", noting)
    compare(build, lambda model, patch: (events.clear(), CHANGES[change](model, patch)), as_streamer)
    assert len(events) == launches


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_next"])
def test_the_model_takes_over_windows_and_recurrent_states(model_type, device):
    def hook(model, patch):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, y: -y)

    assert compare(lambda: generating.model(model_type, device), hook, as_streamer, token=8).replays == 7


@pytest.mark.parametrize("change", ["switch", "disable", "scale"])
@pytest.mark.slow(quick=1, ci=3)
def test_adapters(build, change):
    peft = pytest.importorskip("peft")

    def adapted():
        base = build()  # Only the first call draws random numbers, so it must come before the seed.
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(base, config)
        model.add_adapter("other", config)
        return model.eval()

    changes = {
        "switch": lambda model, patch: model.set_adapter("other"),
        "disable": lambda model, patch: model.base_model.disable_adapter_layers(),
        "scale": lambda model, patch: model.model.model.layers[0].self_attn.q_proj.set_scale("default", 3),
    }
    assert compare(adapted, changes[change], as_streamer).replays == 4


def test_users_code_that_changes_nothing_keeps_every_graph(build, small_caches):
    report = compare(build, lambda model, patch: model(**generating.prompt(model.device)), as_streamer)
    assert (report.reason, report.replays, report.captures) == (None, generating.NEW_TOKENS - 1, 2)


@pytest.fixture
def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {f"w{index}": index for index in range(tiny.VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.decoder = tokenizers.decoders.Fuse()
    words.add_tokens(list("abcdef"))  # transformers spells these to find the strings of the other tokens.
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def test_the_libraries_own_code_needs_no_check(build, device, tokenizer, monkeypatch):
    async def in_a_loop():
        return transformers.AsyncTextIteratorStreamer(tokenizer)

    assert not trust.may_change_model(asyncio.run(in_a_loop()))
    monkeypatch.setattr(steps, "Snapshot", lambda *_: pytest.fail("it checks each step"))
    model = build()
    options = {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}
    options |= {"bad_words_ids": [[5]], "min_new_tokens": 4, "eos_token_id": 1, "max_time": 1e3}
    options |= {"stop_strings": ["abc"], "tokenizer": tokenizer, **generating.prompt(device, rows=1)}
    for kind in transformers.TextStreamer, transformers.TextIteratorStreamer:
        generating.generate(model, **options, streamer=kind(tokenizer))
        assert fp4kit.last_generation(model).loop == "graph"
    with contextlib.redirect_stdout(None):
        assert generation.Generator(model, tokenizer, 6, 0, _show).answer(options["input_ids"]).report.replays


@pytest.mark.parametrize("where", ["streamer", "its class", "its tokenizer", "show"])
def test_users_code_inside_the_libraries_streamers(where, tokenizer, monkeypatch):
    streamer = generation._Streamer(tokenizer, _show)
    assert not trust.may_change_model(streamer)
    owner, name = {
        "streamer": (streamer, "on_finalized_text"),
        "its class": (transformers.TextStreamer, "put"),
        "its tokenizer": (tokenizer, "decode"),
        "show": (streamer, "show"),
    }[where]
    monkeypatch.setattr(owner, name, functools.wraps(getattr(owner, name))(lambda *args: None))
    assert trust.may_change_model(streamer)


def test_guidance_runs_a_model(build):
    assert trust.may_change_model([transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, build())])
