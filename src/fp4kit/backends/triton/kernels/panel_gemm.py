"""The portable GEMM for large M: `decode_panel` decodes weights once, and `panel_gemm` is a dense GEMM.

decoding_gemm.py decodes each weight again for every M tile, and that takes about as many issue slots as the
tensor cores take clocks. Here the host goes through N in "panels", with both launches for each of them.

Layout. A panel holds `schedule.n` rows of weights from `schedule.first_n` on, in the activations' dtype and
without their global scales. It is a dense [batch, row, column] array. If GATED, its rows alternate between
gate and up. Zeros pad each row to whole steps of `decode_panel`. K is never split.

Bounds. `decode_panel` is bound by memory, and `panel_gemm` by the tensor cores.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, Schedule
from .decode import decode_and_scale, decode_scales
from .epilogue import epilogue, split_gate_and_up, split_in_quarters
from .loads import load_codes, load_float_step, load_scales
from .operands import clamped_range, float_pointers, float_type, gemm_at
from .scheduler import find_tile


@triton.jit
def decode_panel(
    ptrs: Addresses,
    panel: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program decodes BLOCK_N x BLOCK_K weights of each projection."""
    # Find the tile. `rows` count from the start of the panel, and `offs_n` from the start of the weights.
    steps = tl.cdiv(geometry.k, BLOCK_K)
    n_tiles = tl.cdiv(schedule.n, BLOCK_N)
    step = tl.program_id(0) % steps
    batch_and_n_tile = tl.program_id(0) // steps
    batch = batch_and_n_tile // n_tiles
    rows = batch_and_n_tile % n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    gemm = gemm_at(ptrs, geometry, batch)
    offs_n = schedule.first_n + tl.minimum(rows, schedule.n - 1)

    # Decode each projection into its own rows of the panel.
    for i in tl.static_range(1 + GATED):
        w = gemm.up.weights if i == 1 else gemm.gate.weights
        scales = decode_scales(load_scales(w, offs_n, step, geometry.k, FORMAT, BLOCK_K), FORMAT)
        codes = load_codes(w, offs_n, step, geometry.k, BLOCK_K)
        values = decode_and_scale(codes, scales.to(float_type(KIND)))
        panel_rows = rows * (1 + GATED) + i
        panel_ptrs = _panel_pointers(
            panel, geometry, schedule, batch, panel_rows, KIND, GATED, BLOCK_K, BLOCK_K
        )
        tl.store(panel_ptrs + step * BLOCK_K, values, (rows < schedule.n)[:, None])


@triton.jit
def panel_gemm(
    ptrs: Addresses,
    panel: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROMOTE_K: tl.constexpr,
    DECODE_BLOCK_K: tl.constexpr,
) -> None:
    """BLOCK_N counts rows of the panel, so it covers both projections. Outputs must be aligned.

    decoding_gemm.py explains PROMOTE_K. It is 0 for tiles that lack the registers for a second set of
    accumulators. Those are given only a limited K, and no float32 output.
    """
    # Find the tile, and point to step 0 of both operands.
    gemm, tile = find_tile(ptrs, None, geometry, schedule, False, BLOCK_M, BLOCK_N // (1 + GATED), BLOCK_K)
    steps = tl.cdiv(geometry.k, BLOCK_K)
    first_row = (tile.first_n - schedule.first_n) * (1 + GATED)
    rows = clamped_range(first_row, BLOCK_N, schedule.n * (1 + GATED))
    w_ptrs = _panel_pointers(
        panel, geometry, schedule, tile.batch, rows, KIND, GATED, BLOCK_K, DECODE_BLOCK_K
    )
    offs_m = clamped_range(tile.first_m, BLOCK_M, geometry.m)
    x_ptrs = float_pointers(gemm.x, offs_m, tl.arange(0, BLOCK_K), KIND)

    # Main loop.
    if PROMOTE_K == 0:
        acc = _accumulate_steps(x_ptrs, w_ptrs, 0, steps, geometry.k)
    else:
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(0, steps, PROMOTE_K // BLOCK_K):
            end_step = tl.minimum(step + PROMOTE_K // BLOCK_K, steps)
            acc += _accumulate_steps(x_ptrs, w_ptrs, step, end_step, geometry.k)

    # Epilogue, in four subtiles along N.
    MAY_BE_FLOAT32: tl.constexpr = PROMOTE_K != 0
    gate_acc, up_acc = split_gate_and_up(acc, GATED)
    quarters = split_in_quarters(gate_acc)
    up_quarters = split_in_quarters(up_acc)
    for i in tl.static_range(4):
        first_n = tile.first_n + i * quarters[i].shape[1]
        epilogue(gemm, tile.first_m, first_n, quarters[i], up_quarters[i], GATED, False, True, MAY_BE_FLOAT32)


@triton.jit
def _accumulate_steps(
    x_ptrs: tl.tensor, w_ptrs: tl.tensor, first_step: tl.tensor, end_step: tl.tensor, k: tl.tensor
) -> tl.tensor:
    acc = tl.zeros((x_ptrs.shape[0], w_ptrs.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        x = load_float_step(x_ptrs, step, k)
        w = tl.load(w_ptrs + step * w_ptrs.shape[1])  # The panel is padded, so this needs no mask.
        acc = tl.dot(x, w.T, acc)
    return acc


@triton.jit
def _panel_pointers(
    panel: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    batch: tl.tensor,
    rows: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DECODE_BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to the first BLOCK_K columns of these rows of the panel."""
    row_bytes = tl.cdiv(geometry.k, DECODE_BLOCK_K) * DECODE_BLOCK_K * 2
    row_ptrs = tl.multiple_of(panel + (batch.to(tl.int64) * schedule.n * (1 + GATED) + rows) * row_bytes, 16)
    return row_ptrs.to(tl.pointer_type(float_type(KIND)))[:, None] + tl.arange(0, BLOCK_K)[None, :]
