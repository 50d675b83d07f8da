"""Quantizes float32 values to FP4 codes and scale bytes. The bytes are exactly those of the reference.

The input is [rows, blocks, values of a block]. The results are code bytes, [rows, columns / 2], and scale
bytes, [rows, blocks]. A block that holds an infinity or a NaN gets a NaN scale and zero codes.
"""

import triton
import triton.language as tl

from .decode import decode_scales
from .operands import NVFP4

_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Returns integers that sort like the magnitudes of `values`, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def is_finite(bits: tl.tensor) -> tl.tensor:
    return bits < _INFINITY_BITS


@triton.jit
def quantize_mxfp4(blocks: tl.tensor, rule_carry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rule rounds a block's scale up if adding `rule_carry` to its maximum's bits raises the exponent."""
    amax = tl.max(magnitude_bits(blocks), 2)
    valid = is_finite(amax)
    exponents = (tl.where(valid, amax, 0) + rule_carry) >> 23
    scales = tl.maximum(exponents, 2) - 2  # The largest code, 6, has the exponent 2.
    inverses = ((254 - scales) << 23).to(tl.float32, bitcast=True)
    codes = _encode_codes(blocks, tl.abs(blocks) * inverses[:, :, None], valid)
    return codes, tl.where(valid, scales, 0xFF).to(tl.uint8)


@triton.jit
def quantize_nvfp4(blocks: tl.tensor, global_scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`global_scales` are [rows, 1]. If one is not positive and finite, its row's non-zero blocks are NaN."""
    amax = tl.max(magnitude_bits(blocks), 2)
    usable = (global_scales > 0) & is_finite(magnitude_bits(global_scales))
    valid = is_finite(amax) & ((amax == 0) | usable)
    ratios = tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0 * global_scales)
    # A block of zeros gets the scale 1, whose byte is 0x38.
    scales = tl.where(amax == 0, 0x38, _encode_e4m3(tl.minimum(tl.maximum(ratios, 2.0**-9), 448.0)))
    divisors = decode_scales(scales, NVFP4) * global_scales
    codes = _encode_codes(blocks, tl.div_rn(tl.abs(blocks), divisors[:, :, None]), valid)
    return codes, tl.where(valid, scales, 0x7F).to(tl.uint8)


@triton.jit
def _encode_e4m3(values: tl.tensor) -> tl.tensor:
    """Rounds positive values in E4M3's range to its bytes, with ties to even."""
    bits = values.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # The last bit of 2^14 is worth 2^-9, which is E4M3's smallest subnormal, so the addition rounds.
    subnormal = (values + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    return tl.where(values < 2.0**-6, subnormal, normal)


@triton.jit
def _encode_codes(blocks: tl.tensor, quotients: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Returns packed codes. `quotients` are the magnitudes over their scales, and `blocks` give the signs."""
    codes = blocks.to(tl.int32, bitcast=True) >> 28 & 8
    # Count the midpoints below each quotient. `>` and `>=` alternate so that ties go to the even code.
    # A NaN quotient fails every comparison, and becomes zero.
    codes += (quotients > 0.25).to(tl.int32) + (quotients >= 0.75) + (quotients > 1.25) + (quotients >= 1.75)
    codes += (quotients > 2.5).to(tl.int32) + (quotients >= 3.5) + (quotients > 5.0)
    codes = tl.where(valid[:, :, None], codes, 0)
    low, high = codes.reshape(codes.shape[0], codes.shape[1] * codes.shape[2] // 2, 2).split()
    return (low | high << 4).to(tl.uint8)
