"""The input gradient of a grouped GEMM: out[M, K] = gradient[M, N] w[N, K], with each group's own w.

Layout. Unlike the other GEMMs, this one sums over N, so a step takes BLOCK_N rows of weights, and a program
computes a BLOCK_M x BLOCK_K tile of `out`. The gradient takes the place of x in the arguments. ALIGNED
promises that its rows, and the codes, lie in whole, aligned runs of 16 bytes.

Accuracy. The decoded weights are exact, and their matrix's global scale multiplies the accumulators. With
ROUNDED, the global scale multiplies the weights instead, which are then rounded to KIND. That is for a scale
that varies along the sum, and for MXFP4 in float16, which cannot hold its range.

Bounds. The kernel is bound by decoding the weights and passing them to the tensor cores.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry
from .decode import decode_and_scale, decode_scales
from .groups import find_group
from .loads import code_pointers, load_code_step, load_scale_step
from .operands import (
    Operand,
    block_size,
    byte_pointers,
    clamped_range,
    float_type,
    load_global_scales,
    operand_at,
    store_floats,
)


@triton.jit
def input_gradient_gemm(
    ptrs: Addresses,
    offsets: tl.tensor,
    geometry: Geometry,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROUNDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Find the tile. Neighbouring programs share their rows of the gradient.
    k_tiles = tl.cdiv(geometry.k, BLOCK_K)
    k_tile = tl.program_id(0) % k_tiles
    rows = find_group(offsets, geometry, tl.program_id(0) // k_tiles, BLOCK_M)
    if rows.first_m >= rows.end_m:
        return

    # The padding group has no weights, so it takes no steps.
    has_weights = rows.group < geometry.batches
    w = operand_at(ptrs.gate.weights, geometry.gate.weights, tl.where(has_weights, rows.group, 0))
    end_n = tl.where(has_weights, geometry.n, 0)

    # Point to the gradient of step 0. The rounding keeps N as it is, and lets the compiler vectorize.
    row_ptrs = ptrs.x.data + clamped_range(rows.first_m, BLOCK_M, rows.end_m) * geometry.x.data.row
    if ALIGNED:
        row_ptrs = tl.multiple_of(row_ptrs, 16)
        end_n = end_n // 8 * 8
    offs_n = tl.arange(0, BLOCK_N)
    gradient_ptrs = row_ptrs.to(tl.pointer_type(float_type(KIND)))[:, None] + offs_n[None, :]

    # Main loop. Triton's pipeline does not take loads of single bytes, so the scales are fetched by hand.
    acc = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    scales = _load_scales(w, clamped_range(0, BLOCK_N, geometry.n), k_tile, geometry.k, FORMAT, BLOCK_K)
    for first_n in range(0, end_n, BLOCK_N):
        next_rows = clamped_range(first_n + BLOCK_N, BLOCK_N, geometry.n)
        next_scales = _load_scales(w, next_rows, k_tile, geometry.k, FORMAT, BLOCK_K)
        w_rows = clamped_range(first_n, BLOCK_N, geometry.n)
        code_ptrs = code_pointers(w, w_rows, ALIGNED, BLOCK_K)
        codes = load_code_step(code_ptrs, w.layout.data, k_tile, geometry.k, ALIGNED)
        gradient = tl.load(gradient_ptrs + first_n, (offs_n < end_n - first_n)[None, :], 0.0)
        if ROUNDED:
            weights = decode_and_scale(codes, decode_scales(scales, FORMAT))
            weights = (weights * load_global_scales(w, w_rows)[:, None]).to(gradient.dtype)
        else:
            weights = decode_and_scale(codes, decode_scales(scales, FORMAT).to(gradient.dtype))
        acc = tl.dot(gradient, weights, acc, input_precision="ieee")
        scales = next_scales

    # Epilogue. Invalid offsets make every output NaN.
    factor = 1.0 if ROUNDED else load_global_scales(w, 0)
    acc *= tl.where(has_weights, factor, tl.where(rows.offsets_are_valid, 0.0, float("nan")))
    offs_m = rows.first_m + tl.arange(0, BLOCK_M)
    offs_k = k_tile * BLOCK_K + tl.arange(0, BLOCK_K)
    mask = (offs_m < rows.end_m)[:, None] & (offs_k < geometry.k // 16 * 16)[None, :]
    store_floats(
        tl.multiple_of(ptrs.out + offs_m * geometry.out.row, 16), offs_k, acc, mask, geometry.out.kind
    )


@triton.jit
def _load_scales(
    w: Operand, rows: tl.tensor, k_tile: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    ptrs = byte_pointers(w.scales, w.layout.scales, rows, tl.arange(0, BLOCK_K // block_size(FORMAT)))
    return load_scale_step(ptrs, w.layout.scales, k_tile, k, FORMAT, BLOCK_K)
