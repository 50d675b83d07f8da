"""How a program finds its tokens in a grouped product, whose offsets only the device knows.

Each group is cut into tiles of its own, which are numbered through all groups. The rows past the last offset
are one more group, numbered `g.batches`, which has no weights. If the offsets are invalid, it has all rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry
from .operands import LinearArgs, product_at

_OFFSETS = tl.constexpr(256)  # that are read at once


class Run(NamedTuple):
    """A group's tokens from one of its tiles on. There are none for a number past the last tile."""

    group: tl.tensor
    first_token: tl.tensor
    end_token: tl.tensor
    valid: tl.tensor


@triton.jit
def most_token_tiles(g: Geometry, TOKENS: tl.constexpr) -> tl.tensor:
    """As in backends/counting.py. The rows past the last offset count as a group."""
    groups = tl.minimum(g.batches + 1, g.tokens)
    return groups + (g.tokens - groups) // TOKENS


@triton.jit
def find_run(a: Addresses, g: Geometry, tile: tl.tensor, tile_tokens: tl.tensor) -> Run:
    offsets = tl.cast(a.workspace, tl.pointer_type(tl.int32))
    group, tiles_before, faults = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for first in range(0, g.batches, _OFFSETS):
        groups = first + tl.arange(0, _OFFSETS)
        inside = groups < g.batches
        starts = tl.load(offsets + groups - 1, inside & (groups > 0), 0)
        ends = tl.load(offsets + groups, inside, 0)
        faults += tl.sum(((ends < starts) | (ends > g.tokens)).to(tl.int32))
        tiles = (ends - starts + tile_tokens - 1) // tile_tokens
        passed = inside & (group == first) & (tiles_before + tl.cumsum(tiles, 0) <= tile)
        group += tl.sum(passed.to(tl.int32))
        tiles_before += tl.sum(tl.where(passed, tiles, 0))
    valid = faults == 0
    group, tiles_before = tl.where(valid, group, g.batches), tl.where(valid, tiles_before, 0)
    start = tl.load(offsets + group - 1, valid & (group > 0), 0)
    end = tl.load(offsets + group, group < g.batches, g.tokens)
    own_tile = tl.minimum(tile - tiles_before, g.tokens // tile_tokens + 1)  # the product must fit 32 bits
    return Run(group, start + own_tile * tile_tokens, end, valid)


@triton.jit
def product_of(a: Addresses, g: Geometry, run: Run) -> LinearArgs:
    """Its tokens keep their numbers, and end with the group."""
    own = Geometry(
        g.x, g.gate, g.gate_bias, g.up, g.up_bias, g.out, g.batches, run.end_token, g.rows, g.k, g.gating
    )
    p: LinearArgs = product_at(a, own, run.group)
    return p
