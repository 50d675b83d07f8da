"""Streams the text that a model generates."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import TextStreamer


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show
        self.times: list[float] = []  # These are the arrival times of the prompt, and then of each token.

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)


def stream(
    model: Any,
    tokenizer: Any,
    tokens: torch.Tensor,
    limit: int,
    temperature: float,
    show: Callable[[str], None],
) -> tuple[int, float]:
    """Returns the number of tokens, and the seconds from the first to the last."""
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text")
    if (largest := int(tokens.max())) >= (known := model.get_input_embeddings().num_embeddings):
        raise ValueError(
            f"the tokenizer is not this model's: it gave token {largest}, and the model has {known}"
        )
    streamer = _Streamer(tokenizer, show)
    tokens = tokens.to(model.device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit, streamer=streamer, **sampling
    )
    return len(streamer.times) - 1, streamer.times[-1] - streamer.times[1]
