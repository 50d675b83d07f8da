"""MXFP4 x MXFP4 GEMM on the scaled MFMA instructions of AMD's gfx950.

Layout. Codes are loaded in runs of 16 bytes, which both the plain layout and aiter's have. With AITER_SCALES,
the weights' scales are in aiter's shuffled layout, and are loaded in whole tiles of 32 rows by 8 blocks.
Other scales are loaded byte by byte.

If KIND is a float type, each program quantizes its activations itself, which saves a launch at small M.
If GATED, a program computes BLOCK_N rows of gate and BLOCK_N rows of up, which share the loads of x.

Bounds. At small M the kernel is bound by memory and latency, and uses split-K. At large M it is bound by the
matrix cores.
"""

import triton
import triton.language as tl

from ....core.formats import MX_RULE_CARRY
from ..arguments import Addresses, Geometry, Schedule
from .block_scaled import block_scaled_dot
from .encode import quantize_mxfp4
from .epilogue import store_tile
from .loads import load_codes, load_float_step, load_scales
from .operands import MXFP4, Operand, clamped_range, float_pointers, row_offsets
from .scheduler import Tile, find_tile

_EVEN_RULE_CARRY = tl.constexpr(MX_RULE_CARRY["even"])


@triton.jit
def mfma_gemm(
    ptrs: Addresses,
    partials: tl.tensor,
    offsets: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    AITER_SCALES: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Find the tile.
    gemm, tile = find_tile(ptrs, offsets, geometry, schedule, GROUPED, BLOCK_M, BLOCK_N, BLOCK_K)
    if GROUPED and tile.batch == geometry.batches:
        return
    offs_m = clamped_range(tile.first_m, BLOCK_M, gemm.geometry.m)

    # Main loop.
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tile.first_step, tile.end_step):
        # Load the activations, and quantize them if they are floats.
        if KIND == MXFP4:
            x = load_codes(gemm.x, offs_m, step, tile.end_k, BLOCK_K)
            x_scales = load_scales(gemm.x, offs_m, step, tile.end_k, MXFP4, BLOCK_K)
        else:
            x_ptrs = float_pointers(gemm.x, offs_m, tl.arange(0, BLOCK_K), KIND)
            floats = load_float_step(x_ptrs, step, tile.end_k).to(tl.float32)
            x, x_scales = quantize_mxfp4(floats.reshape(BLOCK_M, BLOCK_K // 32, 32), _EVEN_RULE_CARRY)

        # Multiply them by each projection.
        gate, gate_scales = _load_weights(
            gemm.gate.weights, geometry, tile, step, AITER_SCALES, BLOCK_N, BLOCK_K
        )
        acc = block_scaled_dot(x, x_scales, gate, gate_scales, acc, MXFP4, False)
        if GATED:
            up, up_scales = _load_weights(
                gemm.up.weights, geometry, tile, step, AITER_SCALES, BLOCK_N, BLOCK_K
            )
            up_acc = block_scaled_dot(x, x_scales, up, up_scales, up_acc, MXFP4, False)

    # Epilogue.
    store_tile(gemm, partials, schedule, tile, acc, up_acc, GATED, GROUPED, ALIGNED_OUT)


@triton.jit
def _load_weights(
    w: Operand,
    geometry: Geometry,
    tile: Tile,
    step: tl.tensor,
    AITER_SCALES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns one step's codes and scales."""
    offs_n = clamped_range(tile.first_n, BLOCK_N, geometry.n)
    if AITER_SCALES:
        # The scales of 32 rows are contiguous. With 32 columns in a block, they take one byte for a column.
        row_tiles = clamped_range(tile.first_n // 32, BLOCK_N // 32, tl.cdiv(geometry.n, 32))
        row_tile_ptrs = tl.multiple_of(w.scales + row_offsets(w.layout.scales, 32 * row_tiles), 16)
        offs_bytes = step * BLOCK_K + tl.arange(0, BLOCK_K)
        shuffled = tl.load(row_tile_ptrs[:, None] + offs_bytes[None, :])
        # The axes are [row / 32, block / 8, block % 4, row % 16, block / 4 % 2, row / 16 % 2].
        digits = shuffled.reshape(BLOCK_N // 32, BLOCK_K // 256, 4, 16, 2, 2)
        scales = digits.permute(0, 5, 3, 1, 4, 2).reshape(BLOCK_N, BLOCK_K // 32)
    else:
        scales = load_scales(w, offs_n, step, tile.end_k, MXFP4, BLOCK_K)
    return load_codes(w, offs_n, step, tile.end_k, BLOCK_K), scales
