"""From float32 [rows, blocks, block] to FP4 codes and scale bytes, with the bytes of the reference."""

import triton
import triton.language as tl

from .decode import scale_values
from .operands import NVFP4

_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """They sort like the magnitudes, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def is_finite(bits: tl.tensor) -> tl.tensor:
    return bits < _INFINITY_BITS


@triton.jit
def quantize_mxfp4(blocks: tl.tensor, rule_carry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    amax = tl.max(magnitude_bits(blocks), 2)
    valid = is_finite(amax)
    exponents = (tl.where(valid, amax, 0) + rule_carry) >> 23
    scales = tl.maximum(exponents, 2) - 2  # the largest code has exponent 2
    inverses = ((254 - scales) << 23).to(tl.float32, bitcast=True)
    codes = _packed_codes(blocks, tl.abs(blocks) * inverses[:, :, None], valid)
    return codes, tl.where(valid, scales, 0xFF).to(tl.uint8)


@triton.jit
def quantize_nvfp4(blocks: tl.tensor, global_scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`global_scales` are [rows, 1]."""
    amax = tl.max(magnitude_bits(blocks), 2)
    usable = (global_scales > 0) & is_finite(magnitude_bits(global_scales))
    valid = is_finite(amax) & ((amax == 0) | usable)
    ratios = tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0 * global_scales)
    scales = tl.where(amax == 0, 0x38, _e4m3_bytes(tl.minimum(tl.maximum(ratios, 2.0**-9), 448.0)))
    divisors = scale_values(scales, NVFP4) * global_scales
    codes = _packed_codes(blocks, tl.div_rn(tl.abs(blocks), divisors[:, :, None]), valid)
    return codes, tl.where(valid, scales, 0x7F).to(tl.uint8)


@triton.jit
def _e4m3_bytes(values: tl.tensor) -> tl.tensor:
    """Of positive values in E4M3's range, with ties to even."""
    bits = values.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (values + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # that sum's last bit is worth 2^-9
    return tl.where(values < 2.0**-6, subnormal, normal)


@triton.jit
def _packed_codes(blocks: tl.tensor, sizes: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """`sizes` are the magnitudes over their scales. Ties go to the even code, and NaN to zero."""
    codes = blocks.to(tl.int32, bitcast=True) >> 28 & 8
    codes += (sizes > 0.25).to(tl.int32) + (sizes >= 0.75) + (sizes > 1.25) + (sizes >= 1.75)
    codes += (sizes > 2.5).to(tl.int32) + (sizes >= 3.5) + (sizes > 5.0)
    codes = tl.where(valid[:, :, None], codes, 0)
    low, high = codes.reshape(codes.shape[0], codes.shape[1] * codes.shape[2] // 2, 2).split()
    return (low | high << 4).to(tl.uint8)
