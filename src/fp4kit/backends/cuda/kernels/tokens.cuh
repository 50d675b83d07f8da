// Turns tokens of any kind into the 16-bit values that tensor cores multiply, exactly.
#pragma once
#include "encode.cuh"
#include "operand.cuh"

// Mirrors config.TokenSource.
enum TokenSource : int {
  COPY_BFLOAT16,
  COPY_FLOAT16,
  // MXFP4 weights need bfloat16's range. A float16 token becomes two bfloat16 "parts", its upper 8 and lower
  // 3 significant bits, which the product treats as two tokens and the epilogue adds up.
  SPLIT_FLOAT16,
  EXPAND_FP4,      // to bfloat16, without the global scale
  QUANTIZE_MXFP4,  // by the rule "even", then expanded
};

__device__ constexpr Kind staged_kind(TokenSource source) { return source == COPY_FLOAT16 ? FLOAT16 : BFLOAT16; }
__device__ constexpr int parts_per_token(TokenSource source) { return source == SPLIT_FLOAT16 ? 2 : 1; }

// Up to 32 codes, and the scales of their first and second 16, to bfloat16.
template <int WORDS>
DEVICE void expand_codes(const u32 (&codes)[WORDS], float first_scale, float second_scale, u32 (&pairs)[4 * WORDS]) {
  const u32 scales = round_to_pair(BFLOAT16, first_scale, second_scale);
  UNROLL for (int i = 0; i < 4 * WORDS; i++) {
    const u32 tiny = tiny_pair_in_order<BFLOAT16>(codes[i / 4], byte_selector(i % 4));
    pairs[i] = multiply_by_half<BFLOAT16>(multiply_pairs<BFLOAT16>(tiny, 0x7E807E80u /* 2^126 */), scales, i / 8);
  }
}

DEVICE float bfloat16_part(float value, int part) {
  const float upper = __uint_as_float(__float_as_uint(value) & 0xFFFF0000u);
  return part == 0 ? upper : value == upper ? 0.f : value - upper;  // an infinity has no lower part
}

// Elements k to k + 8 * WORDS of the staged token `staged`, which is `token * parts_per_token + part`.
template <TokenSource SOURCE, int WORDS>
DEVICE void stage_values(const Operand& x, i64 batch, i64 staged, i64 k, uint4 (&out)[WORDS]) {
  u32 pairs[4 * WORDS];
  if constexpr (SOURCE == EXPAND_FP4) {
    u32 codes[WORDS];
    load_codes(x, batch, staged, k, codes);
    const float scale = load_scale(x, batch, staged, k);
    expand_codes(codes, scale, WORDS > 2 ? load_scale(x, batch, staged, k + 16) : scale, pairs);
  } else if constexpr (SOURCE == QUANTIZE_MXFP4) {
    __builtin_assume(!is_fp4(x.kind));
    float values[8 * WORDS];
    load_values(x, x.kind, batch, staged, k, values);
    const auto block = quantize_mxfp4(values, EVEN_RULE_CARRY);
    const float scale = scale_value(MXFP4, block.scale);
    expand_codes(block.codes.words, scale, scale, pairs);
  } else {
    load_bits<2>(x, batch, staged / parts_per_token(SOURCE), k, pairs);
    if constexpr (SOURCE == SPLIT_FLOAT16) {
      UNROLL for (int i = 0; i < 4 * WORDS; i++) {
        const float2 v = widen_pair(FLOAT16, pairs[i]);
        pairs[i] = round_to_pair(BFLOAT16, bfloat16_part(v.x, staged & 1), bfloat16_part(v.y, staged & 1));
      }
    }
  }
  UNROLL for (int i = 0; i < WORDS; i++) out[i] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
}
