"""The MMA of block-scaled FP4 tensor cores, and the swizzle of their scales."""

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
    acc: tl.tensor,
    FORMAT: tl.constexpr,
    REHEARSAL: tl.constexpr,
) -> tl.tensor:
    """Returns `acc + a b^T` for two FP4 tiles. The hardware ignores an NVFP4 scale's sign (see signs.py).

    REHEARSAL means that the kernel is being tested on a GPU without FP4 tensor cores (docs/hardware.md).
    """
    if FORMAT != NVFP4:
        acc = tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1", acc)
    elif REHEARSAL:
        # Triton emulates only MXFP4, so this branch emulates NVFP4, and drops the signs as the hardware does.
        a_bytes = a_scales.to(tl.uint8, bitcast=True)
        b_bytes = b_scales.to(tl.uint8, bitcast=True)
        acc = decoded_dot(a, a_bytes & 0x7F, b, b_bytes & 0x7F, acc, FORMAT)
    else:
        a_e4m3 = a_scales.to(tl.float8e4nv, bitcast=True)
        b_e4m3 = b_scales.to(tl.float8e4nv, bitcast=True)
        acc = tl.dot_scaled(a, a_e4m3, "e2m1", b.T, b_e4m3, "e2m1", acc)
    return acc


@triton.jit
def unswizzle_scales(tiles: tl.tensor, ROW_TILES: tl.constexpr, K_TILES: tl.constexpr) -> tl.tensor:
    """Turns cuBLAS's scale tiles, each of 128 rows by 4 blocks in 512 bytes, into [rows, blocks].

    Tensor memory takes exactly such tiles. Triton recognizes this permutation, and copies them unchanged.
    """
    digits = tiles.reshape(ROW_TILES, K_TILES, 32, 4, 4)
    return digits.permute(0, 3, 2, 1, 4).reshape(128 * ROW_TILES, 4 * K_TILES)
