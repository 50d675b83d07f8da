"""Readies the kernels while vLLM loads the model, which is before it captures graphs or takes requests."""

import time
from collections.abc import Callable, Hashable

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from ...dispatch import warm_up as kernels

_logger = init_logger("vllm.fp4kit")  # vLLM shows only the loggers below its own.
_ready: set[Hashable] = set()


def max_tokens() -> int:
    """The most tokens that one step can have, with the padding to a captured graph's size."""
    config = get_current_vllm_config()
    captured = config.compilation_config.cudagraph_capture_sizes or ()
    return max((config.scheduler_config.max_num_batched_tokens, *captured))


def warm_up(
    kind: Hashable,
    call: Callable[[torch.Tensor], object],
    largest_x: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
    top_k: int = 1,
) -> None:
    """Readies `call(x)` for up to so many tokens, unless that was done for a layer of the same `kind`."""
    if (key := (kind, largest_x, dtype, device, top_k)) in _ready:
        return
    start = time.perf_counter()
    with torch.inference_mode():
        x = torch.zeros(largest_x, dtype=dtype, device=device)
        kernels.warm_up(lambda tokens: call(x[:tokens]), len(x), device, top_k)
    _ready.add(key)
    seconds = time.perf_counter() - start
    _logger.info("fp4kit readied a layer with K = %d for %d tokens in %.1f s", x.shape[1], len(x), seconds)
