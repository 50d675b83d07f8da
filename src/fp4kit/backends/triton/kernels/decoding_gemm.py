"""The portable GEMM: it decodes FP4 weights in registers and calls `tl.dot`, so it runs on any vendor's GPU.

Layout. The main loop computes the transposed tile, w x^T. As the dot's left operand, the decoded weights can
stay in registers, and M becomes the MMA's narrow side. A tile has BLOCK_N rows of weights. If the GEMM is
gated, they alternate between gate and up, and the tile has BLOCK_N / 2 columns of `out`. The activations are
floats of KIND. FP4 activations are dequantized by an earlier launch.

Pipeline. Triton's software pipeline fetches the codes and the activations. It does not take loads of single
bytes, so the scales, which may have any layout and alignment, are loaded one step ahead by hand.

Accuracy. Tensor cores truncate as they accumulate. So every PROMOTE_K columns, their accumulators are
"promoted": an ordinary float32 addition, which rounds, moves them to a second set, and they start from zero.
float32 activations are cut into three bfloat16 terms, which hold them exactly. Each step then promotes.

Bounds. The kernel is bound by the instructions that decode the weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, OperandLayout, Schedule
from .decode import decode_and_scale, decode_scales
from .epilogue import split_gate_and_up, store_tile
from .loads import code_pointers, load_code_step, load_float_step, load_scale_step
from .operands import (
    BFLOAT16,
    FLOAT16,
    NVFP4,
    Gemm,
    block_size,
    byte_pointers,
    clamped_range,
    float_pointers,
    float_type,
    is_given,
)
from .scheduler import Tile, find_tile


class TilePointers(NamedTuple):
    """Pointers to step 0 of a tile, with what is needed to reach and to mask the other steps."""

    codes: tl.tensor
    scales: tl.tensor
    x: tl.tensor
    w_layout: OperandLayout
    end_k: tl.tensor


@triton.jit
def decoding_gemm(
    ptrs: Addresses,
    partials: tl.tensor,
    offsets: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    ALIGNED_CODES: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROMOTE_K: tl.constexpr,
) -> None:
    """Gate and up must have the same strides along K."""
    # A GROUPED kernel is always compiled as GATED, and looks for `up` at run time. That halves the variants.
    if not GROUPED:
        gated: tl.constexpr = GATED
        projections: tl.constexpr = 1 + GATED
        out_block_n: tl.constexpr = BLOCK_N // projections
    else:
        gated = is_given(ptrs.up.weights.data)
        projections = 1 + gated.to(tl.int32)
        out_block_n = tl.where(gated, BLOCK_N // 2, BLOCK_N)

    # Find the tile.
    gemm, tile = find_tile(ptrs, offsets, geometry, schedule, GROUPED, BLOCK_M, out_block_n, BLOCK_K)
    if GROUPED and tile.batch == geometry.batches:
        return

    # Main loop.
    acc = decoding_mainloop(
        gemm, tile, projections, FORMAT, KIND, GATED, ALIGNED_CODES, BLOCK_M, BLOCK_N, BLOCK_K, PROMOTE_K
    )

    # Epilogue.
    if gated:
        gate_acc, up_acc = split_gate_and_up(acc, True)
        store_tile(gemm, partials, schedule, tile, gate_acc, up_acc, True, GROUPED, ALIGNED_OUT)
    else:
        store_tile(gemm, partials, schedule, tile, acc, acc, False, GROUPED, ALIGNED_OUT)


@triton.jit
def decoding_mainloop(
    gemm: Gemm,
    tile: Tile,
    projections: tl.tensor,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    ALIGNED_CODES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROMOTE_K: tl.constexpr,
) -> tl.tensor:
    """Returns the tile's accumulators, as [BLOCK_M, BLOCK_N]."""
    # Weights are decoded to bfloat16, or for float16 activations to float16 if that holds their range.
    W_KIND: tl.constexpr = FLOAT16 if KIND == FLOAT16 and FORMAT == NVFP4 else BFLOAT16

    # Point to the weights of step 0. With two projections, the tile's odd rows are those of up.
    gate = gemm.gate.weights
    tile_rows = tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K)
    offs_n = tl.minimum(tile.first_n + tile_rows // projections, gemm.geometry.n - 1)
    # A scale is loaded for every 16 columns, so MXFP4's are loaded twice. With one for every 32 columns,
    # Triton would pass the decoded weights through shared memory.
    blocks = tl.arange(0, BLOCK_K // 16) // (block_size(FORMAT) // 16)
    code_ptrs = code_pointers(gate, offs_n, ALIGNED_CODES, BLOCK_K)
    scale_ptrs = byte_pointers(gate.scales, gate.layout.scales, offs_n, blocks)
    if GATED:
        up = gemm.up.weights
        is_up = (tile_rows % projections == 1)[:, None]
        code_ptrs = tl.where(is_up, code_pointers(up, offs_n, ALIGNED_CODES, BLOCK_K), code_ptrs)
        scale_ptrs = tl.where(is_up, byte_pointers(up.scales, up.layout.scales, offs_n, blocks), scale_ptrs)

    # Point to the activations of step 0.
    offs_m = clamped_range(tile.first_m, BLOCK_M, gemm.geometry.m)
    x_ptrs = float_pointers(gemm.x, offs_m, offs_k, KIND)
    ptrs = TilePointers(code_ptrs, scale_ptrs, x_ptrs, gate.layout, tile.end_k)

    # Load the first step's scales.
    scales = load_scale_step(scale_ptrs, gate.layout.scales, tile.first_step, tile.end_k, FORMAT, BLOCK_K)
    scales = decode_scales(scales, FORMAT).to(float_type(W_KIND))

    # Go through K, and promote the tensor cores' accumulators every PROMOTE_K columns.
    promoted = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(tile.first_step, tile.end_step, PROMOTE_K // BLOCK_K):
        end_step = tl.minimum(step + PROMOTE_K // BLOCK_K, tile.end_step)
        acc, scales = _accumulate_steps(ptrs, scales, step, end_step, FORMAT, ALIGNED_CODES)
        promoted += acc
    return promoted.T


@triton.jit
def _accumulate_steps(
    ptrs: TilePointers,
    scales: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGNED_CODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Takes the decoded scales of `first_step`. Returns the accumulators, and the scales of `end_step`."""
    BLOCK_K: tl.constexpr = ptrs.x.shape[1]
    acc = tl.zeros((ptrs.codes.shape[0], ptrs.x.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        next_scales = load_scale_step(
            ptrs.scales, ptrs.w_layout.scales, step + 1, ptrs.end_k, FORMAT, BLOCK_K
        )
        codes = load_code_step(ptrs.codes, ptrs.w_layout.data, step, ptrs.end_k, ALIGNED_CODES)
        x = load_float_step(ptrs.x, step, ptrs.end_k)
        acc = _exact_dot(decode_and_scale(codes, scales), x.T, acc)
        scales = decode_scales(next_scales, FORMAT).to(scales.dtype)
    return acc, scales


@triton.jit
def _exact_dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Returns `acc + w x`, and rounds neither operand. Unless w has the dtype of x, it is bfloat16."""
    if w.dtype == x.dtype:
        acc = tl.dot(w, x, acc)
    elif x.dtype == tl.float16:
        high, low = _split(x.to(tl.float32))
        acc = tl.dot(w, high, tl.dot(w, _upper_half(low), acc))
    else:
        # Each rest is scaled up, or else the last bits of a tiny value would fall below bfloat16's range.
        high, rest = _split(x)
        middle, rest = _split(rest * 256.0)
        product = tl.dot(w, _upper_half(rest * 256.0))
        product = tl.dot(w, middle, product * (1 / 256))
        acc += tl.dot(w, high, product * (1 / 256))
    return acc


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a float32 cut off to bfloat16, and the exact rest."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    # For an infinity, the subtraction would give NaN.
    return _upper_half(x), tl.where(high == x, 0.0, x - high)


@triton.jit
def _upper_half(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
