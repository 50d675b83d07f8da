// Turns FP4 codes and scale bytes into the 16-bit operands of tensor cores, exactly.
//
// Put a code's sign on the sign bit of a 16-bit float, and its three other bits on the lowest two exponent bits and the
// top mantissa bit:
//
//     E2M1 code  s e e m
//     bfloat16   s 0 0 0 0 0 0 e e m 0 0 0 0 0 0    = the code's value * 2^-126
//     float16    s 0 0 0 e e m 0 0 0 0 0 0 0 0 0    = the code's value * 2^-14
//
// This holds for the subnormal code 0.5 too, because it lands on a subnormal. A "raw pair" is two such floats. A
// block's "multiplier" is its scale times a power of two, as a 16-bit float. One multiplication by it applies the scale
// and undoes most of the raw pair's factor. A multiplier that undid all of it would overflow, so the epilogue applies
// the rest, which is `residual_scale`.
//
// Blackwell converts two codes to a float16 pair in one instruction. Those pairs hold the true values, in order, so
// NVFP4's multipliers are then the scales themselves. Blackwell has no such instruction for bfloat16.
#pragma once
#include "common/pairs.cuh"

__device__ constexpr bool converts_in_hardware(Kind kind) { return CONVERTS_E2M1 && kind == FLOAT16; }

// These are the bits of a raw pair that come from its codes.
template <Kind TYPE>
constexpr u32 RAW_PAIR_MASK = TYPE == BFLOAT16 ? 0x81C081C0u : 0x8E008E00u;

// Returns the bits of `ones` where `mask` is set, and those of `zeros` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(ones), "r"(zeros), "r"(mask));
  return bits;
}

// This is `__byte_perm` without the instruction that it spends on masking a selector that is not a constant.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// With this selector, `__byte_perm(word, 0, selector)` returns one byte of the word, with zeros above it.
DEVICE u32 byte_selector(int index) { return 0x4440u + index; }

// Decodes eight codes to four raw pairs in 11 instructions. Pair i holds elements i and i + 4, an order that we call
// "interleaved". This is the cheapest decoding. It suits kernels that can reorder the activations to match, because a
// dot product ignores the order of K. gemv needs only this order within each 8 columns. gemm also moves the pairs about
// within each 64 columns (gemm/interleave_x.cuh).
template <Kind TYPE>
DEVICE void raw_pairs_interleaved(u32 codes, u32 (&pairs)[4]) {
  // One selection moves the signs away from the magnitudes for two pairs at once. The two then lie one shift apart.
  if constexpr (TYPE == BFLOAT16) {
    pairs[1] = select_bits(0x88008800u, codes << 8, codes << 2);
    pairs[0] = pairs[1] << 4;
    pairs[3] = select_bits(0x88008800u, codes, codes >> 6);
    pairs[2] = pairs[3] << 4;
  } else {
    pairs[2] = select_bits(0x80808080u, codes << 4, codes << 1);
    pairs[0] = pairs[2] << 8;
    pairs[3] = select_bits(0x80808080u, codes, codes >> 3);
    pairs[1] = pairs[3] << 8;
  }
  UNROLL for (u32& pair : pairs) pair &= RAW_PAIR_MASK<TYPE>;
}

// Reorders eight consecutive 16-bit values into the order in which `decode_pairs` returns codes.
template <Kind TYPE>
DEVICE uint4 interleave_like_codes(const uint4& v) {
  if constexpr (converts_in_hardware(TYPE)) return v;
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632), __byte_perm(v.y, v.w, 0x5410),
          __byte_perm(v.y, v.w, 0x7632)};
}

// Returns the selector with which `raw_pairs_in_order` decodes the given byte of its words.
template <Kind TYPE>
DEVICE u32 in_order_selector(int byte) {
  return TYPE == BFLOAT16 ? byte_selector(byte) : 0x4040u + 0x1111u * byte;
}

// The multiplication places both magnitudes, and the added run of ones carries the second sign from bit 25 to bit 31.
// The shift places the first sign. Every other bit that they set lies outside the mask.
DEVICE u32 byte_to_raw_bfloat16_pair(u32 byte) {
  return ((byte * 0x00040040u + 0x7E000000u) | byte << 12) & RAW_PAIR_MASK<BFLOAT16>;
}

// Picks the same byte of two words, and decodes the two codes of each to a raw pair, in order. It takes 8 instructions.
template <Kind TYPE>
DEVICE uint2 raw_pairs_in_order(u32 first, u32 second, u32 selector) {
  if constexpr (TYPE == BFLOAT16) {
    return {byte_to_raw_bfloat16_pair(prmt(first, 0, selector)), byte_to_raw_bfloat16_pair(prmt(second, 0, selector))};
  } else {
    // Copy both bytes twice, bring each of the four codes to the top of a byte, and then move its magnitude down.
    const u32 bytes = prmt(first, second, selector);
    const u32 codes = select_bits(0x0000FFFFu, bytes << 4, bytes);
    const u32 spread = select_bits(0x80808080u, codes, codes >> 3);
    return {spread << 8 & RAW_PAIR_MASK<TYPE>, spread & RAW_PAIR_MASK<TYPE>};
  }
}

// Converts eight codes to their true values with Blackwell's instruction. A rehearsal emulates it.
DEVICE void e2m1_to_float16_pairs(u32 codes, u32 (&pairs)[4]) {
#if __CUDA_ARCH__ >= 1000
  asm("{ .reg .b8 b<4>; mov.b32 {b0, b1, b2, b3}, %4; cvt.rn.f16x2.e2m1x2 %0, b0; cvt.rn.f16x2.e2m1x2 %1, b1;"
      "  cvt.rn.f16x2.e2m1x2 %2, b2; cvt.rn.f16x2.e2m1x2 %3, b3; }"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(codes));
#else
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 raw = raw_pairs_in_order<FLOAT16>(codes, 0, in_order_selector<FLOAT16>(i)).x;
    pairs[i] = multiply_pairs<FLOAT16>(raw, 0x74007400u /* 2^14 */);
  }
#endif
}

// Decodes eight codes to four pairs in the target's cheapest way.
template <Kind TYPE>
DEVICE void decode_pairs(u32 codes, u32 (&pairs)[4]) {
  if constexpr (converts_in_hardware(TYPE)) {
    e2m1_to_float16_pairs(codes, pairs);
  } else {
    raw_pairs_interleaved<TYPE>(codes, pairs);
  }
}

DEVICE u32 e4m3_pair_to_float16(u32 two_bytes) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(two_bytes)));
  return pair;
#else
  // The bits move as a code's do, which gives the value times 2^-8. The addition carries into the top exponent bit only
  // for E4M3's NaN, and so makes that a float16 NaN.
  const u32 spread = __byte_perm(two_bytes, 0, 0x1404);
  const u32 magnitudes = spread >> 1 & 0x3F803F80u;
  const u32 raw = (spread & 0x80008000u) | magnitudes | ((magnitudes + 0x00800080u) & 0x40004000u);
  return multiply_pairs<FLOAT16>(raw, 0x5C005C00u /* 2^8 */);
#endif
}

// Returns the value of a scale byte: E4M3 for NVFP4, and E8M0 for MXFP4.
DEVICE float scale_value(Kind format, u32 byte) {
  if (format == NVFP4) return widen_pair(FLOAT16, e4m3_pair_to_float16(byte)).x;
  return __uint_as_float(byte == 0 ? 0x00400000u : byte == 0xFF ? 0x7FC00000u : byte << 23);
}

// Returns the value of one of a word's eight codes.
DEVICE float code_value(u32 codes, int index) {
  const u32 code = codes >> (4 * index);
  return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f;
}

// Decoded weights are too small by this factor. MXFP4 in float16 has a factor for each row instead (scale_window.cuh).
__device__ constexpr float residual_scale(Kind format, Kind kind) {
  if (format == MXFP4) return kind == BFLOAT16 ? 32.f : 1.f;
  return kind == BFLOAT16 ? 256.f : converts_in_hardware(kind) ? 1.f : 128.f;
}

// Turns two E4M3 scales into a pair of multipliers. Signs, subnormals and NaN all carry over.
template <Kind TYPE>
DEVICE u32 nvfp4_multipliers(u32 two_bytes) {
  if constexpr (TYPE == BFLOAT16 && __CUDA_ARCH__ < 890) {
    // Without a conversion instruction, the bits move as a code's do, which gives the value times 2^-120. The addition
    // carries into bit 11 only for E4M3's NaN, and the factor 15 then fills the rest of the exponent.
    const u32 raw = prmt(two_bytes, 0, 0x9180 /* sign-extends each byte */) << 4 & 0x87F087F0u;
    const u32 with_nan = raw + ((raw + 0x00100010u) & 0x08000800u) * 15;
    constexpr u32 FACTOR = 0x7B007B00u;  // 2^119
    return multiply_pairs<TYPE>(multiply_pairs<TYPE>(with_nan, FACTOR), FACTOR);
  }
  const u32 scales = e4m3_pair_to_float16(two_bytes);
  if constexpr (converts_in_hardware(TYPE)) {
    return scales;
  } else if constexpr (TYPE == FLOAT16) {
    return multiply_pairs<TYPE>(scales, 0x58005800u /* 2^7 */);
  } else {
    const float2 wide = widen_pair(FLOAT16, scales);
    return multiply_pairs<TYPE>(round_to_pair(TYPE, wide.x, wide.y), 0x7A807A80u /* 2^118 */);
  }
}
