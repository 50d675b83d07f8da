"""Measures what calibrating a model of Llama-8B's shape costs on a GPU, without doing all of it.

Sampling is timed over its first steps, on the whole model. Fitting is timed on a few layers. The weights are
random and lie on the host. docs/performance.md has the figures.
"""

import copy
import time
from collections.abc import Iterator, Sized
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fp4kit
from fp4kit.integrations.calibration_data import WINDOW
from fp4kit.integrations.hf.sampling import sample_tokens
from fp4kit.models.calibration.blocks import running_on

LAYERS, INNER, VOCABULARY = 32, 14336, 128256
WINDOWS = 6 * INNER // WINDOW  # This is the default.
TIMED_STEPS, TIMED_LAYERS = 3, 2
GPU = torch.device("cuda")


class Timed(Exception):
    """Ends the sampling, and carries the seconds that all its steps would take."""


def llama(layers: int) -> Any:
    config = LlamaConfig(
        vocab_size=VOCABULARY, intermediate_size=INNER, num_hidden_layers=1, num_key_value_heads=8
    )
    with GPU:
        model: Any = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
    model = model.cpu()
    first = model.model.layers[0]
    for index in range(1, layers):
        # The layers share their memory, which saves most of the time that building them would take.
        shared = {id(weight): torch.nn.Parameter(weight.data) for weight in first.parameters()}
        model.model.layers.append(copy.deepcopy(first, shared | {id(model.config): model.config}))
        model.model.layers[index].self_attn.layer_idx = index
    model.config.num_hidden_layers = layers
    torch.cuda.reset_peak_memory_stats()
    return model


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def first_steps(steps: Sized) -> Iterator[None]:
    yield  # The first step reads the prompts, and allocates the cache.
    start = now()
    yield from [None] * (TIMED_STEPS - 1)
    raise Timed((now() - start) / (TIMED_STEPS - 1) * len(steps))


def sampling_seconds() -> float:
    model = llama(LAYERS)
    start = now()
    try:
        with running_on(model, GPU):
            sample_tokens(model, WINDOWS, WINDOW + 1, 0, first_steps)
    except Timed as timed:
        return float(timed.args[0] + now() - start)
    raise AssertionError("the sampling ended before it was timed")


def fitting_seconds(layers: int) -> float:
    model = llama(layers)
    windows = torch.randint(VOCABULARY, (WINDOWS, WINDOW))
    batches = [{"input_ids": batch} for batch in (windows[:1], *windows[1:].split(16))]
    start = now()
    fp4kit.quantize_model(model, "nvfp4", calibrate=fp4kit.Calibration(batches, device=GPU))
    return now() - start


def report(name: str, seconds: float) -> float:
    peaks = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
    print(f"{name}: {seconds:.1f} s; {peaks[0]:.1f} GB allocated and {peaks[1]:.1f} GB reserved", flush=True)
    return seconds


def main() -> None:
    print(torch.cuda.get_device_name())
    # Scaling up the whole time also scales its one-off costs, so this overestimates.
    fitting = report(f"fitting {TIMED_LAYERS} layers", fitting_seconds(TIMED_LAYERS)) * LAYERS / TIMED_LAYERS
    torch.cuda.empty_cache()
    sampling = report("sampling, extrapolated", sampling_seconds())
    print(f"{LAYERS} layers, extrapolated: {(fitting + sampling) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
