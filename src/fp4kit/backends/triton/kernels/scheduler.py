"""The tile scheduler: which tile of the output a program computes, and over which steps of K.

From the fastest to the slowest, a program's id counts through

    the splits of K, the M tiles of a super-row, the N tiles, the super-rows, the entries of the batch.

A "super-row" is `schedule.group_size_m` consecutive M tiles, like GROUP_SIZE_M in Triton's matmul tutorial.
Its activations stay in L2 while all the weights pass by.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, Schedule
from .groups import GroupRows, find_group, group_gemm, max_m_tiles
from .operands import Gemm, gemm_at, store_floats

_FILL_M = tl.constexpr(8)
_FILL_N = tl.constexpr(64)


class Tile(NamedTuple):
    """One program's work. With split-K, the steps are its own share of K, and `end_k` is where they end."""

    batch: tl.tensor  # In a grouped GEMM this is the group.
    first_m: tl.tensor
    first_n: tl.tensor
    split: tl.tensor
    first_step: tl.tensor
    end_step: tl.tensor
    end_k: tl.tensor


@triton.jit
def find_tile(
    ptrs: Addresses,
    offsets: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    GROUPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    block_n: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tuple[Gemm, Tile]:
    """`block_n` counts the columns of `out`, and need not be a compile-time constant.

    If GROUPED, a tile of the padding group (see groups.py) is written here. The caller recognizes it by
    `tile.batch == geometry.batches`, and must then return.
    """
    m_tiles = max_m_tiles(geometry, BLOCK_M) if GROUPED else tl.cdiv(geometry.m, BLOCK_M)
    n_tiles = tl.cdiv(schedule.n, block_n)
    steps = tl.cdiv(geometry.k, BLOCK_K)

    # Take the program's id apart.
    split = tl.program_id(0) % schedule.split_k
    tile = tl.program_id(0) // schedule.split_k
    batch = tile // (m_tiles * n_tiles)
    in_batch = tile % (m_tiles * n_tiles)
    first_m_tile = in_batch // (schedule.group_size_m * n_tiles) * schedule.group_size_m
    in_super_row = in_batch % (schedule.group_size_m * n_tiles)
    height = tl.minimum(schedule.group_size_m, m_tiles - first_m_tile)  # The last super-row may be shorter.

    # Turn the parts into coordinates.
    first_step = split * steps // schedule.split_k
    end_step = (split + 1) * steps // schedule.split_k
    m_tile = first_m_tile + in_super_row % height
    first_m = m_tile * BLOCK_M
    # Multiplying last shows the compiler that `first_n` is aligned.
    first_n = (schedule.first_n // block_n + in_super_row // height) * block_n
    end_k = tl.minimum(end_step * BLOCK_K, geometry.k)

    if GROUPED:
        rows = find_group(offsets, geometry, m_tile, BLOCK_M)
        gemm = group_gemm(ptrs, geometry, rows)
        batch = rows.group
        first_m = rows.first_m
        if batch == geometry.batches:
            _fill_padding(gemm, rows, first_n, tl.minimum(first_n + block_n, geometry.n), BLOCK_M)
    else:
        gemm = gemm_at(ptrs, geometry, batch)
    return gemm, Tile(batch, first_m, first_n, split, first_step, end_step, end_k)


@triton.jit
def _fill_padding(
    gemm: Gemm, rows: GroupRows, first_n: tl.tensor, end_n: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    """Writes zeros to a tile of the padding group, or NaN if the offsets are invalid."""
    out = gemm.geometry.out
    values = tl.zeros((_FILL_M, _FILL_N), tl.float32) + tl.where(rows.offsets_are_valid, 0.0, float("nan"))
    for m in range(rows.first_m, tl.minimum(rows.first_m + BLOCK_M, rows.end_m), _FILL_M):
        for n in range(first_n, end_n, _FILL_N):
            offs_m = m + tl.arange(0, _FILL_M)
            offs_n = n + tl.arange(0, _FILL_N)
            mask = (offs_m < rows.end_m)[:, None] & (offs_n < end_n)[None, :]
            store_floats(gemm.out + offs_m * out.row, offs_n, values, mask, out.kind)
