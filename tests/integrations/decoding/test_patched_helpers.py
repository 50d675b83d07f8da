"""Users' code never becomes part of a graph, wherever in the step it has been put."""

import cProfile
import functools
import gc
import logging
import pkgutil
import signal
import sys
import weakref
from unittest import mock

import generating
import pytest
import tiny

import fp4kit
from fp4kit.integrations.graphs import watching
from fp4kit.integrations.graphs.lookups import Lookups
from fp4kit.integrations.graphs.tracing import CannotCapture
from fp4kit.integrations.hf.decoding.trust import is_trusted

pytestmark = [pytest.mark.once_on_cpu, pytest.mark.slow(ci=2)]
transformers = tiny.transformers
llama = pytest.importorskip("transformers.models.llama.modeling_llama")

HELPERS = (
    "transformers.models.llama.modeling_llama:rotate_half",
    "transformers.models.llama.modeling_llama:LlamaConfig.__getattribute__",
    "transformers.integrations.sdpa_attention:use_gqa_in_sdpa",
    "transformers.masking_utils:_preprocess_mask_arguments",
    "transformers.cache_utils:DynamicLayer.update",
    "torch.nn.functional:embedding",
    "torch:rsqrt",
    "torch:Tensor.pow",
    "transformers:AttentionInterface._global_mapping[sdpa]",
    "transformers:AttentionMaskInterface._global_mapping[sdpa]",
)


@pytest.fixture
def model(device):
    return generating.model("llama", device)


def wrap(patch, helper, calls):
    def wrapper(*args, **kwargs):
        calls.append(None)
        return original(*args, **kwargs)

    if helper.endswith("[sdpa]"):
        registry = pkgutil.resolve_name(helper.removesuffix("[sdpa]"))
        patch.setitem(registry, "sdpa", functools.wraps(original := registry["sdpa"])(wrapper))
    else:
        target = helper.replace(":", ".")
        patch.setattr(target, functools.wraps(original := pkgutil.resolve_name(helper))(wrapper))


@pytest.mark.parametrize("is_kept", [False, True], ids=["first", "kept"])
@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.slow(quick=2, ci=6)
def test_a_helper_runs_as_often_as_in_the_plain_loop(model, helper, is_kept):
    if is_kept:
        generating.generate(model)
    expected, found = [], []
    for calls in expected, found:
        with pytest.MonkeyPatch.context() as patch:
            wrap(patch, helper, calls)
            generating.generate(model, disable_compile=calls is expected)
    assert "wrap.<locals>.wrapper" in fp4kit.last_generation(model).reason
    # fp4kit reads the config too.
    assert "Config" in helper or len(found) == len(expected) >= generating.NEW_TOKENS
    assert generating.compare(model).reason is None


@pytest.mark.parametrize("where", ["function", "attribute"])
def test_a_closure_that_changes_between_calls(model, where, monkeypatch):
    def scaled(x):
        return factor * x

    if where == "function":
        monkeypatch.setattr(llama, "rotate_half", scaled)
    else:
        del model.model.layers[0].mlp.act_fn
        model.model.layers[0].mlp.act_fn = scaled
    for factor in 1, 2:  # noqa: B007
        assert "scaled" in generating.compare(model, "plain").reason


def test_a_mock_counts_every_call(model):
    with mock.patch.object(llama, "rotate_half", wraps=llama.rotate_half) as spy:
        generating.generate(model)
    assert spy.call_count == 2 * model.config.num_hidden_layers * generating.NEW_TOKENS


def test_a_refusal_does_not_keep_a_patch_or_its_model_alive(device):
    model = generating.model("llama", device)
    with mock.patch.object(llama, "rotate_half", lambda x, model=model: x):
        generating.compare(model, "plain")
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.fixture
def debugger():
    """It notes the name of each function that is called."""
    names, before = set(), sys.gettrace()

    def trace(frame, event, argument):
        names.add(frame.f_code.co_name)

    sys.settrace(trace)
    yield names
    after = sys.gettrace()
    sys.settrace(before)
    assert after is trace


def test_a_debugger_goes_on_working(model, debugger):
    assert generating.compare(model).reason is None
    assert {"rotate_half", "_step_layer"} <= debugger
    assert sys.getprofile() is None


def test_a_profiler_goes_on_working(model, monkeypatch):
    with cProfile.Profile():
        before = sys.getprofile()
        assert generating.compare(model).reason is None
        monkeypatch.setattr(llama, "rotate_half", lambda x: x)
        generating.compare(model, "plain")
        assert sys.getprofile() is before


def test_a_profiler_together_with_a_debugger(model, debugger):
    sys.setprofile(lambda *_: None)
    try:
        assert "a profiler and a debugger" in generating.compare(model, "plain").reason
    finally:
        sys.setprofile(None)


def test_handlers_of_signals_and_of_logs_are_no_part_of_the_step():
    seen = []

    class Handler(logging.Handler):
        def emit(self, record):
            seen.append("log")

    logger = logging.Logger("a library's")
    logger.addHandler(Handler())
    watching.watch(functools.partial(logger.warning, "a note"), is_trusted, Lookups())
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append("signal"))
    try:
        watching.watch(functools.partial(signal.raise_signal, signal.SIGUSR1), is_trusted, Lookups())
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(CannotCapture, match="<lambda>"):
        watching.watch(lambda: seen.append("step"), is_trusted, Lookups())
    assert seen == ["log", "signal"]
