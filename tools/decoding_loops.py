"""Times `generate` in each of its loops, on models with random weights.

    python tools/decoding_loops.py [SHAPE ...]

Each figure is tokens a second at batch size 1, without the prompt's time. A CPU has only the plain loop.
"""

import argparse
import gc
import statistics
import time
from typing import Any

import torch
import transformers

import fp4kit
from fp4kit.integrations.hf.decoding import mixin
from fp4kit.models.export import fp4_modules

PROMPT = 128
REPEATS = 3
# Each loop has its options, and the number of tokens that are timed.
LOOPS: dict[str, tuple[dict[str, Any], int]] = {
    "plain": ({"disable_compile": True}, 16),
    "graph": ({}, 128),
    "compiled graph": ({"cache_implementation": "static"}, 128),
}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama-8B": (
        "llama",
        {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
    ),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Qwen3-30B-A3B": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
    "SmolLM2-135M": (
        "llama",
        {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    ),
}


def random_model(shape: str, is_fp4: bool, device: torch.device) -> Any:
    """FP4 weights are drawn as codes, because the larger shapes hardly fit the GPU in bfloat16."""
    kind, settings = SHAPES[shape]
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    with torch.device("meta") if is_fp4 else device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if not is_fp4:
        mixin.install(model)  # The dense model gets the same loop.
        return model
    fp4kit.quantize_model(model).to_empty(device=device)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(1) if "norm" in name else parameter.normal_(std=0.02)
        model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for layer in fp4_modules(model).values():
        for w in map(layer._weights, layer._weight_buffers):
            # These scales give the weights about the deviation with which transformers initializes them.
            w.codes.random_()
            w.scales.view(torch.uint8).fill_(0x38 if w.format == "nvfp4" else 120)
            if w.global_scale is not None:
                w.global_scale.fill_(2**-7)
    return model


def seconds(model: Any, count: int, **options: Any) -> float:
    prompt = torch.arange(1000, 1000 + PROMPT, device=model.device)[None]
    options |= {"min_new_tokens": count, "max_new_tokens": count, "attention_mask": torch.ones_like(prompt)}
    begun = time.perf_counter()
    model.generate(prompt, pad_token_id=0, **options).cpu()
    return time.perf_counter() - begun


def first_call(model: Any, loop: str) -> float:
    options, count = LOOPS[loop]
    seconds(model, 2, disable_compile=True)  # This compiles the kernels, which every loop needs.
    return seconds(model, 1 + count, **options)


def measure(model: Any, loop: str, first: float) -> str:
    options, count = LOOPS[loop]
    if (report := fp4kit.last_generation(model)) is None or report.loop != loop:
        return f"did not run: {report}"
    # The first token comes with the prompt.
    longer = statistics.median(seconds(model, 1 + count, **options) for _ in range(REPEATS))
    shorter = statistics.median(seconds(model, 1, disable_compile=True) for _ in range(REPEATS))
    return f"{count / (longer - shorter):6.1f} tokens/s, and {first - longer:4.1f} s more for the first call"


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    shapes = parser.parse_args().shapes or (list(SHAPES)[:-1] if device.type == "cuda" else list(SHAPES)[-1:])
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    for shape in shapes:
        for is_fp4 in False, True:
            model = random_model(shape, is_fp4, device)
            for loop in LOOPS if device.type == "cuda" else ["plain"]:
                result = measure(model, loop, first_call(model, loop))
                print(f"{shape:15}{'FP4' if is_fp4 else 'bf16':6}{loop:16}{result}", flush=True)
            del model
            torch.compiler.reset()
            gc.collect()


if __name__ == "__main__":
    main()
