"""MXFP4 x MXFP4 on gfx950's scaled MFMA.

Layout. Codes are read in runs of 16 bytes, which both the plain layout and aiter's have. The weights' scales,
if SHUFFLED in aiter's layout, are read in whole tiles of 32 rows by 8; other scales by the byte. With few
tokens, each program quantizes them itself, from floats of KIND, which saves a launch.

Bound by memory and latency for few tokens, where programs split K, and by the matrix cores for many.
"""

import triton
import triton.language as tl

from ....core.formats import MX_RULE_CARRY
from ..arguments import Addresses, Geometry, Schedule
from .block_scaled import block_scaled_dot
from .encode import quantize_mxfp4
from .loads import load_codes, load_scales, load_token_step
from .operands import MXFP4, Operand, clamped_range, float_pointers, row_offsets
from .tiles import Tile, hand_over, own_tile

_EVEN_RULE_CARRY = tl.constexpr(MX_RULE_CARRY["even"])


@triton.jit
def mfma_gemm(
    a: Addresses,
    g: Geometry,
    s: Schedule,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    SHUFFLED: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP_K: tl.constexpr,
) -> None:
    p, tile = own_tile(a, g, s, GROUPED, TOKENS, ROWS, STEP_K)
    if GROUPED and tile.batch == g.batches:
        return
    tokens = clamped_range(tile.first_token, TOKENS, p.geometry.tokens)
    sums, up_sums = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS, ROWS), tl.float32)
    for step in range(tile.first_step, tile.end_step):
        if KIND == MXFP4:
            x = load_codes(p.x, tokens, step, tile.end_k, STEP_K)
            x_scales = load_scales(p.x, tokens, step, tile.end_k, MXFP4, STEP_K)
        else:
            first = float_pointers(p.x, tokens, tl.arange(0, STEP_K), KIND)
            floats = load_token_step(first, step, tile.end_k).to(tl.float32)
            x, x_scales = quantize_mxfp4(floats.reshape(TOKENS, STEP_K // 32, 32), _EVEN_RULE_CARRY)
        gate, gate_scales = _load_weights(p.gate.weights, g, tile, step, SHUFFLED, ROWS, STEP_K)
        sums = block_scaled_dot(x, x_scales, gate, gate_scales, sums, MXFP4, False)
        if GATED:
            up, up_scales = _load_weights(p.up.weights, g, tile, step, SHUFFLED, ROWS, STEP_K)
            up_sums = block_scaled_dot(x, x_scales, up, up_scales, up_sums, MXFP4, False)
    hand_over(p, a.workspace, s, tile, sums, up_sums, GATED, GROUPED, ALIGNED_OUT)


@triton.jit
def _load_weights(
    w: Operand,
    g: Geometry,
    tile: Tile,
    step: tl.tensor,
    SHUFFLED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rows = clamped_range(tile.first_row, ROWS, g.rows)
    if SHUFFLED:
        groups = clamped_range(tile.first_row // 32, ROWS // 32, tl.cdiv(g.rows, 32))
        starts = tl.multiple_of(w.scales + row_offsets(w.layout.scales, 32 * groups), 16)
        columns = step * STEP_K + tl.arange(0, STEP_K)  # 32 rows have a byte for each
        tiles = tl.load(starts[:, None] + columns[None, :])
        digits = tiles.reshape(ROWS // 32, STEP_K // 256, 4, 16, 2, 2)
        scales = digits.permute(0, 5, 3, 1, 4, 2).reshape(ROWS, STEP_K // 32)
    else:
        scales = load_scales(w, rows, step, tile.end_k, MXFP4, STEP_K)
    return load_codes(w, rows, step, tile.end_k, STEP_K), scales
