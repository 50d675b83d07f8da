"""What all product kernels share: which tile a program takes, and the way from its sums to the output.

Programs that split a tile's K each leave float32 partial sums, [split, batch, projection, token, row].
`sum_splits` then adds them in a fixed order. A GROUPED product has no splits, and has a `Gating`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, Schedule
from .groups import Run, find_run, most_token_tiles, product_of
from .operands import (
    LinearArgs,
    Projection,
    clamped_range,
    load_biases,
    load_global_scales,
    product_at,
    store_floats,
)

_FILLED_TOKENS, _FILLED_ROWS = tl.constexpr(8), tl.constexpr(64)


class Tile(NamedTuple):
    batch: tl.tensor
    first_token: tl.tensor
    first_row: tl.tensor
    split: tl.tensor
    first_step: tl.tensor
    end_step: tl.tensor
    end_k: tl.tensor


@triton.jit
def own_tile(
    a: Addresses,
    g: Geometry,
    s: Schedule,
    GROUPED: tl.constexpr,
    TOKENS: tl.constexpr,
    rows: tl.tensor,
    STEP_K: tl.constexpr,
) -> tuple[LinearArgs, Tile]:
    """Neighbouring programs take a band of tokens through all rows, so that the band stays in L2.

    A GROUPED tile whose batch is `g.batches` has no weights. It is filled here, and its program must end.
    """
    token_tiles = most_token_tiles(g, TOKENS) if GROUPED else tl.cdiv(g.tokens, TOKENS)
    row_tiles, steps = tl.cdiv(s.rows, rows), tl.cdiv(g.k, STEP_K)
    split, tile = tl.program_id(0) % s.splits, tl.program_id(0) // s.splits
    batch, in_batch = tile // (token_tiles * row_tiles), tile % (token_tiles * row_tiles)
    band_start, in_band = in_batch // (s.band * row_tiles) * s.band, in_batch % (s.band * row_tiles)
    width = tl.minimum(s.band, token_tiles - band_start)
    first_step, end_step = split * steps // s.splits, (split + 1) * steps // s.splits
    token_tile = band_start + in_band % width
    first_token = token_tile * TOKENS
    first_row = (s.first_row // rows + in_band // width) * rows  # so that the compiler sees its alignment
    end_k = tl.minimum(end_step * STEP_K, g.k)
    if GROUPED:
        run = find_run(a, g, token_tile, TOKENS)
        p, batch, first_token = product_of(a, g, run), run.group, run.first_token
        if batch == g.batches:
            _fill(p, run, first_row, tl.minimum(first_row + rows, g.rows), TOKENS)
    else:
        p = product_at(a, g, batch)
    return p, Tile(batch, first_token, first_row, split, first_step, end_step, end_k)


@triton.jit
def _fill(p: LinearArgs, run: Run, first_row: tl.tensor, end_row: tl.tensor, TOKENS: tl.constexpr) -> None:
    out = p.geometry.out
    values = tl.zeros((_FILLED_TOKENS, _FILLED_ROWS), tl.float32) + tl.where(run.valid, 0.0, float("nan"))
    for token in range(run.first_token, tl.minimum(run.first_token + TOKENS, run.end_token), _FILLED_TOKENS):
        for row in range(first_row, end_row, _FILLED_ROWS):
            tokens, rows = token + tl.arange(0, _FILLED_TOKENS), row + tl.arange(0, _FILLED_ROWS)
            inside = (tokens < run.end_token)[:, None] & (rows < end_row)[None, :]
            store_floats(p.out + tokens * out.row, rows, values, inside, out.kind)


@triton.jit
def projections_of(sums: tl.tensor, GATED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of [tokens, lines], whose lines alternate between them if GATED."""
    if GATED:
        gate, up = sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()
    else:
        gate, up = sums, sums
    return gate, up


@triton.jit
def hand_over(
    p: LinearArgs,
    partials: tl.tensor,
    s: Schedule,
    tile: Tile,
    sums: tl.tensor,
    up_sums: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The sums are [tokens, rows]. If ALIGNED, N is a multiple of 8 and output rows start on 16 bytes."""
    if GROUPED or s.splits == 1:
        store_outputs(p, tile.first_token, tile.first_row, sums, up_sums, GATED, GROUPED, ALIGNED)
    else:
        g = p.geometry
        places, inside = _places(g, tile.first_token, tile.first_row, sums.shape[0], sums.shape[1], ALIGNED)
        matrix = (tile.split * g.batches + tile.batch) * (1 + GATED)
        tl.store(_partial_matrix(partials, g, matrix, ALIGNED) + places, sums, inside)
        if GATED:
            tl.store(_partial_matrix(partials, g, matrix + 1, ALIGNED) + places, up_sums, inside)


@triton.jit
def hand_over_by_quarters(
    p: LinearArgs,
    partials: tl.tensor,
    s: Schedule,
    tile: Tile,
    sums: tl.tensor,
    up_sums: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """For large, aligned tiles, whose rows' scales and biases would not all fit a thread's registers."""
    quarters, up_quarters = quarters_of(sums), quarters_of(up_sums)
    for i in tl.static_range(4):
        first_row = tile.first_row + i * (sums.shape[1] // 4)
        part = Tile(
            tile.batch, tile.first_token, first_row, tile.split, tile.first_step, tile.end_step, tile.end_k
        )
        hand_over(p, partials, s, part, quarters[i], up_quarters[i], GATED, GROUPED, True)


@triton.jit
def sum_splits(
    a: Addresses, g: Geometry, s: Schedule, GATED: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    token_tiles, row_tiles = tl.cdiv(g.tokens, TOKENS), tl.cdiv(g.rows, ROWS)
    line, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * ROWS
    batch, first_token = line // token_tiles, line % token_tiles * TOKENS
    places, inside = _places(g, first_token, first_row, TOKENS, ROWS, False)
    sums, up_sums = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS, ROWS), tl.float32)
    for split in tl.range(s.splits, loop_unroll_factor=4):
        matrix = (split * g.batches + batch) * (1 + GATED)
        sums += tl.load(_partial_matrix(a.workspace, g, matrix, False) + places, inside, 0.0)
        if GATED:
            up_sums += tl.load(_partial_matrix(a.workspace, g, matrix + 1, False) + places, inside, 0.0)
    store_outputs(product_at(a, g, batch), first_token, first_row, sums, up_sums, GATED, False, False)


@triton.jit
def store_outputs(
    p: LinearArgs,
    first_token: tl.tensor,
    first_row: tl.tensor,
    sums: tl.tensor,
    up_sums: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    ALIGNED: tl.constexpr,
    MAY_BE_FLOAT32: tl.constexpr = True,
) -> None:
    TOKENS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    g = p.geometry
    token_scales = load_global_scales(p.x, clamped_range(first_token, TOKENS, g.tokens))
    sources = clamped_range(first_row, ROWS, g.rows)
    values = _finished(sums, token_scales, p.gate, sources)
    if GATED and GROUPED:
        limit, up = g.gating.limit, _finished(up_sums, token_scales, p.up, sources)
        # `minimum` and `maximum` would drop NaN.
        gate = tl.where(values > limit, limit, values)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        values = gate * _sigmoid(g.gating.alpha * gate) * (up + g.gating.shift)
    elif GATED:
        values = values * _sigmoid(values) * _finished(up_sums, token_scales, p.up, sources)

    _, inside = _places(g, first_token, first_row, TOKENS, ROWS, ALIGNED)
    starts = p.out + (first_token + tl.arange(0, TOKENS)) * g.out.row
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    store_floats(starts, first_row + tl.arange(0, ROWS), values, inside, g.out.kind, MAY_BE_FLOAT32)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))  # cannot overflow
    return tl.where(x < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def _finished(sums: tl.tensor, token_scales: tl.tensor, projection: Projection, rows: tl.tensor) -> tl.tensor:
    """A large scale and a small one must apply together, and two large or two small ones in turn, or a step
    could leave float32's range where the result does not.
    """
    of_token, of_row = token_scales[:, None], load_global_scales(projection.weights, rows)[None, :]
    together = (tl.abs(of_token) < 1.0) != (tl.abs(of_row) < 1.0)
    scaled = tl.where(together, sums * (of_token * of_row), sums * of_row * of_token)
    return scaled + load_biases(projection, rows)[None, :]


@triton.jit
def quarters_of(sums: tl.tensor) -> tuple[tl.tensor, ...]:
    first, second = _halves(sums)
    a, b = _halves(first)
    c, d = _halves(second)
    return a, b, c, d


@triton.jit
def _halves(sums: tl.tensor) -> tuple[tl.tensor, ...]:
    first, second = sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
    return first, second


@triton.jit
def _places(
    g: Geometry,
    first_token: tl.tensor,
    first_row: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's offsets in a dense [tokens, rows] matrix, and which of them lie inside it."""
    tokens, rows = first_token + tl.arange(0, TOKENS), first_row + tl.arange(0, ROWS)
    n = g.rows // 8 * 8 if ALIGNED else g.rows
    inside = (tokens < g.tokens)[:, None] & (rows < n)[None, :]
    return (tokens.to(tl.int64) * n)[:, None] + rows[None, :], inside


@triton.jit
def _partial_matrix(partials: tl.tensor, g: Geometry, index: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    start = partials.to(tl.pointer_type(tl.float32)) + index.to(tl.int64) * g.tokens * g.rows
    return tl.multiple_of(start, 16) if ALIGNED else start
