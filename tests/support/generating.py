"""Runs `generate` in both of its loops on tiny FP4 models, and compares them."""

import copy
import functools

import tiny
import torch

import fp4kit

NEW_TOKENS = 14
WINDOW = 10  # The prompts are shorter than this, and the answers end beyond it.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "chunk_size": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    # In these, two heads share each key.
    **{name: {"num_attention_heads": 4} for name in ("llama", "mistral", "qwen3", "gemma3_text", "gpt_oss")},
}


def model(model_type="llama", device="cpu", head="CausalLM", **settings):
    """Each call gives a model of its own."""
    if settings:
        return _build(model_type, head, settings).to(device)
    return copy.deepcopy(_kept(model_type, head)).to(device)


@functools.cache
def _kept(model_type, head):
    return _build(model_type, head, {})


def _build(model_type, head, settings):
    settings = _SETTINGS.get(model_type, {}) | settings
    config = tiny.config(model_type, **settings)
    windows = {
        name: WINDOW for name in ("sliding_window", "attention_chunk_size") if getattr(config, name, None)
    }
    dense = tiny.build(model_type, head, **windows | settings)
    dense.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
    format, rule = ("mxfp4", "even") if model_type == "gpt_oss" else ("nvfp4", "nearest")
    return fp4kit.quantize_model(dense, format, rule=rule)


def prompt(device, rows=2, length=7, seed=1):
    """The first of several rows is padded on the left."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, tiny.VOCABULARY, (rows, length), generator=generator, device="cpu")
    mask = torch.ones_like(tokens)
    if rows > 1:
        mask[0, :3] = 0
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def generate(model, **options):
    defaults = {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    given = {} if options.keys() & {"input_ids", "inputs_embeds"} else prompt(model.device)
    torch.manual_seed(0)
    return model.generate(**defaults | given | options)


def compare(model, loop="graph", **options):
    """Checks a call against the plain loop, and returns its report."""
    expected = generate(model, **options | {"disable_compile": True})
    assert fp4kit.last_generation(model).loop == "plain"
    found = generate(model, **options)
    report = fp4kit.last_generation(model)
    assert report.loop == loop, report
    assert_same(found, expected)
    return report


def assert_same(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


def cache_of(output):
    """Returns the cache as an argument of `generate`, under the name that this transformers gives it."""
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}
