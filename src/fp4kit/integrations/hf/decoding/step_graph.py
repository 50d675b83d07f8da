"""Makes and checks the graph of one decoding step, for one batch size and one capacity of the cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...graphs import capture, compiling, rewrites, tracing
from ...graphs.fingerprint import PLAIN_TYPES, Fingerprint, restoring_attributes
from ...graphs.lookups import Lookups
from ...graphs.tracing import CannotCapture, storage
from ...graphs.watching import watch
from .static_cache import Buffers, StepCache
from .trust import is_trusted


class Inputs(NamedTuple):
    """The arguments that `prepare_inputs_for_generation` has made for one step."""

    cache_name: str
    mask: torch.Tensor | None
    tensors: dict[str, torch.Tensor]
    options: dict[str, Any]

    @classmethod
    def of(cls, arguments: dict[str, Any], cache: Any, length: int | None) -> "Inputs":
        rest = dict(arguments)
        if (name := next((name for name, own in rest.items() if own is cache), None)) is None:
            raise CannotCapture("the model has dropped its cache")
        del rest[name]
        rest.pop("tokenizer", None)  # It is meant for the stop strings, but `generate` passes it on.
        mask, tokens = rest.pop("attention_mask", None), rest.get("input_ids")
        if tokens is None or tokens.shape[1:] != (1,):
            raise CannotCapture("the model's step takes more than one token")
        if length is None:  # With only recurrent layers, padding matters only in the prompt.
            mask = None
        elif mask is not None and getattr(mask, "shape", None) != (len(tokens), length + 1):
            raise CannotCapture("the attention mask does not have one entry for each token")
        tensors = {name: own for name, own in rest.items() if isinstance(own, torch.Tensor)}
        options = {name: own for name, own in rest.items() if name not in tensors}
        if odd := [name for name, own in options.items() if type(own) not in PLAIN_TYPES]:
            raise CannotCapture(f"the model is passed {odd[0]}, which is neither a tensor nor a plain value")
        return cls(name, mask, tensors, options)

    def kind(self) -> tuple[Any, ...]:
        return len(self.tensors["input_ids"]), *sorted(self.tensors), *sorted(self.options.items())


class StepGraph:
    """It holds neither the model nor its weights, so they are freed as if there were no graph."""

    def __init__(self, buffers: Buffers, inputs: Inputs, logits: torch.Tensor, lookups: Lookups) -> None:
        self.buffers, self.lookups = buffers, lookups
        self.logits = torch.empty_like(logits, dtype=torch.float32)
        self._inputs = {name: own.clone() for name, own in inputs.tensors.items()}

    def capture(
        self,
        model: Any,
        inputs: Inputs,
        has_keys: bool,
        reset: Callable[[], None],
        compile_options: dict[str, Any] | None,
    ) -> None:
        """Runs the step several times. `reset` fills the buffers with the state before that step."""
        device = self.logits.device
        mask = {"attention_mask": self.buffers.mask} if has_keys else {}

        def step() -> None:
            cache = StepCache(self.buffers)
            arguments = self._inputs | inputs.options | mask | {inputs.cache_name: cache}
            self.logits.copy_(model(**arguments, return_dict=True).logits[:, -1])
            cache.finish()

        fingerprint = Fingerprint(model)
        trace = self._trace(model, fingerprint, step, reset)
        if compile_options is None:
            rewrites.rewrite(trace, rewrites.ALL)
            run = trace.function()
        else:
            rewrites.rewrite(trace, rewrites.BEFORE_COMPILING)
            run = compiling.compiled(trace, compile_options)
        reset()
        run()  # Kernels are compiled and loaded on their first use, which a capture does not allow.
        self._graph = capture.capture(run, device)

        read = set(map(storage, trace.inputs.values()))
        self._inputs = {name: own for name, own in self._inputs.items() if storage(own) in read}
        self._settings = fingerprint.settings
        # A tensor that the step does not read may change, as Qwen-VL's position offsets do with each prompt.
        self._places = {
            index: fingerprint.places[index] for index, own in enumerate(fingerprint.storages) if own in read
        }
        weights = set(fingerprint.storages)
        self._operands = [own for own in trace.inputs.values() if storage(own) not in weights]
        self.bytes = self._graph.bytes + sum(own.nbytes for own in (self.logits, *self.buffers.tensors()))

    def _trace(
        self, model: Any, before: Fingerprint, step: Callable[[], None], reset: Callable[[], None]
    ) -> tracing.Trace:
        """Traces the step, and refuses it unless the trace can stand in for the model.

        Two traces differ if Python keeps state between steps. Running a trace gives other logits if the model
        has launched a kernel that the trace could not see.
        """
        writable = [self.logits, *self.buffers.tensors(), *self._inputs.values()]
        traces = []
        with restoring_attributes(model):
            for run, probe in (functools.partial(watch, step, is_trusted, self.lookups), False), (step, True):
                reset()
                traces.append(tracing.trace(run, self.logits.device, writable, probe))
            after = Fingerprint(model)
        if (before.settings, before.places) != (after.settings, after.places) or not traces[0].is_same(
            traces[1]
        ):
            raise CannotCapture("the model keeps state outside its cache, and changes it in each step")
        expected = self.logits.clone()
        reset()
        traces[0].function()()
        if not torch.allclose(self.logits, expected, rtol=0, atol=0, equal_nan=True):
            raise CannotCapture(
                "the model launches kernels that are not torch operators, or is not repeatable"
            )
        return traces[0]

    def is_current(self, fingerprint: Fingerprint) -> bool:
        return (
            fingerprint.settings == self._settings
            and all(fingerprint.places[index] == own for index, own in self._places.items())
            and self.lookups.is_current()
        )

    def accepts(self, inputs: Inputs) -> bool:
        given = inputs.tensors
        return all(
            (own.shape, own.dtype) == (given[name].shape, given[name].dtype)
            for name, own in self._inputs.items()
        )

    def replay(self, inputs: Inputs) -> torch.Tensor:
        """The next replay overwrites the result."""
        for name, own in self._inputs.items():
            own.copy_(inputs.tensors[name])
        self._graph.replay()
        return self.logits
