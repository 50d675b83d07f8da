"""Everything that takes part in a call sees what it would see in the plain loop."""

import threading

import generating
import pytest
import tiny
import torch

import fp4kit
from fp4kit.integrations.graphs import capture
from fp4kit.integrations.hf.decoding import steps

pytestmark = [pytest.mark.once_on_cpu, pytest.mark.slow(ci=2)]
transformers = tiny.transformers


@pytest.fixture(scope="module")
def model(device):
    return generating.model("llama", device)


@pytest.fixture(scope="module")
def tokenizer():
    """Each token is a word."""
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {f"w{index}.": index for index in range(tiny.VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0."))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.decoder = tokenizers.decoders.Fuse()
    words.add_tokens(list("abcdef"))  # transformers spells these to find the strings of the other tokens.
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0.")


class Witness:
    """Notes all that it is shown, as a logits processor, a stopping criterion and a streamer."""

    def __init__(self, events):
        self.events = events

    def process(self, input_ids, scores):
        self.events.append(("process", input_ids.tolist()))
        return scores

    def stop(self, input_ids, scores):
        self.events.append(("stop", input_ids.tolist(), scores and len(scores)))
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    def put(self, tokens):
        self.events.append(("put", tokens.tolist(), tokens.device))

    def end(self):
        self.events.append(("end",))

    def options(self):
        return {"logits_processor": [self.process], "stopping_criteria": [self.stop], "streamer": self}


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5], [6, 7]]},
        {"guidance_scale": 2.0},  # Its processor runs the model too.
        {"prefill_chunk_size": 4},
        {"cache_implementation": "dynamic"},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.slow(quick=1, ci=3)
def test_options(model, options):
    assert generating.compare(model, **options).reason is None


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.slow(quick=1, ci=3)
def test_rows_that_end_at_different_times(model, device, do_sample):
    answers = generating.generate(model, do_sample=do_sample, disable_compile=True).sequences[:, 7:]
    options = {"eos_token_id": [int(answers[0, 3]), int(answers[1, 8])], "do_sample": do_sample}
    results = []
    for is_plain in True, False:
        witness = Witness([])
        more = witness.options() | {"output_scores": True, "disable_compile": is_plain}
        output = generating.generate(model, **options, **more)
        results.append((output, witness.events, torch.rand(4, device=device).tolist()))
    (expected, *plain), (found, *replayed) = results
    assert 0 < fp4kit.last_generation(model).replays == len(found.logits) - 1 < 9
    assert replayed == plain
    assert found.keys() == expected.keys()
    generating.assert_same(found, expected)
    torch.testing.assert_close(found.scores, expected.scores, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_users", [False, True])
def test_the_next_step_waits_only_for_a_users_streamer(is_users, device, monkeypatch, request):
    if not is_users:
        request.getfixturevalue("trusted")
    events, real = [], capture.capture

    def noting(run, device):
        graph = real(run, device)
        return graph._replace(replay=lambda: (events.append(("replay",)), graph.replay()))

    monkeypatch.setattr(capture, "capture", noting)
    model = generating.model("llama", device)
    generating.generate(model, max_new_tokens=5)
    events.clear()
    generating.generate(model, max_new_tokens=5, streamer=Witness(events))
    # The prompt and the first token come before any replay, and no step follows the last token.
    middle = "put replay put replay put replay" if is_users else "replay put replay put replay put"
    assert " ".join(event[0] for event in events) == f"put put replay {middle} put end"


@pytest.mark.gpu
@pytest.mark.parametrize("do_sample", [False, True])
def test_the_host_waits_for_no_stream_between_tokens(model, do_sample):
    def forbid(input_ids, scores):
        torch.cuda.set_sync_debug_mode("error" if 9 < input_ids.shape[1] < 18 else "default")
        return scores

    try:
        generating.generate(model, do_sample=do_sample, logits_processor=[forbid], streamer=Witness([]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fp4kit.last_generation(model).replays == generating.NEW_TOKENS - 1


def test_no_step_is_launched_beyond_the_last_position(device):
    model = generating.model("gpt2", device, n_positions=12)

    def stop(input_ids, scores):
        return torch.full((1,), input_ids.shape[1] == 13, device=device)

    report = generating.compare(model, **generating.prompt(device, rows=1), stopping_criteria=[stop])
    assert report.replays == 5


def test_stop_strings(model, device, tokenizer):
    prompt = generating.prompt(device, rows=1)
    word = tokenizer.decode(generating.generate(model, **prompt).sequences[0, 12:13])
    assert 0 < generating.compare(model, **prompt, stop_strings=[word], tokenizer=tokenizer).replays <= 5


@pytest.mark.slow(quick=1, ci=3)
def test_a_pipeline(model, device, tokenizer):
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = pipeline("w3. w9. w4.", **options, disable_compile=True)
    assert pipeline("w3. w9. w4.", **options) == expected
    assert fp4kit.last_generation(pipeline.model).replays == 5


def test_a_prompt_of_embeddings(model, device):
    prompt = generating.prompt(device)
    embeddings = model.get_input_embeddings()(prompt["input_ids"])
    generating.compare(model, inputs_embeds=embeddings, attention_mask=prompt["attention_mask"])


def test_a_prompt_of_one_token_without_a_mask(model, device):
    generating.compare(model, input_ids=torch.tensor([[5]], device=device))


def test_the_callers_own_positions(model, device):
    generating.compare(model, position_ids=torch.arange(0, 14, 2, device=device).expand(2, -1))


def test_inference_mode_may_come_and_go(device):
    model = generating.model("qwen3_next", device)
    with torch.inference_mode():
        assert generating.compare(model).captures == 1
    assert generating.compare(model).captures == 0
    output = generating.generate(model)
    (cache,) = generating.cache_of(output).values()
    assert not any(own.is_inference() for own in (output.sequences, *output.logits, cache.layers[1].keys))


def test_an_interrupted_call_leaves_its_graph_usable(model):
    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 11:
            raise KeyboardInterrupt
        return scores * torch.nan if input_ids.shape[1] == 10 else scores

    with pytest.raises(KeyboardInterrupt):
        generating.generate(model, logits_processor=[interrupt])
    assert generating.compare(model).captures == 0


def test_a_call_inside_another_has_buffers_of_its_own(model, device):
    def generate_again(input_ids, scores):
        if input_ids.shape[1] == 11:
            generating.generate(model, **generating.prompt(device, seed=5))
        return scores

    generating.compare(model, logits_processor=[generate_again])


def test_threads_share_a_model(model, device):
    prompts = [generating.prompt(device, seed=seed) for seed in range(3)]
    expected = [generating.generate(model, **own, disable_compile=True) for own in prompts]
    found, reports, barrier = {}, [], threading.Barrier(len(prompts), timeout=60)

    def meet(input_ids, scores):
        if input_ids.shape[1] in (7, 11):
            barrier.wait()
        return scores

    def answer(index):
        found[index] = generating.generate(model, **prompts[index], logits_processor=[meet])
        reports.append(fp4kit.last_generation(model).reason)

    threads = [threading.Thread(target=answer, args=(index,)) for index in range(len(prompts))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert reports == [None] * len(prompts)
    for index, own in enumerate(expected):
        generating.assert_same(found[index], own)


def test_capacities(device):
    tokens = 1, 256, 257, 4096, 4097, 8192, 100_000
    assert list(map(steps.capacity_for, tokens)) == [256, 256, 512, 4096, 5120, 8192, 114_688]
