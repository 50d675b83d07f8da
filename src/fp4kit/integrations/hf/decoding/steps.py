"""Runs the decoding steps of one call: from a graph while that is possible, and otherwise in the model."""

import functools
import threading
from collections.abc import Hashable
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from ...graphs import capture
from ...graphs.fingerprint import Fingerprint
from ...graphs.lookups import Lookups
from ...graphs.snapshot import Snapshot
from ...graphs.store import GenerationReport, store_of
from ...graphs.tracing import CannotCapture
from . import obstacles, static_cache
from .checking import check_against_model
from .step_graph import Inputs, StepGraph

_LEAST_CAPACITY = 256
# A new graph has room for this many more tokens, if the call may need them. Compiling again costs far more
# than capturing again, so a compiled graph has more.
_ROOM, _COMPILED_ROOM = 512, 2048
# Tracing and compiling set flags of torch that all threads share.
_making_a_graph = threading.RLock()


def capacity_for(tokens: int) -> int:
    """Rounds up to a power of two, so that calls share graphs. Above 4096 it wastes at most a quarter."""
    power = max(1 << (tokens - 1).bit_length(), _LEAST_CAPACITY)
    unit = power if power <= 4096 else power // 8
    return -(-tokens // unit) * unit


class Steps:
    def __init__(
        self,
        model: Any,
        cache: Any,
        logits: torch.Tensor,
        most_steps: int,
        returns_cache: bool,
        compile_options: dict[str, Any] | None,
        may_change: bool,
    ) -> None:
        """`cache` and `logits` are what the prompt has left.

        `may_change` says that users' code runs between the steps, and may change the model.
        """
        self._model, self._cache, self._logits = model, cache, logits
        self._steps_left, self._returns_cache = most_steps, returns_cache
        self._compile_options = compile_options
        self._visited: list[Any] = []
        self._store, self._fingerprint = store_of(model), Fingerprint(model, self._visited)
        self._snapshot = Snapshot(self._visited, Lookups()) if may_change else None
        self._preparer = model.prepare_inputs_for_generation
        config = model.config.get_text_config(decoder=True)
        self._positions = getattr(config, "max_position_embeddings", None) or torch.inf
        # The mask of chunked attention depends on where each key lies, which a ring would hide.
        self._rings = getattr(config, "attention_chunk_size", None) is None
        self._length: int | None = None
        self._graph: StepGraph | None = None
        self._key: tuple[Hashable, ...] = ()
        self._reason: str | None = None
        self._is_ahead = False
        self._replays = self._captures = 0

    def start(self, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> Any:
        """Returns the next step's arguments, and may launch that step."""

        def prepare() -> Any:
            return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **kwargs)

        checks_later = self._can_check_later()
        if not checks_later:
            self._check_for_changes()
        self._launch_ahead(arguments := prepare())
        return prepare() if checks_later and self._check_for_changes() else arguments

    def finish(self, arguments: dict[str, Any]) -> Any:
        """Returns the outputs of the next step, which `start` may have launched."""
        if self._reason is None and not self._is_ahead:
            self._launch(arguments)
        self._is_ahead = False
        self._steps_left -= 1
        if self._graph is None:
            return self._model(**arguments, return_dict=True)
        self._replays += 1
        if self._length is not None:
            self._length += 1
        return CausalLMOutput(logits=self._graph.logits[:, None])

    def close(self) -> GenerationReport:
        self._leave_graph(restore=self._returns_cache)
        loop = "graph" if self._compile_options is None else "compiled graph"
        reason = self._reason or (None if self._replays else "the first token was also the last")
        return GenerationReport(
            loop if self._replays else "plain", reason, self._replays, self._captures, self._store.bytes
        )

    def _can_check_later(self) -> bool:
        """Whether a step may run while the model is checked for changes, and be dropped if there are any."""
        return (
            self._snapshot is not None
            and not static_cache.is_recurrent(self._cache)
            and self._snapshot.has_same_memory()
            # Another function might read the dynamic cache, which is empty while a graph runs.
            and self._model.prepare_inputs_for_generation == self._preparer
        )

    def _check_for_changes(self) -> bool:
        """If users' code has changed the model, returns True and hands the rest of the call to the model.

        Another graph would not pay, as such code may well change the model again for each token.
        """
        if self._snapshot is None:
            return False
        reason = obstacles.in_torch(self._logits.device)
        if not self._snapshot.is_current():
            reason = "the model was changed in the middle of the call"
        if reason is not None:
            self._give_up(reason)
        return reason is not None

    def _give_up(self, reason: str) -> None:
        self._leave_graph(restore=True)
        self._reason, self._snapshot, self._visited = reason, None, []  # Replaced weights can now be freed.

    def _launch_ahead(self, arguments: dict[str, Any]) -> None:
        """Launches the next step, if that does no harm should it prove to be unwanted."""
        # A returned cache can leave out an unwanted token's keys, but cannot undo a recurrent state.
        if self._graph is None or (self._returns_cache and static_cache.is_recurrent(self._cache)):
            return
        # A position beyond a table of embeddings would stop the GPU with an assertion.
        if (self._length or 0) < self._positions and (inputs := self._fitting(arguments)) is not None:
            with torch.inference_mode():
                self._graph.replay(inputs)
            self._is_ahead = True

    def _fitting(self, arguments: dict[str, Any]) -> Inputs | None:
        """The step's inputs, if the current graph can take them."""
        if self._graph is None or (self._length or 0) >= self._graph.buffers.capacity:
            return None
        try:
            inputs = Inputs.of(arguments, self._cache, self._length)
        except CannotCapture:
            return None
        return inputs if inputs.kind() == self._key[0] and self._graph.accepts(inputs) else None

    def _launch(self, arguments: dict[str, Any]) -> None:
        try:
            if (inputs := self._fitting(arguments)) is None:
                inputs = self._enter_graph(arguments)
        except CannotCapture as refusal:
            self._give_up(str(refusal))
        except torch.OutOfMemoryError:
            if self._graph is not None:  # There is no room for the dynamic cache either.
                raise
            self._give_up("the GPU has too little free memory for a static cache")
            self._store.release()
        if self._graph is not None and inputs is not None:
            with torch.inference_mode():
                self._graph.replay(inputs)

    def _enter_graph(self, arguments: dict[str, Any]) -> Inputs:
        had_room = self._graph is not None and (self._length or 0) < self._graph.buffers.capacity
        self._leave_graph(restore=True)
        cache = self._cache
        length = self._length = static_cache.cached_length(cache)
        inputs = Inputs.of(arguments, cache, length)
        if had_room:  # The last graph was not full, so it must have refused these inputs.
            raise CannotCapture("the model's inputs change their form from step to step")
        room = min(max(self._steps_left, 1), _ROOM if self._compile_options is None else _COMPILED_ROOM)
        capacity = capacity_for(1 if length is None else length + room)
        key = inputs.kind(), capacity, repr(self._compile_options)
        if (reason := self._store.refusals(self._fingerprint).get(key)) is not None:
            raise CannotCapture(reason)
        graph = self._store.take(key, self._fingerprint)
        with torch.inference_mode():
            if graph is None or not graph.accepts(inputs):
                with _making_a_graph:
                    graph = self._new_graph(key, capacity, inputs, arguments)
            graph.buffers.load(cache, length or 0, inputs.mask)
        if self._snapshot is not None:  # Only now is it known which functions the step depends on.
            self._snapshot = Snapshot(self._visited, graph.lookups)
        static_cache.drop_keys(cache)
        if length is not None:  # Some models ask for this while they prepare a step's inputs.
            cache.get_seq_length = lambda layer_idx=0: self._length
        self._graph, self._key = graph, key
        return inputs

    def _leave_graph(self, restore: bool) -> None:
        if (graph := self._graph) is None:
            return
        vars(self._cache).pop("get_seq_length", None)
        if restore:
            graph.buffers.store(self._cache, self._length or 0)
        device = graph.logits.device
        if device.type == "cuda":  # The next call may use the buffers from another stream.
            torch.cuda.current_stream(device).synchronize()
        self._graph = None
        self._store.keep(self._key, graph, capture.memory(device).total)

    def _new_graph(
        self, key: Hashable, capacity: int, inputs: Inputs, arguments: dict[str, Any]
    ) -> StepGraph:
        model, cache, length, device = self._model, self._cache, self._length, self._logits.device
        # Half of this is for the dynamic cache, to which the tokens go back when the static one is full.
        needed = 2 * static_cache.bytes_needed(cache, capacity, self._rings)
        if needed > capture.memory(device).available:
            self._store.release()
            if needed > capture.memory(device).available:
                raise torch.OutOfMemoryError
        lookups = Lookups()
        try:
            buffers = static_cache.Buffers(cache, len(self._logits), capacity, self._rings, device)
            reset = functools.partial(buffers.load, cache, length or 0, inputs.mask)
            graph = StepGraph(buffers, inputs, self._logits, lookups)
            graph.capture(model, inputs, length is not None, reset, self._compile_options)
            reset()
            check_against_model(graph.replay(inputs), model, arguments, inputs.cache_name, lookups)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model can fail on a static cache in any way at all.
            # torch.compile wraps the compiler's error in one whose first line names only the compiler.
            first_line = str(getattr(error, "inner_exception", error)).partition("\n")[0]
            reason = first_line if isinstance(error, CannotCapture) else f"capturing failed: {first_line}"
            self._store.refuse(key, self._fingerprint, lookups, reason)
            raise CannotCapture(reason) from None
        self._captures += 1
        return graph
