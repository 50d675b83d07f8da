"""Greedy decoding and sampling, with the GPU kept one step ahead of the host.

Logits processors, stopping criteria, the streamer and the random numbers see what they would in transformers'
loop, in the same order. The difference is that the next step is launched before the host waits for a token.
Only a streamer with users' code makes the step wait, since it may change the model, even a weight in place.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from ...graphs.store import store_of
from .steps import Steps
from .trust import may_change_model


def decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
    streamer: Any,
    kwargs: dict[str, Any],
    cache_name: str,
    compile_options: dict[str, Any] | None,
) -> Any:
    returns_all = bool(config.return_dict_in_generate)
    scores: Any = () if returns_all and config.output_scores else None
    raw_logits: Any = () if returns_all and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    pad = config._pad_token_tensor.to(input_ids.device) if pads else None
    unfinished = torch.ones(len(input_ids), dtype=torch.int64, device=input_ids.device)
    max_length = stopping_criteria.max_length or config.max_length
    waits_for_streamer = may_change_model(streamer)
    may_change = (
        waits_for_streamer or may_change_model(logits_processor) or may_change_model(stopping_criteria)
    )

    outputs = model._prefill(input_ids, config, kwargs, is_first_iteration=True)
    with contextlib.ExitStack() as stack:
        # In transformers 5.17, this gives dense experts the implementation that suits a single token.
        stack.enter_context(getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)())
        most_steps = max_length - input_ids.shape[1] - 1
        last = outputs.logits[:, -1].clone()
        steps = Steps(model, kwargs[cache_name], last, most_steps, returns_all, compile_options, may_change)
        stack.callback(lambda: setattr(store_of(model), "report", steps.close()))
        while True:
            kwargs = model._update_model_kwargs_for_generation(outputs, kwargs)
            logits = outputs.logits[:, -1].to(copy=True, dtype=torch.float32, device=input_ids.device)
            del outputs  # Those of the prompt can be large.
            processed = logits_processor(input_ids, logits)
            if scores is not None:
                scores += (processed,)
            if raw_logits is not None:
                raw_logits += (logits,)
            if config.do_sample:
                tokens = torch.multinomial(processed.softmax(-1), num_samples=1).squeeze(1)
            else:
                tokens = processed.argmax(-1)
            if pad is not None:
                tokens = torch.where(unfinished.bool(), tokens, pad)
            input_ids = torch.cat([input_ids, tokens[:, None]], -1)
            unfinished = unfinished & ~stopping_criteria(input_ids, scores)

            arrival = _send_to_host(tokens, unfinished)
            arguments = None
            if not waits_for_streamer and input_ids.shape[1] < max_length:
                arguments = steps.start(input_ids, kwargs)
            host_tokens, host_unfinished = arrival()
            if streamer is not None:
                streamer.put(host_tokens)
            if not host_unfinished.any():
                break
            outputs = steps.finish(arguments or steps.start(input_ids, kwargs))

    if streamer is not None:
        streamer.end()
    if not returns_all:
        return input_ids
    field = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
    fields = {"sequences": input_ids, "scores": scores, "logits": raw_logits, field: kwargs[cache_name]}
    return GenerateDecoderOnlyOutput(**fields)


def _send_to_host(*tensors: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
    """Starts to copy the tensors. The returned function waits for that, but not for any later launch."""
    if not tensors[0].is_cuda:
        return lambda: list(tensors)
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[torch.Tensor]:
        copied.synchronize()
        return [own.clone() for own in copies]  # A streamer that kept the copies would keep pinned memory.

    return wait
