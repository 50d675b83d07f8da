"""Times the loops that can drive a model's decoding, on the models of `fp4kit bench --suite model`.

    python tools/decoding_loops.py

Each figure is tokens a second, without the prompt's time. On a CPU, no loop is compiled or captured.
"""

import dataclasses
import gc
from functools import partial

import torch
import transformers

from fp4kit.bench import whole_model

WEIGHTS = whole_model.DENSE, "nvfp4"


def by_generate(setup: whole_model.Setup, weights: str, device: torch.device, cache: str) -> float:
    model = whole_model.random_model(setup, weights, device)
    prompt = torch.randint(setup.vocabulary, (1, setup.prompt), device=device)
    generate = partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), cache_implementation=cache
    )
    # The first token comes with the prompt. The longer run goes first, as it sizes the static cache of both.
    longer, shorter = (
        whole_model.median_seconds(partial(generate, min_new_tokens=count, max_new_tokens=count), device)
        for count in (1 + setup.decoded, 1)
    )
    return setup.decoded / (longer - shorter)


def report(loop: str, dense: float, fp4: float) -> None:
    print(f"{loop:36}{dense:10.1f}{fp4:10.1f}{fp4 / dense:10.2f}", flush=True)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    setup = whole_model.setup(device)
    print(f"{setup.name}'s shape on {device}, with transformers {transformers.__version__}")
    print(f"{'loop':36}{WEIGHTS[0]:>10}{WEIGHTS[1]:>10}{'speed-up':>10}")
    for cache in "static", "dynamic":
        rates = []
        for weights in WEIGHTS:
            rates.append(by_generate(setup, weights, device, cache))
            torch.compiler.reset()
            gc.collect()
        report(f"generate, with a {cache} cache", *rates)
    results = whole_model.measure(dataclasses.replace(setup, compiled=False), device, kinds=WEIGHTS)
    if wrong := [result.weights for result in results if result.failed]:
        raise SystemExit(f"The logits are wrong with {' and '.join(wrong)} weights.")
    report("the bench's step, not compiled", *(result.tokens_per_second for result in results))


if __name__ == "__main__":
    main()
