"""FP4 x FP4 GEMM on Blackwell's block-scaled tensor cores: tcgen05.mma on sm_100 and sm_103, else mma.sync.

Layout. TMA fetches the codes. With TMA_SCALES it also fetches the scales, which are then in cuBLAS's 128x4
tiles, the form that tensor memory takes. Otherwise the scales are loaded through pointers, one step ahead.
The activations' scales of a grouped GEMM are always loaded that way, because a group can start at any row.

If GATED, a program computes BLOCK_N rows of gate and BLOCK_N rows of up. The two share the loads of x, and
each has its own accumulators.

Bounds. At M = 128 the kernel is bound by memory, and uses split-K to reach every SM. At large M it is bound
by the tensor cores.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, Schedule
from .block_scaled import block_scaled_dot, unswizzle_scales
from .epilogue import store_tile_in_quarters
from .loads import load_scales
from .operands import clamped_range
from .scheduler import find_tile


@triton.jit
def blackwell_gemm(
    ptrs: Addresses,
    partials: tl.tensor,
    offsets: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    x_codes_desc: tl.tensor_descriptor,
    x_scales_desc: tl.tensor_descriptor,
    gate_codes_desc: tl.tensor_descriptor,
    gate_scales_desc: tl.tensor_descriptor,
    up_codes_desc: tl.tensor_descriptor,
    up_scales_desc: tl.tensor_descriptor,
    FORMAT: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    TMA_SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    REHEARSAL: tl.constexpr,
) -> None:
    TMA_X_SCALES: tl.constexpr = TMA_SCALES and not GROUPED

    # Find the tile.
    gemm, tile = find_tile(ptrs, offsets, geometry, schedule, GROUPED, BLOCK_M, BLOCK_N, BLOCK_K)
    if GROUPED and tile.batch == geometry.batches:
        return

    # Prologue: load the first step's scales, where TMA does not fetch them.
    if not TMA_X_SCALES:
        offs_m = clamped_range(tile.first_m, BLOCK_M, gemm.geometry.m)
        next_x_scales = load_scales(gemm.x, offs_m, tile.first_step, tile.end_k, FORMAT, BLOCK_K)
    if not TMA_SCALES:
        offs_n = clamped_range(tile.first_n, BLOCK_N, geometry.n)
        next_gate_scales = load_scales(
            gemm.gate.weights, offs_n, tile.first_step, tile.end_k, FORMAT, BLOCK_K
        )
        if GATED:
            next_up_scales = load_scales(
                gemm.up.weights, offs_n, tile.first_step, tile.end_k, FORMAT, BLOCK_K
            )

    # Main loop. Triton pipelines the TMA loads through shared memory.
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tile.first_step, tile.end_step):
        # Get the scales of x and of the gate.
        if TMA_X_SCALES:
            x_scales = _tma_load_scales(x_scales_desc, tile.batch, tile.first_m, step)
        else:
            x_scales = next_x_scales
            next_x_scales = load_scales(gemm.x, offs_m, step + 1, tile.end_k, FORMAT, BLOCK_K)
        if TMA_SCALES:
            gate_scales = _tma_load_scales(gate_scales_desc, tile.batch, tile.first_n, step)
        else:
            gate_scales = next_gate_scales
            next_gate_scales = load_scales(gemm.gate.weights, offs_n, step + 1, tile.end_k, FORMAT, BLOCK_K)

        # Multiply x by the gate. All the groups of a grouped GEMM share one matrix x.
        x = _tma_load_codes(x_codes_desc, 0 if GROUPED else tile.batch, tile.first_m, step)
        gate = _tma_load_codes(gate_codes_desc, tile.batch, tile.first_n, step)
        acc = block_scaled_dot(x, x_scales, gate, gate_scales, acc, FORMAT, REHEARSAL)

        # Multiply the same x by up.
        if GATED:
            if TMA_SCALES:
                up_scales = _tma_load_scales(up_scales_desc, tile.batch, tile.first_n, step)
            else:
                up_scales = next_up_scales
                next_up_scales = load_scales(gemm.up.weights, offs_n, step + 1, tile.end_k, FORMAT, BLOCK_K)
            if not TMA_X_SCALES:
                # Triton 3.6 cannot compile two dots that share scales from registers. K is positive, so this
                # line changes no bit, but the compiler takes the result for another tensor.
                x_scales |= tl.cast(geometry.k >> 31, tl.uint8)
            up = _tma_load_codes(up_codes_desc, tile.batch, tile.first_n, step)
            up_acc = block_scaled_dot(x, x_scales, up, up_scales, up_acc, FORMAT, REHEARSAL)

    # Epilogue.
    store_tile_in_quarters(gemm, partials, schedule, tile, acc, up_acc, GATED, GROUPED)


@triton.jit
def _tma_load_codes(
    desc: tl.tensor_descriptor, batch: tl.tensor, first_row: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """`desc` describes [batch, row, byte]. TMA fills whatever lies outside the tensor with zeros."""
    ROWS: tl.constexpr = desc.block_shape[1]
    BYTES: tl.constexpr = desc.block_shape[2]
    return desc.load([batch, first_row, step * BYTES]).reshape(ROWS, BYTES)


@triton.jit
def _tma_load_scales(
    desc: tl.tensor_descriptor, batch: tl.tensor, first_row: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """`desc` describes [batch, row / 128, block / 4, 2, 256]. The last two axes are one tile's 512 bytes.

    TMA is quickest with a long innermost axis, and 256 is the longest that a box may have.
    """
    ROW_TILES: tl.constexpr = desc.block_shape[1]
    K_TILES: tl.constexpr = desc.block_shape[2]
    return unswizzle_scales(desc.load([batch, first_row // 128, step * K_TILES, 0, 0]), ROW_TILES, K_TILES)
