"""The kernels before and after the grouped GEMMs of an MoE layer.

A "slot" is one of a token's top-k choices of an expert. `rank_slots` and `moe_permute` sort the slots by
expert, with a stable counting sort that needs no atomics, and copy each slot's token to its sorted position.
`moe_unpermute` adds up each token's rows of the results, with the router's weights.

Layout. The sort works on chunks of CHUNK consecutive slots. A slot's "key" is its expert, or the number of
experts if it has none, so such slots come last. `rank_slots` fills this workspace, all of int32:

    ranks[slot]          the slot's position if its own chunk alone were sorted
    counts[key, chunk]   how many of the chunk's slots have a smaller key, for keys from 0 to experts + 1

A slot's position is its rank, plus the slots of earlier chunks whose key is at most its own, plus the slots
of later chunks whose key is smaller.

Bounds. All three kernels are bound by latency with few tokens, and by memory with many.
"""

import triton
import triton.language as tl

from ..arguments import (
    CopiedRows,
    PermuteAddresses,
    PermuteSizes,
    Routing,
    UnpermuteAddresses,
    UnpermuteSizes,
)
from .operands import int32_pointer, is_given, load_floats, store_floats

_VECTOR_BYTES = tl.constexpr(16)
_BLOCK_COPY = tl.constexpr(256)  # A program copies so many vectors, or single bytes, at once.
_BLOCK_CHUNKS = tl.constexpr(128)  # A program loads the counts of so many chunks at once.


@triton.jit
def rank_slots(ptrs: PermuteAddresses, sizes: PermuteSizes, CHUNK: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """A program computes BLOCK ranks or BLOCK counts of one chunk.

    Both are the number of the chunk's slots that sort below some threshold. A chunk has CHUNK thresholds for
    its ranks, followed by one for each key.
    """
    routing = sizes.routing
    chunk = tl.program_id(0) % sizes.chunks
    first = tl.program_id(0) // sizes.chunks * BLOCK
    indices = first + tl.arange(0, BLOCK)
    ranks = int32_pointer(ptrs.workspace)

    # Choose the thresholds, and where their results go.
    if first < CHUNK:
        slots = chunk * CHUNK + indices
        limits = _sort_keys(ptrs, routing, slots, CHUNK)
        out_ptrs = ranks + slots
        mask = slots < routing.tokens * routing.top_k
    else:
        keys = indices - CHUNK
        limits = keys * CHUNK
        out_ptrs = _count_pointers(ptrs, sizes, keys) + chunk
        mask = keys < routing.experts + 2

    # Count the chunk's slots below each threshold.
    sort_keys = _sort_keys(ptrs, routing, chunk * CHUNK + tl.arange(0, CHUNK), CHUNK)
    tl.store(out_ptrs, tl.sum((sort_keys[None, :] < limits[:, None]).to(tl.int32), 1), mask)


@triton.jit
def moe_permute(ptrs: PermuteAddresses, sizes: PermuteSizes, CHUNK: tl.constexpr) -> None:
    """There is one program for each slot, followed by one for each expert."""
    routing = sizes.routing
    slot = tl.program_id(0)
    if slot >= routing.tokens * routing.top_k:
        # The expert's rows end where one more slot of it, in a chunk after the last, would go.
        expert = slot - routing.tokens * routing.top_k
        tl.store(int32_pointer(ptrs.offsets) + expert, _count_before(ptrs, sizes, expert, sizes.chunks))
    else:
        # Find the slot's sorted position.
        token = slot // routing.top_k
        rank = tl.load(int32_pointer(ptrs.workspace) + slot)
        position = rank + _count_before(ptrs, sizes, _keys(ptrs, routing, slot), slot // CHUNK)
        tl.store(int32_pointer(ptrs.positions) + slot, position)

        # Copy its token there.
        _copy_row(ptrs.data, ptrs.permuted_data, sizes.data, token, position)
        _copy_row(ptrs.scales, ptrs.permuted_scales, sizes.scales, token, position)
        _copy_row(ptrs.global_scale, ptrs.permuted_global_scale, sizes.global_scale, token, position)


@triton.jit
def moe_unpermute(
    ptrs: UnpermuteAddresses, sizes: UnpermuteSizes, ALIGNED_OUT: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """A program computes BLOCK_N outputs of one token.

    ALIGNED_OUT promises that N is a multiple of 4, and that the rows of `out` are 16-byte aligned.
    """
    routing = sizes.routing
    n_tiles = tl.cdiv(sizes.n, BLOCK_N)
    token = tl.program_id(0) // n_tiles
    offs_n = tl.program_id(0) % n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    # The rounding leaves N as it is, and shows the compiler that it is a multiple of 4.
    n = sizes.n // 4 * 4 if ALIGNED_OUT else sizes.n
    data = tl.cast(ptrs.data, tl.pointer_type(tl.float32))

    # Add the token's weighted rows, in the order of its slots.
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for choice in tl.range(routing.top_k, loop_unroll_factor=4):
        slot = token * routing.top_k + choice
        expert = _load_ids(ptrs.ids, routing, slot)
        weight_ptr = ptrs.weights + token * sizes.weights.row + choice * sizes.weights.column
        weight = load_floats(weight_ptr, sizes.weight_kind, True)
        row = tl.load(int32_pointer(ptrs.positions) + slot, is_given(ptrs.positions), slot)
        row_ptr = data + row.to(tl.int64) * n
        if ALIGNED_OUT:
            row_ptr = tl.multiple_of(row_ptr, 16)
        values = tl.load(row_ptr + offs_n, (offs_n < n) & (expert >= 0) & (expert < routing.experts), 0.0)
        # A negative id adds nothing, and an id past the last expert adds NaN.
        acc += values * tl.where(expert < 0, 0.0, tl.where(expert < routing.experts, weight, float("nan")))

    # Store the result as a matrix of one row.
    out_ptrs = ptrs.out + (token + tl.arange(0, 1)) * sizes.out.row
    if ALIGNED_OUT:
        out_ptrs = tl.multiple_of(out_ptrs, 16)
    store_floats(out_ptrs, offs_n, acc[None, :], (offs_n < n)[None, :], sizes.out.kind)


@triton.jit
def _load_ids(ids: tl.tensor, routing: Routing, slots: tl.tensor) -> tl.tensor:
    """Loads the slots' expert ids, which are int32 or int64. Slots past the last one give -1."""
    ptrs = ids + slots // routing.top_k * routing.ids.row + slots % routing.top_k * routing.ids.column
    mask = slots < routing.tokens * routing.top_k
    as_int64 = tl.load(ptrs.to(tl.pointer_type(tl.int64)), mask & (routing.id_bytes == 8), -1)
    as_int32 = tl.load(ptrs.to(tl.pointer_type(tl.int32)), mask & (routing.id_bytes == 4), -1)
    return tl.where(routing.id_bytes == 8, as_int64, as_int32)


@triton.jit
def _keys(ptrs: PermuteAddresses, routing: Routing, slots: tl.tensor) -> tl.tensor:
    ids = _load_ids(ptrs.ids, routing, slots)
    return tl.where((ids < 0) | (ids > routing.experts), routing.experts, ids).to(tl.int32)


@triton.jit
def _sort_keys(ptrs: PermuteAddresses, routing: Routing, slots: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Returns integers that order a chunk's slots by key, and then by index, which makes the sort stable.

    Slots past the last one get the largest integer, so they are never counted.
    """
    exists = slots < routing.tokens * routing.top_k
    return tl.where(exists, _keys(ptrs, routing, slots) * CHUNK + slots % CHUNK, 0x7FFFFFFF)


@triton.jit
def _count_pointers(ptrs: PermuteAddresses, sizes: PermuteSizes, keys: tl.tensor) -> tl.tensor:
    """Returns pointers to counts[keys, 0] in the workspace."""
    counts = int32_pointer(ptrs.workspace) + sizes.routing.tokens * sizes.routing.top_k
    return counts + keys.to(tl.int64) * sizes.chunks


@triton.jit
def _count_before(
    ptrs: PermuteAddresses, sizes: PermuteSizes, key: tl.tensor, own_chunk: tl.tensor
) -> tl.tensor:
    """Counts the slots of all the other chunks that sort before a slot of `own_chunk` with this key."""
    counts = tl.zeros((_BLOCK_CHUNKS,), tl.int32)
    for first in range(0, sizes.chunks, _BLOCK_CHUNKS):
        chunks = first + tl.arange(0, _BLOCK_CHUNKS)
        # In an earlier chunk, slots with the same key come first too.
        count_ptrs = _count_pointers(ptrs, sizes, key + (chunks < own_chunk).to(tl.int32)) + chunks
        counts += tl.load(count_ptrs, (chunks < sizes.chunks) & (chunks != own_chunk), 0)
    return tl.sum(counts)


@triton.jit
def _copy_row(
    source: tl.tensor, target: tl.tensor, rows: CopiedRows, token: tl.tensor, position: tl.tensor
) -> None:
    """Copies row `token` of `source` to row `position` of `target`, which is dense and 16-byte aligned."""
    source += token * rows.stride
    target += position.to(tl.int64) * rows.size
    if (source.to(tl.int64) | rows.size) % _VECTOR_BYTES == 0:
        for first in range(0, rows.size, _VECTOR_BYTES * _BLOCK_COPY):
            starts = first + _VECTOR_BYTES * tl.arange(0, _BLOCK_COPY)
            in_vector = tl.arange(0, _VECTOR_BYTES)[None, :]
            source_ptrs = tl.multiple_of(source + starts, _VECTOR_BYTES)[:, None] + in_vector
            vector_mask = (starts < rows.size)[:, None]
            vectors = tl.load(source_ptrs, vector_mask)
            tl.store(
                tl.multiple_of(target + starts, _VECTOR_BYTES)[:, None] + in_vector, vectors, vector_mask
            )
    else:
        for first in range(0, rows.size, _BLOCK_COPY):
            offsets = first + tl.arange(0, _BLOCK_COPY)
            tl.store(target + offsets, tl.load(source + offsets, offsets < rows.size), offsets < rows.size)
