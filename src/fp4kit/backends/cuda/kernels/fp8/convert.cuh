// Converts MXFP4 to the operands of FP8 tensor cores. Both x and the weights are converted in this way. It is exact
// unless a row's scales span more than MAX_FP8_SHIFT binades, and fp8_fallback.cu computes such rows' outputs again.
//
// Each block's scale is folded into its codes, relative to the largest scale of the row:
//
//   max scale  The row's largest scale byte.
//   shift      How far a block's own scale byte lies below the max scale.
//   FP8 value  code * 2^(13 - shift), which is a normal E5M2 number for every shift up to MAX_FP8_SHIFT.
//   row scale  2^(max scale - 127) times the row's global scale. Here, a token counts as a row of x.
//
// An output is then its accumulator times FP8_ACC_SCALE, the token's row scale and the weight row's row scale.
#pragma once
#include "common/decode.cuh"

constexpr u32 MAX_FP8_SHIFT = 26;
constexpr float FP8_ACC_SCALE = 0x1p-26f;  // undoes the 2^13 of both operands

// Returns the E5M2 bytes of the eight magnitudes of a code. Each step of the shift lowers every nonzero byte's
// exponent.
DEVICE uint2 fp8_table(u32 shift) { return {0x72706C00u - shift * 0x04040400u, 0x7A787674u - shift * 0x04040404u}; }

// Looks up the four magnitudes in the low half of `magnitudes`, and gives each byte the top bit of that byte of
// `signs`.
DEVICE u32 look_up_four(uint2 table, u32 magnitudes, u32 signs) {
  return prmt(table.x, table.y, magnitudes) | (signs & 0x80808080u);
}

// Converts eight codes to eight E5M2 bytes, in order.
DEVICE uint2 fp8_from_codes(u32 codes, uint2 table) {
  const u32 magnitudes = codes & 0x77777777u;
  // The sign of an odd code is already the top bit of a byte. This brings the signs of the even codes there too.
  const u32 even = codes << 4;
  return {look_up_four(table, magnitudes, __byte_perm(even, codes, 0x5140)),
          look_up_four(table, magnitudes >> 16, __byte_perm(even, codes, 0x7362))};
}
