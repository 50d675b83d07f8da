// From FP4 codes and scale bytes to the 16-bit operands of tensor cores, exactly.
//
// Put a code's sign on the sign bit of a 16-bit float, and its three other bits on the lowest two exponent
// bits and the top mantissa bit. The float is then the code's value times 2^-126 (bfloat16) or 2^-14
// (float16), because the subnormal code 0.5 lands on a subnormal too. We call these "tiny" pairs. One
// multiplication by the block's "multiplier" applies the scale and undoes most of that factor. A multiplier
// that undid all of it would overflow, so the epilogue undoes the rest: `weight_deficit`.
#pragma once
#include "common.cuh"

template <Kind KIND>
constexpr u32 TINY_BITS = KIND == BFLOAT16 ? 0x81C081C0u : 0x8E008E00u;

// `nibbles` has one code at bit SHIFT of each half, and zeros elsewhere.
template <Kind KIND, int SHIFT>
DEVICE u32 tiny_pair_from_nibbles(u32 nibbles) {
  // The product moves the codes into place. For bfloat16, it also makes a second copy that places the signs;
  // for float16, where the copies would overlap, the sum carries each sign up through a run of ones.
  if constexpr (KIND == BFLOAT16) return (nibbles * (0x1040u >> SHIFT)) & TINY_BITS<KIND>;
  else return (nibbles * (0x200u >> SHIFT) + 0x70007000u) & TINY_BITS<KIND>;
}

// Eight codes to the tiny pairs of elements (i, i + 4). The cheapest decoding, for kernels that can permute
// the tokens to match: a dot product ignores the order of K.
template <Kind KIND>
DEVICE void tiny_pairs_permuted(u32 codes, u32 (&pairs)[4]) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    const u32 shifted = codes >> (4 * i);
    pairs[i] = tiny_pair_from_nibbles<KIND, 0>(shifted & 0x000F000Fu);
    pairs[i + 1] = tiny_pair_from_nibbles<KIND, 4>(shifted & 0x00F000F0u);
  }
}

// Eight 16-bit values in order, to the order of `tiny_pairs_permuted`.
DEVICE uint4 permute_like_codes(const uint4& v) {
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632), __byte_perm(v.y, v.w, 0x5410),
          __byte_perm(v.y, v.w, 0x7632)};
}

// The two codes of one byte of `codes` to a tiny pair, in order. `selector` is `byte_selector(index)`.
DEVICE u32 byte_selector(int index) { return 0x4440u + index; }

template <Kind KIND>
DEVICE u32 tiny_pair_in_order(u32 codes, u32 selector) {
  u32 byte;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(byte) : "r"(codes), "r"(selector));
  if constexpr (KIND == BFLOAT16) {
    // One product places both magnitudes, and the run of ones carries the second sign from bit 25 to bit 31.
    // The shift places the first sign. What else they set lies outside the mask.
    return ((byte * 0x00040040u + 0x7E000000u) | byte << 12) & TINY_BITS<KIND>;
  } else {
    return tiny_pair_from_nibbles<KIND, 0>(byte * 0x1001u & 0x000F000Fu);
  }
}

DEVICE u32 e4m3_pair_to_float16(u32 two_bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(two_bytes)));
  return pair;
}

DEVICE float scale_value(Kind format, u32 byte) {
  if (format == NVFP4) return widen_pair(FLOAT16, e4m3_pair_to_float16(byte)).x;
  return __uint_as_float(byte == 0 ? 0x00400000u : byte == 0xFF ? 0x7FC00000u : byte << 23);
}

DEVICE float code_value(u32 codes, int index) {
  const u32 code = codes >> (4 * index);
  return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f;
}

// Decoded weights are this much too small. MXFP4 weights are always decoded to bfloat16.
__device__ constexpr float weight_deficit(Kind format, Kind kind) {
  return format == MXFP4 ? 32.f : kind == BFLOAT16 ? 256.f : 128.f;
}

// Two E4M3 scales to their two multipliers. Signs, subnormals and NaN all carry over.
template <Kind KIND>
DEVICE u32 nvfp4_multipliers(u32 two_bytes) {
  const u32 scales = e4m3_pair_to_float16(two_bytes);
  if constexpr (KIND == FLOAT16) {
    return multiply_pairs<KIND>(scales, 0x58005800u);  // 2^7
  } else {
    const float2 wide = widen_pair(FLOAT16, scales);
    return multiply_pairs<KIND>(round_to_pair(KIND, wide.x, wide.y), 0x7A807A80u);  // 2^118
  }
}

// An E8M0 scale's multiplier is 2^(byte - 6). It fits bfloat16 up to this byte, a scale of 64; and byte 0
// with code 0.5 gives 2^-133, the smallest subnormal.
constexpr u32 LARGEST_NARROW_E8M0 = 133;

DEVICE u32 narrow_mxfp4_multiplier(u32 byte) { return (byte + 121) << 7; }

// Any E8M0 scale's multiplier, as two factors to apply in turn.
DEVICE u32 mxfp4_multiplier_factors(u32 byte) {
  const u32 excess = byte == 0xFF ? 0x7FC0u : (max(byte, LARGEST_NARROW_E8M0) - 6) << 7;
  return narrow_mxfp4_multiplier(min(byte, LARGEST_NARROW_E8M0)) | excess << 16;
}

// Scales a tiny pair from the first or second 16 of 32 consecutive weights. `multipliers` holds NVFP4's two
// multipliers for them, or MXFP4's two factors.
template <Kind FORMAT, Kind KIND>
DEVICE u32 apply_multipliers(u32 tiny_pair, u32 multipliers, int sixteen) {
  static_assert(FORMAT == NVFP4 || KIND == BFLOAT16, "MXFP4's range exceeds float16's");
  if constexpr (FORMAT == NVFP4) return multiply_by_half<KIND>(tiny_pair, multipliers, sixteen);
  else return multiply_by_half<KIND>(multiply_by_half<KIND>(tiny_pair, multipliers, 0), multipliers, 1);
}
