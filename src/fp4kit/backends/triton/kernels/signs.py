"""FP4 tensor cores read an NVFP4 scale as unsigned. No producer writes a negative one, but the contract
covers every byte. So a kernel looks for them after the product, and computes their outputs again, slowly.

It does the same if the product of two global scales, which cuBLAS forms first, leaves float32's range.

Looking from inside the product's loop would take the scales through registers and make each MMA synchronous.
With nothing to repair, this kernel is bound by reading the scales once.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry
from .decode import decoded_dot
from .groups import find_run, most_token_tiles, product_of
from .loads import load_codes, load_scales
from .operands import NVFP4, LinearArgs, Operand, clamped_range, load_global_scales, pointers, product_at
from .tiles import store_outputs

_STEP_K, _SCAN_WORDS = tl.constexpr(64), tl.constexpr(2048)


@triton.jit
def repair_signs(
    a: Addresses,
    g: Geometry,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes STRIP tokens or ROWS of weights. Their scales must lie in aligned words of four."""
    program, row_strips = tl.program_id(0), tl.cdiv(g.rows, ROWS)
    if GROUPED:
        row_strip = program - most_token_tiles(g, STRIP)
        of_tokens = row_strip < 0
        # With tiles as large as x, a tile is a whole group that has tokens.
        tile, size = (
            tl.where(of_tokens, program, row_strip // row_strips),
            tl.where(of_tokens, STRIP, g.tokens),
        )
        run = find_run(a, g, tile, size)
        if run.group < g.batches:
            first_row = tl.where(of_tokens, 0, row_strip % row_strips * ROWS)
            _repair(product_of(a, g, run), of_tokens, run.first_token, first_row, GATED, True, STRIP, ROWS)
    else:
        strips = tl.cdiv(g.tokens, STRIP) + row_strips
        repair_strip(product_at(a, g, program // strips), program % strips, GATED, STRIP, ROWS)


@triton.jit
def repair_strip(
    p: LinearArgs, strip: tl.tensor, GATED: tl.constexpr, STRIP: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """The strips of tokens come first."""
    row_strip = strip - tl.cdiv(p.geometry.tokens, STRIP)
    first_token, first_row = tl.where(row_strip < 0, strip * STRIP, 0), tl.maximum(row_strip, 0) * ROWS
    _repair(p, row_strip < 0, first_token, first_row, GATED, False, STRIP, ROWS)


@triton.jit
def _repair(
    p: LinearArgs,
    of_tokens: tl.tensor,
    first_token: tl.tensor,
    first_row: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    g = p.geometry
    if of_tokens:
        signed = _has_sign(p.x, clamped_range(first_token, STRIP, g.tokens), g.k) | _scales_leave_range(p)
        end_token, end_row = first_token + STRIP, g.rows
    else:
        signed = _has_sign(p.gate.weights, clamped_range(first_row, ROWS, g.rows), g.k)
        if GATED:
            signed |= _has_sign(p.up.weights, clamped_range(first_row, ROWS, g.rows), g.k)
        end_token, end_row = g.tokens, tl.minimum(first_row + ROWS, g.rows)
    if signed:
        for token in range(first_token, end_token, STRIP):
            for row in range(first_row, end_row, STRIP):
                tokens, rows = clamped_range(token, STRIP, g.tokens), clamped_range(row, STRIP, g.rows)
                sums = _decoded_sums(p.x, tokens, p.gate.weights, rows, g.k)
                up_sums = _decoded_sums(p.x, tokens, p.up.weights, rows, g.k) if GATED else sums
                store_outputs(p, token, row, sums, up_sums, GATED, GROUPED, False)


@triton.jit
def _scales_leave_range(p: LinearArgs) -> tl.tensor:
    first, second = load_global_scales(p.x, 0), load_global_scales(p.gate.weights, 0)
    size = tl.abs(first * second)
    return (first != 0) & (second != 0) & ((size < 2.0**-126) | (size > 2.0**127))


@triton.jit
def _has_sign(q: Operand, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    WORDS: tl.constexpr = _SCAN_WORDS // rows.shape[0]
    seen = tl.zeros((_SCAN_WORDS,), tl.int32)
    for first in range(0, k // 64, WORDS):
        words = pointers(q.scales, q.layout.scales, rows, 4 * clamped_range(first, WORDS, k // 64))
        seen |= tl.load(words.reshape(seen.shape).to(tl.pointer_type(tl.int32)))
    return tl.max((seen & -0x7F7F7F80 != 0).to(tl.int32)) != 0


@triton.jit
def _decoded_sums(x: Operand, tokens: tl.tensor, w: Operand, rows: tl.tensor, end_k: tl.tensor) -> tl.tensor:
    totals = tl.zeros((tokens.shape[0], rows.shape[0]), tl.float32)
    for step in range(tl.cdiv(end_k, _STEP_K)):
        x_scales = load_scales(x, tokens, step, end_k, NVFP4, _STEP_K)
        w_scales = load_scales(w, rows, step, end_k, NVFP4, _STEP_K)
        x_codes, w_codes = (
            load_codes(x, tokens, step, end_k, _STEP_K),
            load_codes(w, rows, step, end_k, _STEP_K),
        )
        totals = decoded_dot(x_codes, x_scales, w_codes, w_scales, totals, NVFP4)
    return totals
