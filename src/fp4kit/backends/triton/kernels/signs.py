"""Repairs the outputs of an NVFP4 GEMM that Blackwell's FP4 tensor cores get wrong.

The tensor cores read an NVFP4 scale as unsigned. No quantizer writes a negative scale, but the numerical
contract covers every byte. So `repair_signs` is launched after each such GEMM. It scans the scales of both
operands, and recomputes the outputs that depend on a negative one, slowly, by way of bfloat16.

This is a launch, and not a check when the weights are wrapped in an FP4Tensor, for three reasons:

- Scales can be written in place after they are wrapped, so an earlier check proves nothing about this call.
- A check on the host at each call would synchronize with the GPU, and so would break CUDA graph capture.
- The launch also covers cuBLAS, which multiplies the two global scales with each other first. If that
  product leaves float32's normal range, every output is recomputed.

The scan is not part of the GEMM's main loop either. There it would take the scales through registers, and
make each MMA synchronous.

Layout. A program scans the scales of BLOCK rows of x, or of SCAN_N rows of the weights. The programs for x
come first. Scales are read as aligned words of four, so K must be a multiple of 64.

Bounds. With nothing to repair, the kernel is bound by reading the scales once.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry
from .decode import decoded_dot
from .epilogue import epilogue
from .groups import find_group, group_gemm, max_m_tiles
from .loads import load_codes, load_scales
from .operands import NVFP4, Gemm, Operand, byte_pointers, clamped_range, gemm_at, load_global_scales

_BLOCK_K = tl.constexpr(64)
_SCAN_WORDS = tl.constexpr(2048)  # A program loads so many words of scales at once.


@triton.jit
def repair_signs(
    ptrs: Addresses,
    offsets: tl.tensor,
    geometry: Geometry,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    BLOCK: tl.constexpr,
    SCAN_N: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    n_tiles = tl.cdiv(geometry.n, SCAN_N)
    if GROUPED:
        w_program = program - max_m_tiles(geometry, BLOCK)
        scans_x = w_program < 0
        # Only the weights of groups that have rows are scanned. With an M tile as large as all of x, each
        # such group is one tile, so `find_group` enumerates them.
        m_tile = tl.where(scans_x, program, w_program // n_tiles)
        block_m = tl.where(scans_x, BLOCK, geometry.m)
        rows = find_group(offsets, geometry, m_tile, block_m)
        if rows.group < geometry.batches:
            first_n = tl.where(scans_x, 0, w_program % n_tiles * SCAN_N)
            gemm = group_gemm(ptrs, geometry, rows)
            _scan_and_repair(gemm, scans_x, rows.first_m, first_n, GATED, True, BLOCK, SCAN_N)
    else:
        programs_per_batch = tl.cdiv(geometry.m, BLOCK) + n_tiles
        gemm = gemm_at(ptrs, geometry, program // programs_per_batch)
        repair_gemm(gemm, program % programs_per_batch, GATED, BLOCK, SCAN_N)


@triton.jit
def repair_gemm(
    gemm: Gemm, program: tl.tensor, GATED: tl.constexpr, BLOCK: tl.constexpr, SCAN_N: tl.constexpr
) -> None:
    """Does one program's share of a GEMM that is not grouped. `program` counts from that GEMM's first."""
    w_program = program - tl.cdiv(gemm.geometry.m, BLOCK)
    first_m = tl.where(w_program < 0, program * BLOCK, 0)
    first_n = tl.maximum(w_program, 0) * SCAN_N
    _scan_and_repair(gemm, w_program < 0, first_m, first_n, GATED, False, BLOCK, SCAN_N)


@triton.jit
def _scan_and_repair(
    gemm: Gemm,
    scans_x: tl.tensor,
    first_m: tl.tensor,
    first_n: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    BLOCK: tl.constexpr,
    SCAN_N: tl.constexpr,
) -> None:
    geometry = gemm.geometry

    # Scan. A row of x affects a whole row of `out`, and a row of the weights affects a whole column.
    if scans_x:
        needs_repair = _has_negative_scale(gemm.x, clamped_range(first_m, BLOCK, geometry.m), geometry.k)
        needs_repair |= _global_scales_leave_range(gemm)
        end_m = first_m + BLOCK
        end_n = geometry.n
    else:
        scanned = clamped_range(first_n, SCAN_N, geometry.n)
        needs_repair = _has_negative_scale(gemm.gate.weights, scanned, geometry.k)
        if GATED:
            needs_repair |= _has_negative_scale(gemm.up.weights, scanned, geometry.k)
        end_m = geometry.m
        end_n = tl.minimum(first_n + SCAN_N, geometry.n)

    # Recompute those outputs, in tiles of BLOCK x BLOCK. Two programs may both write one, with equal values.
    if needs_repair:
        for m in range(first_m, end_m, BLOCK):
            for n in range(first_n, end_n, BLOCK):
                offs_m = clamped_range(m, BLOCK, geometry.m)
                offs_n = clamped_range(n, BLOCK, geometry.n)
                acc = _recompute(gemm.x, offs_m, gemm.gate.weights, offs_n, geometry.k)
                up_acc = _recompute(gemm.x, offs_m, gemm.up.weights, offs_n, geometry.k) if GATED else acc
                epilogue(gemm, m, n, acc, up_acc, GATED, GROUPED, False)


@triton.jit
def _global_scales_leave_range(gemm: Gemm) -> tl.tensor:
    """Only row 0 is checked, because cuBLAS is given only operands that have a single global scale."""
    x_scale = load_global_scales(gemm.x, 0)
    w_scale = load_global_scales(gemm.gate.weights, 0)
    product = tl.abs(x_scale * w_scale)
    return (x_scale != 0) & (w_scale != 0) & ((product < 2.0**-126) | (product > 2.0**127))


@triton.jit
def _has_negative_scale(q: Operand, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    WORDS_PER_ROW: tl.constexpr = _SCAN_WORDS // rows.shape[0]
    seen = tl.zeros((_SCAN_WORDS,), tl.int32)
    for first in range(0, k // 64, WORDS_PER_ROW):
        blocks = 4 * clamped_range(first, WORDS_PER_ROW, k // 64)
        word_ptrs = byte_pointers(q.scales, q.layout.scales, rows, blocks)
        seen |= tl.load(word_ptrs.reshape(seen.shape).to(tl.pointer_type(tl.int32)))
    # The mask is 0x80808080, which selects the signs of a word's four scales.
    return tl.max((seen & -0x7F7F7F80 != 0).to(tl.int32)) != 0


@triton.jit
def _recompute(x: Operand, offs_m: tl.tensor, w: Operand, offs_n: tl.tensor, k: tl.tensor) -> tl.tensor:
    acc = tl.zeros((offs_m.shape[0], offs_n.shape[0]), tl.float32)
    for step in range(tl.cdiv(k, _BLOCK_K)):
        x_scales = load_scales(x, offs_m, step, k, NVFP4, _BLOCK_K)
        w_scales = load_scales(w, offs_n, step, k, NVFP4, _BLOCK_K)
        x_codes = load_codes(x, offs_m, step, k, _BLOCK_K)
        w_codes = load_codes(w, offs_n, step, k, _BLOCK_K)
        acc = decoded_dot(x_codes, x_scales, w_codes, w_scales, acc, NVFP4)
    return acc
