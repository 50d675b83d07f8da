"""FP4 x FP4 on Blackwell's block-scaled tensor cores: tcgen05.mma on sm_100 and sm_103, else mma.sync.

Layout. TMA fetches codes, and scales too if they are TILED in cuBLAS's 128x4 layout, whose tiles of 512 bytes
are what tensor memory takes. Other scales are read where they lie, a step ahead. So are those of GROUPED
tokens, as a group starts at any row. If gated, both projections share the tokens' loads, and each has its own
sums.

Bound by memory at 128 tokens, where programs split K to reach every SM, and by the tensor cores for many.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, Schedule
from .block_scaled import block_scaled_dot, scales_of_tiles
from .loads import load_scales
from .operands import clamped_range
from .tiles import hand_over_by_quarters, own_tile


@triton.jit
def blackwell_gemm(
    a: Addresses,
    g: Geometry,
    s: Schedule,
    x_codes: tl.tensor_descriptor,
    x_tiles: tl.tensor_descriptor,
    gate_codes: tl.tensor_descriptor,
    gate_tiles: tl.tensor_descriptor,
    up_codes: tl.tensor_descriptor,
    up_tiles: tl.tensor_descriptor,
    FORMAT: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    TILED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP_K: tl.constexpr,
    REHEARSAL: tl.constexpr,
) -> None:
    TOKENS_TILED: tl.constexpr = TILED and not GROUPED
    p, tile = own_tile(a, g, s, GROUPED, TOKENS, ROWS, STEP_K)
    if GROUPED and tile.batch == g.batches:
        return
    batch, first_token, first_row, end_k = tile.batch, tile.first_token, tile.first_row, tile.end_k
    if not TOKENS_TILED:
        tokens = clamped_range(first_token, TOKENS, p.geometry.tokens)
        next_x = load_scales(p.x, tokens, tile.first_step, end_k, FORMAT, STEP_K)
    if not TILED:
        rows = clamped_range(first_row, ROWS, g.rows)
        next_gate = load_scales(p.gate.weights, rows, tile.first_step, end_k, FORMAT, STEP_K)
        if GATED:
            next_up = load_scales(p.up.weights, rows, tile.first_step, end_k, FORMAT, STEP_K)

    sums, up_sums = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS, ROWS), tl.float32)
    for step in range(tile.first_step, tile.end_step):
        if TOKENS_TILED:
            x_scales = _load_tiled_scales(x_tiles, batch, first_token, step)
        else:
            x_scales, next_x = next_x, load_scales(p.x, tokens, step + 1, end_k, FORMAT, STEP_K)
        if TILED:
            gate_scales = _load_tiled_scales(gate_tiles, batch, first_row, step)
        else:
            gate_scales = next_gate
            next_gate = load_scales(p.gate.weights, rows, step + 1, end_k, FORMAT, STEP_K)
        x = _load_codes(x_codes, 0 if GROUPED else batch, first_token, step)
        gate = _load_codes(gate_codes, batch, first_row, step)
        sums = block_scaled_dot(x, x_scales, gate, gate_scales, sums, FORMAT, REHEARSAL)
        if GATED:
            if TILED:
                up_scales = _load_tiled_scales(up_tiles, batch, first_row, step)
            else:
                up_scales, next_up = next_up, load_scales(p.up.weights, rows, step + 1, end_k, FORMAT, STEP_K)
            if not TOKENS_TILED:
                # The same, but not to Triton 3.6, which fails if two dots share scales from registers.
                x_scales |= tl.cast(g.k >> 31, tl.uint8)
            up = _load_codes(up_codes, batch, first_row, step)
            up_sums = block_scaled_dot(x, x_scales, up, up_scales, up_sums, FORMAT, REHEARSAL)
    hand_over_by_quarters(p, a.workspace, s, tile, sums, up_sums, GATED, GROUPED)


@triton.jit
def _load_codes(
    codes: tl.tensor_descriptor, batch: tl.tensor, first_row: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """`codes` are [batch, row, byte]. Past their ends they read as zeros."""
    ROWS: tl.constexpr = codes.block_shape[1]
    BYTES: tl.constexpr = codes.block_shape[2]
    return codes.load([batch, first_row, step * BYTES]).reshape(ROWS, BYTES)


@triton.jit
def _load_tiled_scales(
    tiles: tl.tensor_descriptor, batch: tl.tensor, first_row: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """`tiles` are [batch, 128 rows, 4 columns, 2, 256]: TMA is quickest with long innermost runs."""
    DOWN: tl.constexpr = tiles.block_shape[1]
    ACROSS: tl.constexpr = tiles.block_shape[2]
    return scales_of_tiles(tiles.load([batch, first_row // 128, step * ACROSS, 0, 0]), DOWN, ACROSS)
