"""Streams the text that a model generates, for one prompt or for a chat."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import TextStreamer

from ..graphs.store import GenerationReport, last_generation
from .text_input import tokens_of_chat


class Answer(NamedTuple):
    text: str
    tokens: int
    gap: float | None  # This is the median time between tokens, which leaves out the capture of a graph.
    report: GenerationReport | None


@dataclass(frozen=True)
class Generator:
    model: Any
    tokenizer: Any
    limit: int
    temperature: float
    show: Callable[[str], None]

    def __post_init__(self) -> None:
        if not self.model.can_generate():
            raise ValueError(f"{type(self.model).__name__} does not generate text")

    def answer(self, tokens: torch.Tensor) -> Answer:
        model, temperature = self.model, self.temperature
        if (largest := int(tokens.max())) >= (known := model.get_input_embeddings().num_embeddings):
            raise ValueError(
                f"the tokenizer is not this model's: it gave token {largest}, and the model has {known}"
            )
        streamer = _Streamer(self.tokenizer, self.show)
        tokens = tokens.to(model.device)
        settings = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        mask = torch.ones_like(tokens)
        model.generate(tokens, attention_mask=mask, max_new_tokens=self.limit, streamer=streamer, **settings)
        gaps = [later - earlier for earlier, later in itertools.pairwise(streamer.times[1:])]
        gap = statistics.median(gaps) if gaps else None
        return Answer(streamer.text, len(streamer.times) - 1, gap, last_generation(model))


class Chat:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._history: list[dict[str, str]] = []

    def answer(self, message: str) -> Answer:
        """Adds the message and its answer to the history, or neither if it fails or is interrupted."""
        generator = self._generator
        positions = getattr(generator.model.config.get_text_config(), "max_position_embeddings", None)
        room = positions - generator.limit if isinstance(positions, int) else torch.inf
        messages = [*self._history, {"role": "user", "content": message}]
        while (tokens := tokens_of_chat(generator.tokenizer, messages)).shape[1] > room:
            if len(messages) == 1:
                raise ValueError(
                    f"the message has {tokens.shape[1]} tokens and its answer up to {generator.limit}, "
                    f"but the model has only {positions} positions"
                )
            del messages[:2]
        if len(messages) <= len(self._history):
            note = f"the chat has outgrown the model's {positions} positions, so it loses its oldest messages"
            warnings.warn(note, stacklevel=2)
        answer = generator.answer(tokens)
        self._history = [*messages, {"role": "assistant", "content": answer.text}]
        return answer


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show
        self.text = ""
        self.times: list[float] = []  # These are the arrival times of the prompt, and then of each token.

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self.show(text)
