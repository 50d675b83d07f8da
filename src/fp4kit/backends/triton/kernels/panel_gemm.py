"""The portable product for many tokens: decode a panel of weights once, then multiply it as a dense matrix.

decoding_gemm.py decodes a weight again for every tile of tokens, which takes about as many issue slots as the
tensor cores take clocks.

Layout. A panel is the launch's rows, [batch, line, column] in the tokens' type, without their global scales.
If gated, lines alternate between the two projections. Zeros pad it to whole steps. It is the whole
workspace, so K is never split.

`decode_panel` is bound by memory, and `panel_gemm` by the tensor cores.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, Schedule
from .decode import scale_values, scaled_values
from .loads import load_codes, load_scales, load_token_step
from .operands import clamped_range, float_pointers, float_type, product_at
from .tiles import own_tile, projections_of, quarters_of, store_outputs


@triton.jit
def decode_panel(
    a: Addresses,
    g: Geometry,
    s: Schedule,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP_K: tl.constexpr,
) -> None:
    steps, row_tiles = tl.cdiv(g.k, STEP_K), tl.cdiv(s.rows, ROWS)
    step, line = tl.program_id(0) % steps, tl.program_id(0) // steps
    batch, rows = line // row_tiles, line % row_tiles * ROWS + tl.arange(0, ROWS)
    p, sources = product_at(a, g, batch), s.first_row + tl.minimum(rows, s.rows - 1)
    for i in tl.static_range(1 + GATED):
        w = p.up.weights if i == 1 else p.gate.weights
        scales = scale_values(load_scales(w, sources, step, g.k, FORMAT, STEP_K), FORMAT)
        values = scaled_values(load_codes(w, sources, step, g.k, STEP_K), scales.to(float_type(KIND)))
        first = _panel_pointers(a, g, s, batch, rows * (1 + GATED) + i, KIND, GATED, STEP_K, STEP_K)
        tl.store(first + step * STEP_K, values, (rows < s.rows)[:, None])


@triton.jit
def panel_gemm(
    a: Addresses,
    g: Geometry,
    s: Schedule,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    LINES: tl.constexpr,
    STEP_K: tl.constexpr,
    RUN_K: tl.constexpr,
    PANEL_STEP_K: tl.constexpr,
) -> None:
    p, tile = own_tile(a, g, s, False, TOKENS, LINES // (1 + GATED), STEP_K)
    steps = tl.cdiv(g.k, STEP_K)
    lines = clamped_range((tile.first_row - s.first_row) * (1 + GATED), LINES, s.rows * (1 + GATED))
    weights = _panel_pointers(a, g, s, tile.batch, lines, KIND, GATED, STEP_K, PANEL_STEP_K)
    tokens = float_pointers(
        p.x, clamped_range(tile.first_token, TOKENS, g.tokens), tl.arange(0, STEP_K), KIND
    )
    if RUN_K == 0:
        totals = _multiply_run(tokens, weights, 0, steps, g.k)
    else:  # see decoding_gemm.py
        totals = tl.zeros((TOKENS, LINES), tl.float32)
        for step in range(0, steps, RUN_K // STEP_K):
            totals += _multiply_run(tokens, weights, step, tl.minimum(step + RUN_K // STEP_K, steps), g.k)
    sums, up_sums = projections_of(totals, GATED)
    quarters, up_quarters = quarters_of(sums), quarters_of(up_sums)
    for i in tl.static_range(4):
        first_row = tile.first_row + i * quarters[i].shape[1]
        store_outputs(
            p, tile.first_token, first_row, quarters[i], up_quarters[i], GATED, False, True, RUN_K != 0
        )


@triton.jit
def _multiply_run(
    tokens: tl.tensor, weights: tl.tensor, first_step: tl.tensor, end_step: tl.tensor, k: tl.tensor
) -> tl.tensor:
    sums = tl.zeros((tokens.shape[0], weights.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        sums = tl.dot(load_token_step(tokens, step, k), tl.load(weights + step * weights.shape[1]).T, sums)
    return sums


@triton.jit
def _panel_pointers(
    a: Addresses,
    g: Geometry,
    s: Schedule,
    batch: tl.tensor,
    lines: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    PANEL_STEP_K: tl.constexpr,
) -> tl.tensor:
    """To the first COLUMNS of these lines."""
    pitch = tl.cdiv(g.k, PANEL_STEP_K) * PANEL_STEP_K * 2
    starts = tl.multiple_of(a.workspace + (batch.to(tl.int64) * s.rows * (1 + GATED) + lines) * pitch, 16)
    return starts.to(tl.pointer_type(float_type(KIND)))[:, None] + tl.arange(0, COLUMNS)[None, :]
