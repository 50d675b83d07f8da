"""Gives one model our decoding loop, through a subclass of its class.

The subclass overrides `_sample`, as transformers' own models with a special loop do. `generate` looks that
method up on the class, so setting it on the model would do nothing. The `custom_generate` argument would be
the public way, but `generate` then drops the tokenizer that stop strings need. A `generate` that was set on
the model would refer to the model, and that cycle would keep its memory after `del`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import CompileConfig, DynamicCache, GenerationMixin

from ....nn.subclasses import mix_in, mix_out
from ...graphs.fingerprint import Fingerprint
from ...graphs.store import GenerationReport, last_generation, store_of
from . import loop, obstacles

_CACHE_NAMES = "cache", "past_key_values", "cache_params"
# These modes of torch.compile would put graphs of their own inside ours.
_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}


class GraphDecoding:
    @functools.wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = last_generation(self)
        result = super().generate(*args, **kwargs)  # type: ignore[misc]
        if last_generation(self) is earlier:  # `_sample` would have left a report.
            _report_plain(self, "the call is neither greedy decoding nor sampling")
        return result

    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        config = generation_config
        name = next((name for name in _CACHE_NAMES if kwargs.get(name) is not None), _CACHE_NAMES[0])
        cache, new_tokens = kwargs.get(name), config.max_length - input_ids.shape[1]
        reason = obstacles.in_call(self, config, cache, new_tokens, synced_gpus)
        reason = reason or obstacles.in_model(self, _original(type(self)))
        if reason is None and config.cache_implementation == "static":
            cache = DynamicCache(config=self.config.get_text_config(decoder=True))
            # If an earlier capture failed, leave the call to transformers, which can still compile the step.
            reason = next(iter(store_of(self).refusals(Fingerprint(self)).values()), None)
        if (reason := reason or obstacles.in_cache(cache)) is None:
            arguments = input_ids, logits_processor, stopping_criteria, config, streamer
            return loop.decode(self, *arguments, kwargs | {name: cache}, name, _compile_options(config))
        try:
            return super()._sample(  # type: ignore[misc]
                input_ids,
                logits_processor=logits_processor,
                stopping_criteria=stopping_criteria,
                generation_config=config,
                synced_gpus=synced_gpus,
                streamer=streamer,
                **kwargs,
            )
        finally:
            _report_plain(self, reason)

    def _apply(self: Any, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """A model that leaves the GPU must not leave its graphs' memory behind."""
        device = self.device
        result = super()._apply(fn, *args, **kwargs)  # type: ignore[misc]
        if self.device != device:
            store_of(self).release()
        return result


def install(model: Any) -> None:
    if isinstance(model, GenerationMixin):
        mix_in(GraphDecoding, model)


def uninstall(model: Any) -> None:
    if mix_out(GraphDecoding, model):
        store_of(model).release()
        store_of(model).report = None


def _original(kind: type) -> type:
    return kind.__mro__[kind.__mro__.index(GraphDecoding) + 1]


def _report_plain(model: Any, reason: str) -> None:
    store = store_of(model)
    store.report = GenerationReport("plain", reason, kept_bytes=store.bytes)


def _compile_options(config: Any) -> dict[str, Any] | None:
    """The arguments of `torch.compile`, if the call asks for compiling in either of transformers' ways."""
    if config.compile_config is None and config.cache_implementation != "static":
        return None
    options: dict[str, Any] = (config.compile_config or CompileConfig()).to_dict()
    return options | {"mode": _WITHOUT_GRAPHS.get(options["mode"], options["mode"]), "dynamic": False}
