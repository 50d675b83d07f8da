// Turns a lane's codes and scales into operand A of mma, for activations that are in their natural order.
#pragma once
#include "mma_gemm/layout.cuh"

// Operand A of two mma, which take a lane's first and last four of eight columns.
struct Fragments {
  u32 pairs[2][4];
};

// Decodes one word of each half's row, unscaled, in 28 instructions.
//
// The cheapest decoding pairs each code with the one that lies 16 bits above it. So the 16 codes are first transposed,
// which puts the even columns in the low half of a word and the odd ones in the high half.
DEVICE Fragments decode_rows(u32 first, u32 second) {
  Fragments a;
  if constexpr (converts_in_hardware(KIND)) {
    u32 rows[2][4];
    e2m1_to_float16_pairs(first, rows[0]);
    e2m1_to_float16_pairs(second, rows[1]);
    UNROLL for (int i = 0; i < 8; i++) a.pairs[i / 4][i % 4] = rows[i % 2][i / 2];
  } else {
    const u32 even = select_bits(0x0F0F0F0Fu, first, second << 4);
    const u32 odd = select_bits(0x0F0F0F0Fu, first >> 4, second);
    raw_pairs_interleaved<KIND>(__byte_perm(even, odd, 0x5410), a.pairs[0]);
    raw_pairs_interleaved<KIND>(__byte_perm(even, odd, 0x7632), a.pairs[1]);
  }
  return a;
}

// A lane's two scales in one row tile and step. common/scale_window.cuh explains the windows of float16.
class BlockScales {
 public:
  // `window_bases` has a byte for each half.
  DEVICE void set(const u32 (&bytes)[2], u32 window_bases) {
    if constexpr (FORMAT == NVFP4) {
      factors[0] = nvfp4_multipliers<KIND>(bytes[0] + (bytes[1] << 8));
    } else if constexpr (WINDOWS) {
      UNROLL for (int half = 0; half < 2; half++) {
        factors[half] = multiplier_and_excess<KIND>(bytes[half], window_bases >> 8 * half & 0xFF);
      }
    } else {
      // An E8M0 byte is the exponent of a bfloat16, except that 0 must become a subnormal, and 255 NaN. Adding the
      // scale times zero turns that infinity into NaN.
      const u32 exponents = (bytes[0] << 7) + (bytes[1] << 23);
      asm("max.bf16x2 %0, %1, %2; fma.rn.bf16x2 %0, %0, %3, %0;"
          : "=&r"(factors[0]) : "r"(exponents), "r"(0x00400040u /* 2^-127 */), "r"(0u));
    }
  }

  DEVICE Fragments apply(Fragments a) const {
    UNROLL for (int i = 0; i < 8; i++) {
      u32& pair = a.pairs[i / 4][i % 4];
      if constexpr (WINDOWS) {
        pair = apply_excess<KIND>(multiply_broadcast<KIND>(pair, factors[i % 2], 0), factors[i % 2]);
      } else {
        // No single multiplier spans all of MXFP4's scales. A second main loop for the usual ones would spill.
        if (FORMAT == MXFP4) pair = multiply_pairs<KIND>(pair, 0x7C007C00u /* 2^126 / residual_scale */);
        pair = multiply_broadcast<KIND>(pair, factors[0], i % 2);
      }
    }
    return a;
  }

 private:
  u32 factors[2];  // With windows, each half has a pair. Otherwise the first has both halves' factors.
};
