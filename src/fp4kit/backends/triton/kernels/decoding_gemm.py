"""The portable product: decode the weights, then `tl.dot`. It needs no instruction of any one vendor.

Layout. Weights are the dot's left operand, so they can stay in registers, and tokens its narrow side. A tile
has LINES weight rows; if gated, they alternate between the two projections. Tokens are floats: FP4 ones
are expanded beforehand.

Triton's pipeline fetches codes and tokens. It does not take single bytes, so scales, which may have any
layout and alignment, are loaded a step ahead by hand.

Bound by decoding.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, OperandLayout, Schedule
from .decode import scale_values, scaled_values
from .loads import code_pointers, load_code_step, load_scale_step, load_token_step
from .operands import (
    BFLOAT16,
    FLOAT16,
    MXFP4,
    LinearArgs,
    block_size,
    clamped_range,
    float_pointers,
    float_type,
    is_given,
    pointers,
)
from .tiles import Tile, hand_over, own_tile, projections_of


class Steps(NamedTuple):
    """Pointers to a tile's first step, and what leads from there to the others."""

    codes: tl.tensor
    scales: tl.tensor
    tokens: tl.tensor
    layout: OperandLayout
    end_k: tl.tensor


@triton.jit
def decoding_gemm(
    a: Addresses,
    g: Geometry,
    s: Schedule,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    ALIGNED: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
    TOKENS: tl.constexpr,
    LINES: tl.constexpr,
    STEP_K: tl.constexpr,
    RUN_K: tl.constexpr,
) -> None:
    """Gate and up have the same strides along K.

    One GROUPED kernel serves with and without `up`, which halves their number. It is compiled as GATED.
    """
    if not GROUPED:
        gated: tl.constexpr = GATED
        projections: tl.constexpr = 1 + GATED
        tile_rows: tl.constexpr = LINES // projections
    else:
        gated = is_given(a.up)
        projections, tile_rows = 1 + gated.to(tl.int32), tl.where(gated, LINES // 2, LINES)
    p, tile = own_tile(a, g, s, GROUPED, TOKENS, tile_rows, STEP_K)
    if GROUPED and tile.batch == g.batches:
        return
    totals = decoded_sums(p, tile, projections, FORMAT, KIND, GATED, ALIGNED, TOKENS, LINES, STEP_K, RUN_K)
    if gated:
        gate_totals, up_totals = projections_of(totals, True)
        hand_over(p, a.workspace, s, tile, gate_totals, up_totals, True, GROUPED, ALIGNED_OUT)
    else:
        hand_over(p, a.workspace, s, tile, totals, totals, False, GROUPED, ALIGNED_OUT)


@triton.jit
def decoded_sums(
    p: LinearArgs,
    tile: Tile,
    projections: tl.tensor,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
    LINES: tl.constexpr,
    STEP_K: tl.constexpr,
    RUN_K: tl.constexpr,
) -> tl.tensor:
    """[tokens, lines]"""
    # MXFP4's range exceeds float16's.
    DECODED: tl.constexpr = BFLOAT16 if KIND == FLOAT16 and FORMAT == MXFP4 else KIND
    gate, lines, columns = p.gate.weights, tl.arange(0, LINES), tl.arange(0, STEP_K)
    rows = tl.minimum(tile.first_row + lines // projections, p.geometry.rows - 1)
    # With a scale for every 32 columns, Triton would pass the decoded weights through shared memory.
    blocks = tl.arange(0, STEP_K // 16) // (block_size(FORMAT) // 16)
    first_codes = code_pointers(gate, rows, ALIGNED, STEP_K)
    first_scales = pointers(gate.scales, gate.layout.scales, rows, blocks)
    if GATED:
        up, is_up = p.up.weights, (lines % projections == 1)[:, None]
        first_codes = tl.where(is_up, code_pointers(up, rows, ALIGNED, STEP_K), first_codes)
        first_scales = tl.where(is_up, pointers(up.scales, up.layout.scales, rows, blocks), first_scales)
    tokens = clamped_range(tile.first_token, TOKENS, p.geometry.tokens)
    first_tokens = float_pointers(p.x, tokens, columns, KIND)

    steps = Steps(first_codes, first_scales, first_tokens, gate.layout, tile.end_k)
    scales = load_scale_step(first_scales, gate.layout.scales, tile.first_step, tile.end_k, FORMAT, STEP_K)
    scales = scale_values(scales, FORMAT).to(float_type(DECODED))
    # Tensor cores truncate as they accumulate, so ordinary additions join runs of RUN_K columns.
    totals = tl.zeros((LINES, TOKENS), tl.float32)
    for step in range(tile.first_step, tile.end_step, RUN_K // STEP_K):
        end_step = tl.minimum(step + RUN_K // STEP_K, tile.end_step)
        sums, scales = _multiply_run(steps, scales, step, end_step, FORMAT, ALIGNED)
        totals += sums
    return totals.T


@triton.jit
def _multiply_run(
    steps: Steps,
    scales: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Takes the scales of its first step, and gives those of the step after its last."""
    STEP_K: tl.constexpr = steps.tokens.shape[1]
    sums = tl.zeros((steps.codes.shape[0], steps.tokens.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        next_scales = load_scale_step(
            steps.scales, steps.layout.scales, step + 1, steps.end_k, FORMAT, STEP_K
        )
        codes = load_code_step(steps.codes, steps.layout.data, step, steps.end_k, ALIGNED)
        tokens = load_token_step(steps.tokens, step, steps.end_k)
        sums = _multiply(scaled_values(codes, scales), tokens.T, sums)
        scales = scale_values(next_scales, FORMAT).to(scales.dtype)
    return sums, scales


@triton.jit
def _multiply(weights: tl.tensor, tokens: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if weights.dtype == tl.float32:
        sums = tl.dot(weights, tokens, sums, input_precision="ieee")
    elif weights.dtype == tokens.dtype:
        sums = tl.dot(weights, tokens, sums)
    else:  # a float16 is the exact sum of two bfloat16
        wide = tokens.to(tl.float32)
        high = (wide.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        low = tl.where(high == wide, 0.0, wide - high)  # an infinity has no remainder
        sums = tl.dot(weights, high.to(tl.bfloat16), tl.dot(weights, low.to(tl.bfloat16), sums))
    return sums
