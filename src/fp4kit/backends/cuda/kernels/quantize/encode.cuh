// Encodes blocks of float32 as FP4 codes and scale bytes. Every byte equals that of the reference implementation.
#pragma once
#include "common/decode.cuh"

template <int COUNT>
struct alignas(COUNT / 2) Codes {
  u32 words[COUNT / 8];
};

// The codes of COUNT values of one block, and the block's scale byte.
template <int COUNT>
struct Quantized {
  Codes<COUNT> codes;
  u32 scale;
};

// An MXFP4 scale rule is a constant that is added to the bits of the block's amax before its exponent is taken.
// This is the entry of the rule "even" in formats.MX_RULE_CARRY.
constexpr u32 EVEN_RULE_CARRY = 1u << 21;

DEVICE bool is_finite_magnitude(float magnitude) { return __float_as_uint(magnitude) < 0x7F800000u; }

template <int COUNT>
DEVICE float largest_magnitude(const float (&values)[COUNT]) {
  float largest = 0.f;
  UNROLL for (int i = 0; i < COUNT; i++) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(values[i])));
  return largest;
}

// The bits of COUNT elements of a float tensor, as `load_bits` gives them.
template <Kind TYPE, int COUNT>
struct Floats {
  static constexpr int SIZE = TYPE == FLOAT32 ? 4 : 2;
  static constexpr int WORDS = COUNT * SIZE / 4;
  u32 bits[WORDS];

  DEVICE void widen(float (&values)[COUNT]) const {
    UNROLL for (int i = 0; i < COUNT; i++) {
      if constexpr (TYPE == FLOAT32) {
        values[i] = __uint_as_float(bits[i]);
      } else {
        values[i] = i % 2 ? widen_pair(TYPE, bits[i / 2]).y : widen_pair(TYPE, bits[i / 2]).x;
      }
    }
  }

  // Returns what `largest_magnitude` would, but compares 16-bit values two at a time.
  DEVICE float amax() const {
    u32 most = bits[0];
    UNROLL for (int w = 1; w < WORDS; w++) most = larger_magnitudes<TYPE>(most, bits[w]);
    if constexpr (TYPE == FLOAT32) {
      return __uint_as_float(most & 0x7FFFFFFFu);
    } else {
      return widen_pair(TYPE, larger_magnitudes<TYPE>(most, __byte_perm(most, 0, 0x1032)) & 0x7FFFu).x;
    }
  }
};

// Returns the three-bit code that is nearest to a magnitude v. `half_minus(n)` must return v / 2 - n. NaN counts as
// zero.
//
// As a function of v, the code is the sum of three ramps: it rises by 4 from v = 0 to 2, by 2 from there to 4, and by 1
// from there to 6. At most one ramp is partly climbed, so the sum is rounded only once. Each ramp is a saturation,
// which is free, whereas a minimum would issue at half rate.
template <typename HalfMinus>
DEVICE u32 magnitude_code(HalfMinus half_minus) {
  // This is the smallest subnormal. Its multiples round to integers with ties to even, and those integers are their
  // bits.
  constexpr float UNIT = 0x1p-149f;
  const auto ramp = [&](float n) { return __saturatef(half_minus(n)); };
  return __float_as_uint(fmaf(ramp(2.f), UNIT, fmaf(ramp(1.f), 2 * UNIT, __fmul_rn(ramp(0.f), 4 * UNIT))));
}

// Rounds eight values to codes with Blackwell's instruction, which turns NaN into 6. A rehearsal emulates it.
DEVICE u32 floats_to_e2m1(const float (&v)[8]) {
  u32 packed = 0;
#if __CUDA_ARCH__ >= 1000
  asm("{ .reg .b8 b<4>; cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;"
      "  cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5; cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;"
      "  mov.b32 %0, {b0, b1, b2, b3}; }"
      : "=r"(packed) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
#else
  UNROLL for (int i = 0; i < 8; i++) {
    const u32 code = magnitude_code([&](float n) { return fmaf(fabsf(v[i]), 0.5f, -n); });
    packed |= (v[i] != v[i] ? 7 : code | __float_as_uint(v[i]) >> 31 << 3) << 4 * i;
  }
#endif
  return packed;
}

// `half_quotient_minus(magnitude, n)` must return magnitude / scale / 2 - n. NaN counts as zero.
template <int COUNT, typename HalfQuotientMinus>
DEVICE Codes<COUNT> round_to_codes(const float (&values)[COUNT], HalfQuotientMinus half_quotient_minus) {
  Codes<COUNT> codes;
  UNROLL for (int w = 0; w < COUNT / 8; w++) {
    u32 packed = 0;
    float quotients[8];
    UNROLL for (int i = 7; i >= 0; i--) {
      const float value = values[8 * w + i];
      const auto half_minus = [&](float n) { return half_quotient_minus(fabsf(value), n); };
      if constexpr (CONVERTS_E2M1) {
        quotients[i] = copysignf(2.f * fmaxf(half_minus(0.f), 0.f), value);
      } else {
        const u32 code = magnitude_code(half_minus);
        // The funnel shift appends the value's sign bit, and the multiplication makes room for the other three.
        packed = __funnelshift_l(__float_as_uint(value), packed, 1) * 8 + code;
      }
    }
    codes.words[w] = CONVERTS_E2M1 ? floats_to_e2m1(quotients) : packed;
  }
  return codes;
}

// `rule_carry` is the rule's entry in formats.MX_RULE_CARRY.
DEVICE u32 mxfp4_scale(float amax, u32 rule_carry) {
  return is_finite_magnitude(amax) ? max((__float_as_uint(amax) + rule_carry) >> 23, 2u) - 2 : 0xFF;
}

// `scale` may be any byte that `mxfp4_scale` returns, except NaN.
template <int COUNT>
DEVICE Codes<COUNT> mxfp4_codes(const float (&values)[COUNT], u32 scale) {
  const float half_inverse = 0.5f * __uint_as_float((254 - scale) << 23);
  return round_to_codes(values, [=](float magnitude, float n) { return fmaf(magnitude, half_inverse, -n); });
}

// With fewer than 32 values, neighbouring lanes share a block, and the whole warp must call.
template <int COUNT>
DEVICE float mxfp4_block_amax(float own_amax) {
  u32 amax = __float_as_uint(own_amax);
  UNROLL for (int other = 1; other < 32 / COUNT; other *= 2) amax = max(amax, __shfl_xor_sync(ALL_LANES, amax, other));
  return __uint_as_float(amax);
}

template <int COUNT>
DEVICE Quantized<COUNT> quantize_mxfp4(const float (&values)[COUNT], float own_amax, u32 rule_carry) {
  const u32 scale = mxfp4_scale(mxfp4_block_amax<COUNT>(own_amax), rule_carry);
  if (scale == 0xFF) return {{}, scale};
  return {mxfp4_codes(values, scale), scale};
}

template <int COUNT>
DEVICE Quantized<COUNT> quantize_mxfp4(const float (&values)[COUNT], u32 rule_carry) {
  return quantize_mxfp4(values, largest_magnitude(values), rule_carry);
}

// These are the instructions of `__frcp_rn`, without its detour for extreme exponents.
DEVICE float reciprocal(float value) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
  return fmaf(estimate, fmaf(-value, estimate, 1.f), estimate);
}

// Rounds a value of at least 2^-9 to E4M3, with ties to even, and saturates at 448.
DEVICE u16 round_to_e4m3(float value) {
#if __CUDA_ARCH__ >= 890
  u16 byte;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(byte) : "f"(value));
  return byte;
#else
  // E4M3's subnormals are multiples of 2^-9, and so is the last bit of a sum with 2^14.
  if (value < 0x1p-6f) return __float_as_uint(__fadd_rn(value, 0x1p14f)) & 0xF;
  const u32 bits = __float_as_uint(fminf(value, 448.f));
  return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
#endif
}

// Returns the scale byte that maps amax to the largest code, or NaN if the block cannot be represented.
DEVICE u32 nvfp4_scale(float amax, float global_scale) {
  const bool usable_global = global_scale > 0.f && is_finite_magnitude(global_scale);
  if (!is_finite_magnitude(amax) || (amax != 0.f && !usable_global)) return 0x7F;
  return round_to_e4m3(amax == 0.f ? 1.f : fmaxf(__fdiv_rn(amax, __fmul_rn(6.f, global_scale)), 0x1p-9f));
}

// `scale` may be any positive byte, except NaN.
DEVICE Codes<16> nvfp4_codes(const float (&block)[16], float amax, u32 scale, float global_scale) {
  // 1. Move an extreme divisor and its values away from overflow and underflow. The floor of 2^-90 stands in for a
  // divisor of zero, since it saturates every nonzero value too.
  float values[16];
  UNROLL for (int i = 0; i < 16; i++) values[i] = block[i];
  float divisor = __fmul_rn(scale_value(NVFP4, scale), global_scale);
  if (!(divisor > 0x1p-60f && fmaxf(divisor, amax) < 0x1p60f)) {
    const float shift = divisor < 1.f ? 0x1p64f : 0x1p-64f;
    divisor = fmaxf(divisor * shift, 0x1p-90f);
    UNROLL for (float& value : values) value = copysignf(fminf(fabsf(value) * shift, 8.f * divisor), value);
  }

  // 2. Divide by multiplying with a reciprocal in two parts, high + low. Ties between codes depend on the quotient's
  // last bit. For all 2^23 significands of the divisor, this product lies on the same side of each tie as the correctly
  // rounded quotient. The term with 2^-48 is needed for the significand whose bits are all ones.
  const float twice = 2.f * divisor;
  const float high = reciprocal(twice);
  const float low = fmaf(fmaf(-twice, high, 1.f), high, __fmul_rn(high, 0x1p-48f));
  const auto half_quotient_minus = [=](float magnitude, float n) {
    return fmaf(magnitude, high, __fmul_rn(magnitude, low)) - n;
  };
  return round_to_codes(values, half_quotient_minus);
}
