// Converts activations to the 16-bit values that tensor cores multiply. That is exact, unless the caller has asked to
// quantize them. Each eight values come out in the order of `decode_pairs`, so that they meet the right weights.
#pragma once
#include "common/operand.cuh"
#include "quantize/encode.cuh"

// How x becomes a 16-bit operand. Mirrors config.XSource.
enum XSource : int {
  COPY_BFLOAT16,
  COPY_FLOAT16,
  EXPAND_FP4,      // x is FP4. Its block scales apply here, and its global scale in the epilogue.
  QUANTIZE_MXFP4,  // x is a float tensor, which is quantized by the rule "even" and expanded again.
};

// Returns the type in which the tensor cores multiply. Blackwell decodes to float16 faster, so NVFP4 weights meet FP4
// activations in float16 there. MXFP4 activations would exceed its range, and linear.py declines them.
__device__ constexpr Kind mma_kind(XSource source, Kind weights) {
  return source == COPY_FLOAT16 || (CONVERTS_E2M1 && source == EXPAND_FP4 && weights == NVFP4) ? FLOAT16 : BFLOAT16;
}

// Expands up to 32 codes. `first_scale` applies to the first 16 of them, and `second_scale` to the others.
template <Kind TYPE, int WORDS>
DEVICE void expand_codes(const u32 (&codes)[WORDS], float first_scale, float second_scale, uint4 (&out)[WORDS]) {
  const u32 scales = round_to_pair(TYPE, first_scale, second_scale);
  UNROLL for (int w = 0; w < WORDS; w++) {
    u32 pairs[4];
    decode_pairs<TYPE>(codes[w], pairs);
    UNROLL for (u32& pair : pairs) {
      if constexpr (TYPE == BFLOAT16) pair = multiply_pairs<TYPE>(pair, 0x7E807E80u /* 2^126 */);
      pair = multiply_broadcast<TYPE>(pair, scales, w / 2);
    }
    out[w] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

template <int COUNT>
DEVICE void multiply_all(u32 (&pairs)[COUNT], u32 factor) {
  UNROLL for (u32& pair : pairs) pair = multiply_pairs<BFLOAT16>(pair, factor);
}

// Rounds bfloat16 pairs to the values that MXFP4 would give them. It never forms their codes, and so takes only three
// instructions a value. With fewer than 32 values, neighbouring lanes share a block, and the whole warp must call.
template <int COUNT>
DEVICE void round_pairs_to_mxfp4(u32 (&pairs)[COUNT]) {
  // 1. Find the block's largest magnitude, and from that its scale byte.
  u32 amax = pairs[0];
  UNROLL for (int i = 1; i < COUNT; i++) amax = larger_magnitudes<BFLOAT16>(amax, pairs[i]);
  amax = max(amax << 16 & 0x7FFF0000u, amax & 0x7FFF0000u);
  UNROLL for (int other = 1; other < 16 / COUNT; other *= 2) amax = max(amax, __shfl_xor_sync(ALL_LANES, amax, other));
  const u32 byte = max((amax + EVEN_RULE_CARRY) >> 23, 2u) - 2;

  // 2. Scale a huge block down, as step 3 would overflow on it. Blocks with Inf or NaN count as huge.
  const bool huge = byte > 224;
  if (huge) multiply_all(pairs, 0x2F802F80u /* 2^-32 */);

  // 3. Clamp each value to 6 times the scale. Then add and subtract 96 times its binade, or 96 times the scale if that
  // is more. The sum's last bit is worth one step between codes, so the addition rounds to a code, with ties to even.
  const u32 scale = max((huge ? byte - 32 : byte) << 7, 0x40u) * 0x10001u;
  const u32 limit = multiply_pairs<BFLOAT16>(scale, 0x40C040C0u /* 6 */);
  UNROLL for (u32& pair : pairs) {
    pair = clamp_magnitudes(pair, limit);
    asm("{ .reg .b32 binade; and.b32 binade, %0, 0x7F807F80; max.bf16x2 binade, binade, %1;"
        "  fma.rn.bf16x2 %0, binade, %2, %0; fma.rn.bf16x2 %0, binade, %3, %0; }"
        : "+r"(pair) : "r"(scale), "r"(0x42C042C0u /* 96 */), "r"(0xC2C0C2C0u /* -96 */));
  }

  // 4. Undo step 2. A block that was not finite becomes all NaN.
  if (huge) multiply_all(pairs, amax >= 0x7F800000u ? 0x7FFF7FFFu /* NaN */ : 0x4F804F80u /* 2^32 */);
}

// Returns whether x can be converted as pairs, without a detour through codes or float32.
template <XSource FROM>
DEVICE bool converts_as_pairs(const Operand& x) {
  return FROM == QUANTIZE_MXFP4 ? x.kind == BFLOAT16 : FROM != EXPAND_FP4;
}

template <XSource FROM, Kind TYPE, int WORDS>
DEVICE void convert_pairs(u32 (&pairs)[4 * WORDS], uint4 (&out)[WORDS]) {
  if constexpr (FROM == QUANTIZE_MXFP4) round_pairs_to_mxfp4(pairs);
  UNROLL for (int i = 0; i < WORDS; i++) {
    out[i] = interleave_like_codes<TYPE>({pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]});
  }
}

// Loads and converts columns k to k + 8 * WORDS of a token.
template <XSource FROM, Kind TYPE, int WORDS>
DEVICE void load_and_convert(const Operand& x, i64 batch, i64 token, i64 k, uint4 (&out)[WORDS]) {
  if (converts_as_pairs<FROM>(x)) {
    u32 pairs[4 * WORDS];
    load_bits<2>(x, batch, token, k, pairs);
    convert_pairs<FROM, TYPE>(pairs, out);
  } else if constexpr (FROM == EXPAND_FP4) {
    u32 codes[WORDS];
    load_codes(x, batch, token, k, codes);
    const float scale = load_scale(x, batch, token, k);
    expand_codes<TYPE>(codes, scale, WORDS > 2 ? load_scale(x, batch, token, k + 16) : scale, out);
  } else {
    float values[8 * WORDS];
    if (x.kind == FLOAT16) {
      load_values(x, FLOAT16, batch, token, k, values);
    } else {
      load_values(x, FLOAT32, batch, token, k, values);
    }
    const auto block = quantize_mxfp4(values, EVEN_RULE_CARRY);
    const float scale = scale_value(MXFP4, block.scale);
    expand_codes<TYPE>(block.codes.words, scale, scale, out);
  }
}
