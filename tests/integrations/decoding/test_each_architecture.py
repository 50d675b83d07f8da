"""A graph gives the plain loop's tokens, logits and cache, whatever the architecture."""

import operator

import generating
import pytest
import tiny
import torch

import fp4kit
from fp4kit.integrations.graphs import rewrites

pytestmark = [pytest.mark.once_on_cpu, pytest.mark.slow(ci=2)]

FULL_ATTENTION = (
    "llama qwen2 qwen3 gemma phi phi3 gpt2 gpt_neox gptj opt bloom falcon stablelm olmo2 granite glm4"
)
WINDOWS = "mistral gemma2 gemma3_text gemma3n_text gemma4_text cohere2 olmo3 exaone4 llama4_text"
EXPERTS = "mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss deepseek_v3 glm4_moe minimax_m2"
RECURRENT = "qwen3_next qwen3_5_text nemotron_h lfm2 jamba bamba granitemoehybrid falcon_h1"
WITHOUT_KEYS = "mamba mamba2 falcon_mamba"
# One of each kind of cache and of attention.
KINDS = "llama", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next", "falcon_h1", "llama4_text"


@pytest.mark.slow(quick=4, ci=24)
@pytest.mark.parametrize(
    "model_type", f"{FULL_ATTENTION} {WINDOWS} {EXPERTS} {RECURRENT} {WITHOUT_KEYS}".split()
)
def test_a_padded_batch_that_outgrows_its_cache(model_type, device, small_caches):
    model = generating.model(model_type, device)
    report = generating.compare(model)
    captures = 1 if model_type in WITHOUT_KEYS.split() else 2
    assert (report.reason, report.replays, report.captures) == (None, generating.NEW_TOKENS - 1, captures)
    # This prompt is longer than the window, and meets buffers that the first one has used.
    report = generating.compare(model, **generating.prompt(device, length=13, seed=2))
    assert (report.reason, report.captures) == (None, 0)


@pytest.mark.slow(quick=1, ci=3)
@pytest.mark.parametrize("model_type", KINDS)
def test_the_returned_cache_continues_the_answer(model_type, device):
    """The answer stops early, when the next step may already be running."""
    model = generating.model(model_type, device)

    def stop(input_ids, scores):
        return torch.full((2,), input_ids.shape[1] == 15, device=device)

    answers = []
    for is_plain in True, False:
        first = generating.generate(model, stopping_criteria=[stop], disable_compile=is_plain)
        assert fp4kit.last_generation(model).replays == (0 if is_plain else 7)
        generating.generate(model, **generating.prompt(device, seed=3))  # This must not reach that cache.
        mask = torch.nn.functional.pad(generating.prompt(device)["attention_mask"], (0, 8), value=1)
        rest = {"input_ids": first.sequences, "attention_mask": mask, **generating.cache_of(first)}
        answers.append(generating.generate(model, **rest, max_new_tokens=5))
    generating.assert_same(*answers)


@pytest.mark.slow(quick=1, ci=4)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "phi3", "qwen3_5_text"])
def test_16_bits_are_as_exact_as_in_the_plain_loop(model_type, dtype, device):
    model = generating.model(model_type, device).to(dtype)
    tokens = torch.randint(tiny.VOCABULARY, (64,), generator=torch.Generator().manual_seed(0)).tolist()

    def logits(**options):
        """Every run is fed the same tokens."""
        allowed = {"prefix_allowed_tokens_fn": lambda row, ids: [tokens[row + len(ids)]]}
        return torch.stack(generating.generate(model, **allowed, **options).logits)

    plain, replayed = logits(disable_compile=True), logits()
    assert fp4kit.last_generation(model).loop == "graph", fp4kit.last_generation(model)
    model.float()
    exact = logits(disable_compile=True)
    assert (replayed - exact).norm() < 1.25 * (plain - exact).norm()


def test_a_window_that_is_longer_than_the_first_cache(device, small_caches):
    model = generating.model("mistral", device, sliding_window=20)
    assert generating.compare(model, max_new_tokens=24).captures == 2


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_layers_that_share_their_keys(model_type, device):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    if model_type == "gemma3n_text":
        layers |= {"intermediate_size": [96] * 4, "activation_sparsity_pattern": [0.95, 0.0] * 2}
    generating.compare(generating.model(model_type, device, num_kv_shared_layers=2, **layers))


@pytest.mark.parametrize(("model_type", "most"), [("llama", 14), ("qwen3", 15), ("gpt_oss", 27)])
def test_a_layer_launches_few_operators(model_type, most, device, monkeypatch):
    counts, rewrite = [], rewrites.rewrite

    def counting(trace, rules):
        rewrite(trace, rules)
        calls = [node.target for node in trace.graph.nodes if node.op == "call_function"]
        counts.append(
            sum(own is not operator.getitem and not getattr(own, "is_view", False) for own in calls)
        )

    monkeypatch.setattr(rewrites, "rewrite", counting)
    for layers in 2, 3:
        kinds = {} if model_type == "llama" else {"layer_types": ["full_attention"] * layers}
        generating.generate(
            generating.model(model_type, device, num_hidden_layers=layers, **kinds).bfloat16()
        )
    assert counts[1] - counts[0] <= most


def test_eager_attention(device):
    model = generating.model("llama", device)
    model.set_attn_implementation("eager")
    generating.compare(model)


def test_a_prompt_with_an_image(device):
    model = generating.model("llava", device, "ImageTextToText")
    vision = model.config.vision_config
    model.config.image_token_id = model.config.image_token_index = 2
    patches = (vision.image_size // vision.patch_size) ** 2
    tokens = torch.tensor([[5, *[2] * patches, 6, 7]], device=device)
    for seed, captures in (0, 1), (1, 0):
        size = 1, 3, vision.image_size, vision.image_size
        pixels = torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(device)
        report = generating.compare(model, input_ids=tokens, pixel_values=pixels, suppress_tokens=[2])
        assert (report.reason, report.captures) == (None, captures)


def test_positions_with_three_axes(device):
    model = generating.model("qwen2_5_vl", device, "ImageTextToText")
    assert [generating.compare(model).captures for _ in range(2)] == [1, 0]


@pytest.mark.slow(ci=0)
@pytest.mark.parametrize("model_type", KINDS)
def test_compiling_with_inductor(model_type, device):
    model = generating.model(model_type, device)
    report = generating.compare(model, "compiled graph", compile_config=tiny.transformers.CompileConfig())
    assert (report.reason, report.captures) == (None, 1)


def test_a_compiler_that_fails_is_quoted(device):
    def backend(graph, inputs):
        raise RuntimeError("no such luck")

    config = tiny.transformers.CompileConfig(backend=backend)
    model = generating.model("llama", device)
    expected = generating.generate(model, disable_compile=True)
    generating.assert_same(generating.generate(model, compile_config=config), expected)
    assert fp4kit.last_generation(model).reason == "capturing failed: no such luck"


def test_the_layers_share_their_compiled_code(device):
    def count(layers):
        graphs = []
        config = tiny.transformers.CompileConfig(backend=lambda graph, inputs: graphs.append(0) or graph)
        model = generating.model("llama", device, num_hidden_layers=layers)
        expected = generating.generate(model, disable_compile=True).sequences
        options = {"cache_implementation": "static", "compile_config": config}
        found = model.generate(**generating.prompt(device), max_new_tokens=generating.NEW_TOKENS, **options)
        assert fp4kit.last_generation(model).loop == "compiled graph"
        assert torch.equal(found, expected)
        return len(graphs)

    assert 0 < count(3) == count(5)
