"""A cache at fixed addresses, which is filled from transformers' dynamic cache and can be written back to it.

The prompt runs on the dynamic cache, as in the plain loop, and that loop can take over again at any token.

transformers' own static cache would not do for a graph that is replayed without Python. Its sliding layers
count tokens in a Python int, and each of its other layers spends three launches on a counter of its own.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer, StaticLayer

from ...graphs.tracing import CannotCapture

_KNOWN_LAYERS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)
_KEYS_AND_VALUES = "keys", "values"


def unknown_layer(cache: Any) -> str | None:
    known = [getattr(cache_utils, name, None) for name in _KNOWN_LAYERS]
    return next((type(own).__name__ for own in cache.layers if type(own) not in known), None)


def cached_length(cache: Any) -> int | None:
    """The number of tokens in a dynamic cache, or None if it has only recurrent states."""
    lengths = {own.get_seq_length() for own in cache.layers if _has_keys(own)}
    if len(lengths) > 1:
        raise CannotCapture("the layers of the model's cache hold different numbers of tokens")
    return next(iter(lengths), None)


def is_recurrent(cache: Any) -> bool:
    return any(isinstance(own, LinearAttentionLayer) for own in cache.layers)


def bytes_needed(cache: Any, capacity: int, rings: bool) -> int:
    total = sum(state.nbytes for layer in cache.layers for state in _states(layer).values())
    for layer in filter(_has_keys, cache.layers):
        per_token = (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[-2]
        total += per_token * _slot_count(layer, capacity, rings)
    return total


class Buffers:
    """The tensors of the static cache. Token t lies in slot `t % slots` of each layer.

    A layer has `capacity` slots, unless its sliding window is shorter and `rings` allows it to be a ring of
    that size. The attention mask has a segment for each size, which says which of its slots hold a token.
    """

    def __init__(self, cache: Any, batch: int, capacity: int, rings: bool, device: torch.device) -> None:
        self.capacity = capacity
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self.layers = [_blank_like(own, _slot_count(own, capacity, rings)) for own in cache.layers]
        sizes = {capacity, *(own.keys.shape[-2] for own in self.layers if _has_keys(own))}
        self.segments: dict[int, int] = {}  # It maps each size to the start of its segment.
        for size in sorted(sizes, reverse=True):
            self.segments[size] = sum(self.segments)
        self.mask = torch.zeros(batch, sum(sizes), dtype=torch.int64, device=device)

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from (self.position, self.mask)
        for layer in self.layers:
            yield from (layer.keys, layer.values) if _has_keys(layer) else ()
            yield from _states(layer).values()

    def load(self, cache: Any, length: int, mask: torch.Tensor | None) -> None:
        """Takes over the first `length` tokens. The mask is None if none of them is padding."""
        self.position.fill_(length)
        self.mask.zero_()
        for size, start in self.segments.items():
            for slots, tokens in _runs(length, min(length, size), size):
                recent = None if mask is None else mask[:, max(length - size, 0) : length]
                self.mask[:, start:][:, slots] = 1 if recent is None else recent[:, tokens]
        for ours, theirs in zip(self.layers, cache.layers, strict=True):
            for name in _KEYS_AND_VALUES if _has_keys(ours) else ():
                # A masked slot still enters the matmuls, so a NaN from an earlier call must not stay in it.
                target, source = getattr(ours, name).zero_(), getattr(theirs, name)
                for slots, tokens in _runs(length, source.shape[-2], target.shape[-2]):
                    target[..., slots, :] = source[..., tokens, :]
            for target, source in zip(_states(ours).values(), _states(theirs).values(), strict=True):
                target.copy_(source)

    def store(self, cache: Any, length: int) -> None:
        """Gives a dynamic cache its own copy of the first `length` tokens."""
        for ours, theirs in zip(self.layers, cache.layers, strict=True):
            if _has_keys(ours):
                count = min(length, theirs.sliding_window - 1) if theirs.is_sliding else length
                for name in _KEYS_AND_VALUES:
                    source = getattr(ours, name)
                    runs = _runs(length, count, source.shape[-2])
                    setattr(theirs, name, torch.cat([source[..., slots, :] for slots, _ in runs], -2))
                if theirs.is_sliding:
                    theirs.cumulative_length = length
            for source, target in zip(_states(ours).values(), _states(theirs).values(), strict=True):
                target.copy_(source)


def drop_keys(cache: Any) -> None:
    """Frees a dynamic cache's keys and values, until `Buffers.store` brings them back."""
    for layer in filter(_has_keys, cache.layers):
        layer.keys = layer.values = None


def fork(cache: Any, factor: float = 1) -> Any:
    """A dynamic cache on which a step can run without changing the given one, with its values scaled."""
    twin = copy.copy(cache)
    twin.layers = [_with_own_states(layer) for layer in cache.layers]
    for layer in twin.layers if factor != 1 else ():
        if _has_keys(layer):
            layer.values = layer.values * factor
        for state in filter(torch.is_floating_point, _states(layer).values()):
            state.mul_(factor)
    return twin


class StepCache(Cache):
    """What the model gets as its cache during one step. Making it marks the new token in the mask."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        slots = {size: buffers.position % size for size in buffers.segments}
        for size, start in buffers.segments.items():
            # torch 2.11 cannot compile `index_fill_` on a slice.
            buffers.mask[:, start:].scatter_(1, slots[size].expand(len(buffers.mask), 1), 1)
        super().__init__(layers=[_step_layer(own, buffers, slots) for own in buffers.layers])

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """For transformers' masks, a ring's query stands at the end of its segment, and sees all of it."""
        layer = self.layers[layer_idx]
        if isinstance(layer, _Attention) and layer.start:
            return layer.start + layer.max_cache_len - 1
        return self._buffers.position[0]

    def finish(self) -> None:
        for layer, blank in zip(self.layers, self._buffers.layers, strict=True):
            before, after = _states(blank), _states(layer)
            if before.keys() != after.keys() or any(before[name] is not after[name] for name in before):
                raise CannotCapture("the model replaces the tensors of its cache in each step")
        self._buffers.position.add_(1)


class _Attention(StaticLayer):
    start: int  # This is where its segment of the mask starts.
    position: torch.Tensor
    slot: torch.Tensor
    is_updated = False

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_updated or key_states.shape[-2] != 1:
            raise CannotCapture("the model adds more than one token to its cache in each step")
        self.is_updated = True
        keys, values = (getattr(self, name) for name in _KEYS_AND_VALUES)
        # The dynamic cache promotes a narrower dtype in the same way.
        keys.index_copy_(2, self.slot, key_states.to(keys.dtype))
        values.index_copy_(2, self.slot, value_states.to(values.dtype))
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self.start

    def get_seq_length(self) -> Any:
        return self.position[0] + 1 if self.is_updated else self.position[0]


class _Hybrid(_Attention, LinearAttentionLayer):
    """A layer that has both keys and recurrent states."""


def _step_layer(blank: Any, buffers: Buffers, slots: dict[int, torch.Tensor]) -> Any:
    """Each step gets new layers, so that nothing that Python stores in them can outlast it."""
    layer = _copy(blank)
    if _has_keys(blank):
        size = blank.keys.shape[-2]
        layer.__class__ = _Hybrid if isinstance(blank, LinearAttentionLayer) else _Attention
        layer.is_sliding, layer.max_cache_len, layer.batch_size = blank.is_sliding, size, len(blank.keys)
        layer.start, layer.position, layer.slot = buffers.segments[size], buffers.position, slots[size]
        vars(layer).pop("cumulative_length", None)  # A model that read this int would freeze it.
    return layer


def _blank_like(layer: Any, slots: int) -> Any:
    blank = _with_own_states(layer)
    for name in _KEYS_AND_VALUES if _has_keys(layer) else ():
        tensor = getattr(layer, name)
        if tensor.dim() != 4:
            raise CannotCapture("the model's cache has keys of an unusual shape")
        setattr(blank, name, tensor.new_empty((*tensor.shape[:2], slots, tensor.shape[3])))
    return blank


def _with_own_states(layer: Any) -> Any:
    twin = _copy(layer)
    for (name, index), state in _states(layer).items():
        holder, key = (vars(twin), name) if index is None else (vars(twin)[name], index)
        holder[key] = state.clone()
    return twin


def _copy(layer: Any) -> Any:
    twin = copy.copy(layer)
    vars(twin).update({name: dict(own) for name, own in vars(layer).items() if isinstance(own, dict)})
    return twin


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, CacheLayerMixin) and layer.is_initialized


def _states(layer: Any) -> dict[tuple[str, Any], torch.Tensor]:
    """The tensors of a layer of linear attention, whose sizes do not depend on the number of tokens."""
    found: dict[tuple[str, Any], torch.Tensor] = {}
    if isinstance(layer, LinearAttentionLayer):
        for name, value in vars(layer).items():
            if name in ("conv_states", "recurrent_states"):
                found |= {(name, index): own for index, own in value.items() if own is not None}
            elif name == "cumulative_length_linear":
                found[name, None] = value
    return found


def _slot_count(layer: Any, capacity: int, rings: bool) -> int:
    return min(layer.sliding_window, capacity) if rings and getattr(layer, "is_sliding", False) else capacity


def _runs(length: int, count: int, size: int) -> list[tuple[slice, slice]]:
    """Pairs a ring's slots with the last `count` of `length` tokens, in two runs if they wrap round."""
    first = (length - count) % size
    head = min(count, size - first)
    runs = [(slice(first, first + head), slice(0, head))]
    return runs if head == count else [*runs, (slice(0, count - head), slice(head, count))]
