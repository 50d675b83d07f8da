// From float32 blocks to FP4 codes and scale bytes, with the bytes of reference.py.
#pragma once
#include "decode.cuh"

template <int COUNT>
struct alignas(COUNT / 2) Codes {
  u32 words[COUNT / 8];
};

// COUNT values of one block, quantized.
template <int COUNT>
struct Quantized {
  Codes<COUNT> codes;
  u32 scale;
};

constexpr u32 EVEN_RULE_CARRY = 1u << 21;

DEVICE bool is_finite_magnitude(float magnitude) { return __float_as_uint(magnitude) < 0x7F800000u; }

template <int COUNT>
DEVICE float largest_magnitude(const float (&values)[COUNT]) {
  float largest = 0.f;
  UNROLL for (int i = 0; i < COUNT; i++) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(values[i])));
  return largest;
}

// `to_magnitude` maps a value to its magnitude over the scale, limited to about 6.
template <int COUNT, typename ToMagnitude>
DEVICE Codes<COUNT> round_to_codes(const float (&values)[COUNT], ToMagnitude to_magnitude) {
  constexpr float ROUNDER = 0x1p23f;  // a sum with it is rounded to an integer, ties to even
  constexpr u32 ROUNDER_BITS = 0x4B000000u;
  Codes<COUNT> codes;
  UNROLL for (int w = 0; w < COUNT / 8; w++) {
    u32 packed = 0;
    UNROLL for (int i = 7; i >= 0; i--) {
      const float value = values[8 * w + i], a = to_magnitude(value);
      // The code, as a function of the magnitude, is the lowest of three straight lines.
      const float code = fminf(fminf(fmaf(a, 2.f, ROUNDER), a + (ROUNDER + 2.f)), fmaf(a, 0.5f, ROUNDER + 4.f));
      packed = __funnelshift_l(__float_as_uint(value), packed, 1) * 8 + (__float_as_uint(code) - ROUNDER_BITS);
    }
    codes.words[w] = packed;
  }
  return codes;
}

// `rule_carry` is the rule's entry in formats.MX_RULE_CARRY. With fewer than 32 values, neighbouring lanes
// share a block, and the whole warp must call.
template <int COUNT>
DEVICE Quantized<COUNT> quantize_mxfp4(const float (&values)[COUNT], u32 rule_carry) {
  u32 amax = __float_as_uint(largest_magnitude(values));
  UNROLL for (int other = 1; other < 32 / COUNT; other *= 2) amax = max(amax, __shfl_xor_sync(~0u, amax, other));
  if (!is_finite_magnitude(__uint_as_float(amax))) return {{}, 0xFF};
  const u32 scale = max((amax + rule_carry) >> 23, 2u) - 2;
  const float inverse = __uint_as_float((254 - scale) << 23);
  return {round_to_codes(values, [=](float value) { return fminf(fabsf(value) * inverse, 6.f); }), scale};
}

DEVICE Quantized<16> quantize_nvfp4(const float (&values)[16], float global_scale) {
  const float amax = largest_magnitude(values);
  const bool usable_global = global_scale > 0.f && is_finite_magnitude(global_scale);
  if (!is_finite_magnitude(amax) || (amax != 0.f && !usable_global)) return {{}, 0x7F};

  const float ratio = amax == 0.f ? 1.f : fmaxf(__fdiv_rn(amax, __fmul_rn(6.f, global_scale)), 0x1p-9f);
  u16 scale;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(scale) : "f"(ratio));

  const float divisor = __fmul_rn(scale_value(NVFP4, scale), global_scale);
  if (divisor > 0x1p-60f && divisor < 0x1p60f) {
    // Ties depend on the quotient's last bit. Far from overflow and underflow, one correction by the exact
    // remainder makes a product with the reciprocal the correctly rounded quotient.
    const float inverse = __frcp_rn(divisor), limit = 6.f * divisor;
    const auto quotient = [=](float value) {
      const float dividend = fminf(fabsf(value), limit), estimate = __fmul_rn(dividend, inverse);
      return fmaf(fmaf(-estimate, divisor, dividend), inverse, estimate);
    };
    return {round_to_codes(values, quotient), scale};
  }
  const auto quotient = [=](float value) { return value == 0.f ? 0.f : fminf(__fdiv_rn(fabsf(value), divisor), 6.f); };
  return {round_to_codes(values, quotient), scale};
}
