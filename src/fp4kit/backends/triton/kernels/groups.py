"""How a program of a grouped GEMM finds its group, from offsets that only the device knows.

Each group's rows of x are cut into M tiles of their own, and the tiles are numbered through all the groups.
The host launches as many tiles as any offsets could need, so some programs find nothing to do.

The rows past the last offset form one more group, the "padding group". Its index is `geometry.batches`, and
it has no weights. If the offsets are invalid, all the rows belong to it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry
from .operands import Gemm, gemm_at, int32_pointer

_BLOCK_GROUPS = tl.constexpr(256)  # So many offsets are read at once.


class GroupRows(NamedTuple):
    """The rows of x from the start of an M tile to the end of its group. A spare tile has none."""

    group: tl.tensor
    first_m: tl.tensor
    end_m: tl.tensor
    offsets_are_valid: tl.tensor


@triton.jit
def max_m_tiles(geometry: Geometry, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The most M tiles that any offsets could need. The host sizes the grid with the same formula."""
    groups = tl.minimum(geometry.batches + 1, geometry.m)
    return groups + (geometry.m - groups) // BLOCK_M


@triton.jit
def find_group(offsets: tl.tensor, geometry: Geometry, m_tile: tl.tensor, block_m: tl.tensor) -> GroupRows:
    offsets = int32_pointer(offsets)
    group = tl.cast(0, tl.int32)
    tiles_before = tl.cast(0, tl.int32)
    bad_offsets = tl.cast(0, tl.int32)

    # Check every offset, and count the groups whose tiles all come before `m_tile`.
    for first in range(0, geometry.batches, _BLOCK_GROUPS):
        groups = first + tl.arange(0, _BLOCK_GROUPS)
        mask = groups < geometry.batches
        starts = tl.load(offsets + groups - 1, mask & (groups > 0), 0)
        ends = tl.load(offsets + groups, mask, 0)
        bad_offsets += tl.sum(((ends < starts) | (ends > geometry.m)).to(tl.int32))
        tiles = (ends - starts + block_m - 1) // block_m
        # Once the group has been found, `group` falls behind `first`, and nothing more is counted.
        is_before = mask & (group == first) & (tiles_before + tl.cumsum(tiles, 0) <= m_tile)
        group += tl.sum(is_before.to(tl.int32))
        tiles_before += tl.sum(tl.where(is_before, tiles, 0))

    # Invalid offsets give all the rows to the padding group.
    valid = bad_offsets == 0
    group = tl.where(valid, group, geometry.batches)
    tiles_before = tl.where(valid, tiles_before, 0)

    # Find the tile's rows. A spare tile's index is clamped, so that its first row fits 32 bits.
    start = tl.load(offsets + group - 1, valid & (group > 0), 0)
    end = tl.load(offsets + group, group < geometry.batches, geometry.m)
    tile_in_group = tl.minimum(m_tile - tiles_before, geometry.m // block_m + 1)
    return GroupRows(group, start + tile_in_group * block_m, end, valid)


@triton.jit
def group_gemm(ptrs: Addresses, geometry: Geometry, rows: GroupRows) -> Gemm:
    """Returns a group's GEMM. Rows of x and `out` keep their indices, and M becomes the end of the group."""
    up_to_group_end = Geometry(
        geometry.x,
        geometry.gate,
        geometry.up,
        geometry.out,
        geometry.batches,
        rows.end_m,
        geometry.n,
        geometry.k,
        geometry.gating,
    )
    gemm: Gemm = gemm_at(ptrs, up_to_group_end, rows.group)
    return gemm
