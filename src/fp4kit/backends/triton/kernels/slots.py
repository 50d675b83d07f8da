"""The steps round a layer's grouped products. A "slot" is one of a token's choices of an expert.

`rank_slots` and `gather` are a stable counting sort, whose workspace ../experts.py describes. They and
`combine` are bound by latency with few tokens, and by memory with many.
"""

import triton
import triton.language as tl

from ..arguments import Combining, CombiningAddresses, Gathering, GatheringAddresses, Part, Slots
from .operands import is_given, load_floats, store_floats

_UNIT = tl.constexpr(16)  # bytes that a thread copies at once
_UNITS = tl.constexpr(256)  # that a program copies at once
_SUMMED_CHUNKS = tl.constexpr(128)


@triton.jit
def rank_slots(a: GatheringAddresses, g: Gathering, CHUNK: tl.constexpr, BOUNDS: tl.constexpr) -> None:
    """A program counts a chunk's slots that come before each of BOUNDS others, or before BOUNDS keys."""
    s = g.slots
    chunk, first = tl.program_id(0) % g.chunks, tl.program_id(0) // g.chunks * BOUNDS
    indices, ranks = first + tl.arange(0, BOUNDS), tl.cast(a.workspace, tl.pointer_type(tl.int32))
    if first < CHUNK:
        slots = chunk * CHUNK + indices
        bounds, places, inside = _entries(a, s, slots, CHUNK), ranks + slots, slots < s.tokens * s.top_k
    else:
        keys = indices - CHUNK
        bounds, places, inside = keys * CHUNK, _counts_below(a, g, keys) + chunk, keys < s.experts + 2
    entries = _entries(a, s, chunk * CHUNK + tl.arange(0, CHUNK), CHUNK)
    tl.store(places, tl.sum((entries[None, :] < bounds[:, None]).to(tl.int32), 1), inside)


@triton.jit
def gather(a: GatheringAddresses, g: Gathering, CHUNK: tl.constexpr) -> None:
    """A program takes a slot, or after the last of those, finds an expert's offset."""
    s, slot = g.slots, tl.program_id(0)
    if slot >= s.tokens * s.top_k:
        expert = slot - s.tokens * s.top_k
        tl.store(
            tl.cast(a.offsets, tl.pointer_type(tl.int32)) + expert, _count_before(a, g, expert, g.chunks)
        )
    else:
        token, rank = slot // s.top_k, tl.load(tl.cast(a.workspace, tl.pointer_type(tl.int32)) + slot)
        position = rank + _count_before(a, g, _keys(a, s, slot), slot // CHUNK)
        tl.store(tl.cast(a.positions, tl.pointer_type(tl.int32)) + slot, position)
        _copy_row(a.data, a.sorted_data, g.data, token, position)
        _copy_row(a.scales, a.sorted_scales, g.scales, token, position)
        _copy_row(a.global_scale, a.sorted_global_scale, g.global_scale, token, position)


@triton.jit
def combine(a: CombiningAddresses, c: Combining, ALIGNED: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """If ALIGNED, N is a multiple of 4, and the output's rows start on 16 bytes."""
    s, blocks = c.slots, tl.cdiv(c.columns, COLUMNS)
    token, columns = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    n = c.columns // 4 * 4 if ALIGNED else c.columns
    values, total = tl.cast(a.data, tl.pointer_type(tl.float32)), tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.range(s.top_k, loop_unroll_factor=4):
        slot = token * s.top_k + choice
        id = _load_ids(a.ids, s, slot)
        weight = load_floats(
            a.weights + token * c.weights.row + choice * c.weights.column, c.weight_kind, True
        )
        row = tl.load(tl.cast(a.positions, tl.pointer_type(tl.int32)) + slot, is_given(a.positions), slot)
        start = values + row.to(tl.int64) * n
        if ALIGNED:
            start = tl.multiple_of(start, 16)
        terms = tl.load(start + columns, (columns < n) & (id >= 0) & (id < s.experts), 0.0)
        total += terms * tl.where(id < 0, 0.0, tl.where(id < s.experts, weight, float("nan")))
    starts = a.out + (token + tl.arange(0, 1)) * c.out.row
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    store_floats(starts, columns, total[None, :], (columns < n)[None, :], c.out.kind)


@triton.jit
def _load_ids(ids: tl.tensor, s: Slots, slots: tl.tensor) -> tl.tensor:
    """Slots past the last are empty."""
    places, inside = (
        ids + slots // s.top_k * s.ids.row + slots % s.top_k * s.ids.column,
        slots < s.tokens * s.top_k,
    )
    wide = tl.load(places.to(tl.pointer_type(tl.int64)), inside & (s.id_bytes == 8), -1)
    return tl.where(
        s.id_bytes == 8, wide, tl.load(places.to(tl.pointer_type(tl.int32)), inside & (s.id_bytes == 4), -1)
    )


@triton.jit
def _keys(a: GatheringAddresses, s: Slots, slots: tl.tensor) -> tl.tensor:
    ids = _load_ids(a.ids, s, slots)
    return tl.where((ids < 0) | (ids > s.experts), s.experts, ids).to(tl.int32)


@triton.jit
def _entries(a: GatheringAddresses, s: Slots, slots: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """A key, and below it the slot's place in its chunk. Past the last slot, above every bound."""
    return tl.where(slots < s.tokens * s.top_k, _keys(a, s, slots) * CHUNK + slots % CHUNK, 0x7FFFFFFF)


@triton.jit
def _counts_below(a: GatheringAddresses, g: Gathering, keys: tl.tensor) -> tl.tensor:
    counts = tl.cast(a.workspace, tl.pointer_type(tl.int32)) + g.slots.tokens * g.slots.top_k
    return counts + keys.to(tl.int64) * g.chunks


@triton.jit
def _count_before(a: GatheringAddresses, g: Gathering, key: tl.tensor, own_chunk: tl.tensor) -> tl.tensor:
    """The slots of other chunks that come before one with this key."""
    counts = tl.zeros((_SUMMED_CHUNKS,), tl.int32)
    for first in range(0, g.chunks, _SUMMED_CHUNKS):
        chunks = first + tl.arange(0, _SUMMED_CHUNKS)
        places = _counts_below(a, g, key + (chunks < own_chunk).to(tl.int32)) + chunks
        counts += tl.load(places, (chunks < g.chunks) & (chunks != own_chunk), 0)
    return tl.sum(counts)


@triton.jit
def _copy_row(
    source: tl.tensor, target: tl.tensor, part: Part, token: tl.tensor, position: tl.tensor
) -> None:
    """The target is dense, and starts on a unit."""
    source, target = source + token * part.pitch, target + position.to(tl.int64) * part.size
    if (source.to(tl.int64) | part.size) % _UNIT == 0:
        for first in range(0, part.size, _UNIT * _UNITS):
            units, in_unit = first + _UNIT * tl.arange(0, _UNITS), tl.arange(0, _UNIT)[None, :]
            held = tl.load(
                tl.multiple_of(source + units, _UNIT)[:, None] + in_unit, (units < part.size)[:, None]
            )
            tl.store(
                tl.multiple_of(target + units, _UNIT)[:, None] + in_unit, held, (units < part.size)[:, None]
            )
    else:
        for first in range(0, part.size, _UNITS):
            places = first + tl.arange(0, _UNITS)
            tl.store(target + places, tl.load(source + places, places < part.size), places < part.size)
