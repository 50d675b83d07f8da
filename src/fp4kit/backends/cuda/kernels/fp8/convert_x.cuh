// Converts tokens to FP8, and finds their scales (scales.cuh).
//
// A token is padded with zeros to a multiple of 128 columns. Each 128 are reordered to match the weights, of which
// lane t of a quad decodes 32 in a row (gemm/weight_decoder.cuh):
//
//     column    32 t + 8 w + 4 h + j      Lane t decodes it, from its word w, as byte j of register h.
//     position  32 w + 16 h + 4 t + j     Instruction w expects it there.
//
// A token has from 16 threads to a whole CTA, and each holds VECTORS vectors of 8 values in registers. So a token is
// read only once, unless it is too long for that and takes several passes.
#pragma once
#include "common/pdl.cuh"
#include "fp8/tables.cuh"

// Mirrors structs.Fp8Tokens.
struct Fp8Tokens {
  Strided values;
  Strided offsets;       // those of a grouped GEMM, whose tokens past the last one are left out
  Divisor batch_tokens;  // in one batch entry
  Divisor threads;       // for one token: a power of two up to 32, or else a multiple of 32
  u32 count;             // in all batch entries
  u32 passes;
};

// What decides a token's scale. Two of these combine by taking the larger of each field.
struct Range {
  u32 largest;   // the bits of the largest magnitude, or else the largest scale byte. NaN is the largest of either.
  u32 smallest;  // the complement of the smallest scale byte that has a nonzero code

  DEVICE void add(const Range& other) {
    largest = max(largest, other.largest);
    if (KIND == E5M2) smallest = max(smallest, other.smallest);
  }
};

// Eight values of a token. They are loaded and converted in separate calls, so that a thread's loads overlap.
class Vector {
 public:
  // Past the token's end, the values are zeros. x is read only once, so it leaves L2 to the converted tokens.
  DEVICE void load(const Operand& x, u32 batch, u32 token, u32 column, u32 k) {
    *this = {};
    if (column >= k) return;
    if constexpr (X_KIND == MXFP4) {
      load_codes(x, batch, token, column, block.codes.words);
      block.scale = *scale_address(x, batch, token, column / 32);
    } else if constexpr (ALIGNED) {
      const u8* const from = x.values.at(batch, token) + decltype(floats)::SIZE * column;
      UNROLL for (int i = 0; i < decltype(floats)::WORDS; i += 4) {
        const uint4 bits = load_streaming(from + 4 * i, evict_first_policy());
        UNROLL for (int j = 0; j < 4; j++) floats.bits[i + j] = word(bits, j);
      }
    } else {
      load_bits<decltype(floats)::SIZE>(x, batch, token, column, floats.bits);
    }
  }

  // The whole warp must call this, because four lanes share a block of MXFP4.
  DEVICE void quantize_if_asked() {
    if constexpr (KIND == E5M2 && X_KIND != MXFP4) {
      float values[8];
      floats.widen(values);
      block = quantize_mxfp4(values, floats.amax(), EVEN_RULE_CARRY);
    }
  }

  DEVICE Range range() const {
    if (KIND == E4M3) return {__float_as_uint(floats.amax())};
    return {block.scale, block.codes.words[0] & 0x77777777u ? ~block.scale : 0};
  }

  // Only E4M3 uses `inverse_scale`.
  DEVICE uint2 to_fp8(const Range& token, float inverse_scale) const {
    if (KIND == E5M2) {
      return fp8_from_codes(block.codes.words[0], mxfp4_table(mxfp4_upper_table(block.scale, token.largest)));
    }
    float v[8];
    floats.widen(v);
    UNROLL for (float& value : v) value = __fmul_rn(value, inverse_scale);
    return {round_to_four_e4m3(v[0], v[1], v[2], v[3]), round_to_four_e4m3(v[4], v[5], v[6], v[7])};
  }

 private:
  Floats<X_KIND == MXFP4 ? BFLOAT16 : X_KIND, 8> floats;
  Quantized<8> block;
};

// Combines the ranges of a token's threads. The whole CTA must call this.
DEVICE Range range_of_token(Range range, const Divisor& threads) {
  if (threads.value <= 32) {
    for (u32 other = 1; other < threads.value; other *= 2) {
      range.add({__shfl_xor_sync(ALL_LANES, range.largest, other), __shfl_xor_sync(ALL_LANES, range.smallest, other)});
    }
    return range;
  }
  const auto range_of_warp = [](const Range& own) {
    return Range{__reduce_max_sync(ALL_LANES, own.largest), __reduce_max_sync(ALL_LANES, own.smallest)};
  };
  __shared__ Range warps[32];
  range = range_of_warp(range);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = range;
  __syncthreads();
  const u32 token_warps = threads.value / 32;
  return range_of_warp(warps[threadIdx.x / threads * token_warps + min(threadIdx.x % 32, token_warps - 1)]);
}

// reference/fp8.py defines the scale of a float token.
DEVICE float token_scale(const Range& range, float global_scale) {
  if constexpr (KIND == E4M3) {
    const float amax = __uint_as_float(range.largest);
    return is_finite_magnitude(amax) ? fmaxf(__fdiv_rn(amax, 448.f), 0x1p-126f) : NOT_A_NUMBER;
  } else {
    const bool loses_values = ~range.smallest < lowest_safe_byte(range.largest, global_scale);
    return checked_scale(scale_value(MXFP4, range.largest) * global_scale, MXFP4_TO_FP8, loses_values);
  }
}

// `cta` counts the CTAs that convert tokens.
DEVICE void convert_tokens(const LinearArgs& p, const Fp8Tokens& tokens, const Fp8Scales& scales, u32 cta) {
  // 1. Find this thread's token. The last tokens come first, since they are the likeliest to be in L2 still, and the
  // matmul then finds the first ones there. Spare threads get a K of 0, and so store nothing.
  const u32 from_end = cta * (blockDim.x / tokens.threads) + threadIdx.x / tokens.threads;
  const u32 index = tokens.count - 1 - min(from_end, tokens.count - 1);
  const u32 batch = index / tokens.batch_tokens;
  const u32 token = index % tokens.batch_tokens;
  const u32 thread = threadIdx.x % tokens.threads;
  const auto column_of = [&](int pass, int i) { return 8 * ((pass * VECTORS + i) * tokens.threads.value + thread); };
  pdl_wait();
  const u32 end = tokens.offsets.data ? reinterpret_cast<const u32*>(tokens.offsets.data)[p.batches - 1] : tokens.count;
  const u32 k = from_end < tokens.count && index < end ? p.k : 0;
  const u32 padded_k = (k + 127) & ~127;
  Vector held[VECTORS];
  const auto load_pass = [&](int pass) {
    UNROLL for (int i = 0; i < VECTORS; i++) held[i].load(p.x, batch, token, column_of(pass, i), k);
    UNROLL for (Vector& vector : held) vector.quantize_if_asked();
  };
  const float global_scale = X_KIND == MXFP4 ? load_global_scale(p.x, batch, token) : 1.f;

  // 2. Find the token's scale. The passes go backwards, so that the first one is still in registers for step 3.
  Range range = {};
  int pass = tokens.passes;
#pragma unroll 1
  do {
    load_pass(--pass);
    UNROLL for (const Vector& vector : held) range.add(vector.range());
  } while (pass > 0);
  range = range_of_token(range, tokens.threads);
  const float scale = token_scale(range, global_scale);
  if (thread == 0 && padded_k > 0) *scales.token(batch, token) = scale;

  // 3. Convert and store the values. Lanes t and t ^ 1 swap a register, so that each has 8 adjacent bytes to store.
  const float inverse_scale = __frcp_rn(scale);
  const u32 t = thread / 4 % 4;
  u8* const to = tokens.values.at(batch, token) + 32 * (thread % 4) + 16 * (t % 2) + 8 * (t / 2);
#pragma unroll 1
  while (true) {
    UNROLL for (int i = 0; i < VECTORS; i++) {
      const uint2 own = held[i].to_fp8(range, inverse_scale);
      const u32 other = __shfl_xor_sync(ALL_LANES, t % 2 ? own.x : own.y, 4);
      const u32 start = column_of(pass, i) & ~127;
      if (start < padded_k) {
        *reinterpret_cast<uint2*>(to + start) = t % 2 ? uint2{other, own.y} : uint2{own.x, other};
      }
    }
    if (++pass == tokens.passes) break;
    load_pass(pass);
  }
}
