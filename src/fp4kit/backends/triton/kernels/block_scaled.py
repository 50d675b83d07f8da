"""The one call that needs block-scaled tensor cores, and the order of their scales."""

import triton
import triton.language as tl

from .decode import decoded_dot
from .operands import NVFP4


@triton.jit
def block_scaled_dot(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    sums: tl.tensor,
    FORMAT: tl.constexpr,
    REHEARSAL: tl.constexpr,
) -> tl.tensor:
    """`sums + a b^T`. The hardware's E4M3 scales have no sign; see signs.py."""
    if FORMAT != NVFP4:
        sums = tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1", sums)
    elif REHEARSAL:  # Triton cannot emulate NVFP4
        a_bytes, b_bytes = a_scales.to(tl.uint8, bitcast=True), b_scales.to(tl.uint8, bitcast=True)
        sums = decoded_dot(a, a_bytes & 0x7F, b, b_bytes & 0x7F, sums, FORMAT)
    else:
        a_e4m3, b_e4m3 = a_scales.to(tl.float8e4nv, bitcast=True), b_scales.to(tl.float8e4nv, bitcast=True)
        sums = tl.dot_scaled(a, a_e4m3, "e2m1", b.T, b_e4m3, "e2m1", sums)
    return sums


@triton.jit
def scales_of_tiles(tiles: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """From cuBLAS's tiles of 512 bytes, which are what tensor memory takes, to [rows, blocks]."""
    return tiles.reshape(DOWN, ACROSS, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128 * DOWN, 4 * ACROSS)
