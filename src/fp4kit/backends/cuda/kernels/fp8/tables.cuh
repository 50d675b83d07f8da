// Converts weights to FP8 in registers. Each block has a "table" with the FP8 bytes of a code's eight magnitudes, times
// the block's scale, and `prmt` looks four codes up in it at once.
//
// Block scales count relative to their row's "base" (scales.cuh). The scale producer turns each into a few bytes, which
// take the place of a multiplier in the stage, and from which a consumer gets the table in one instruction:
//
//            the row's base is                           the stage holds             the table comes from
//   MXFP4    its largest scale byte                      the table's upper half      a multiply-add
//   NVFP4    the high byte of a float16 power of two     an offset                   shared memory, at that offset
#pragma once
#include "fp8/scales.cuh"

// An MXFP4 value becomes code * 2^(13 - shift), where the shift is how far its scale byte lies below the base. That is
// a normal E5M2 number for every shift up to this one.
constexpr u32 MAX_FP8_SHIFT = 26;
constexpr float MXFP4_TO_FP8 = 0x1p13f;

// An MXFP4 block with a nonzero code makes its row or token lossy if its scale byte is below this.
DEVICE u32 lowest_safe_byte(u32 base, float global_scale) {
  const bool none_is_safe = underflows(scale_value(MXFP4, base) * global_scale, global_scale);
  return none_is_safe ? 256 : max(base, MAX_FP8_SHIFT) - MAX_FP8_SHIFT;
}

// Each step of the shift lowers the exponent of every byte.
DEVICE u32 mxfp4_upper_table(u32 byte, u32 base) { return 0x7A787674u - min(base - byte, MAX_FP8_SHIFT) * 0x04040404u; }

// The magnitudes 0.5, 1 and 1.5 lie at fixed distances below 2, 3 and 4.
DEVICE uint2 mxfp4_table(u32 upper) { return {(upper << 8) - 0x06060800u, upper}; }

// An NVFP4 scale times its row's factor is a float16 with three bits of mantissa. So its top nine bits say all, and
// there is a table for each value of them.
constexpr int NVFP4_TABLES = 512;

DEVICE u32 nvfp4_table_offsets(u32 two_bytes, u32 base) {
  return multiply_pairs<FLOAT16>(e4m3_pair_to_float16(two_bytes), base * 0x01000100u) >> 4 & 0x0FF80FF8u;
}

// The CTA's first `threads` threads call this. The CTA must synchronize before it reads the tables.
DEVICE void fill_nvfp4_tables(uint2* tables, int threads) {
  for (u32 i = threadIdx.x; i < NVFP4_TABLES; i += threads) {
    const float scale = widen_pair(FLOAT16, i << 7).x;
    tables[i] = {round_to_four_e4m3(0.f, 0.5f * scale, scale, 1.5f * scale),
                 round_to_four_e4m3(2.f * scale, 3.f * scale, 4.f * scale, 6.f * scale)};
  }
}

// Looks up the four magnitudes in the low half of `magnitudes`, and flips each byte's sign by the top bit of that byte
// of `signs`.
DEVICE u32 look_up_four(uint2 table, u32 magnitudes, u32 signs) {
  return prmt(table.x, table.y, magnitudes) ^ (signs & 0x80808080u);
}

// Converts eight codes to eight FP8 bytes, in order.
DEVICE uint2 fp8_from_codes(u32 codes, uint2 table) {
  const u32 magnitudes = codes & 0x77777777u;
  // The sign of an odd code is already the top bit of a byte. This brings the signs of the even codes there too.
  const u32 even = codes << 4;
  return {look_up_four(table, magnitudes, __byte_perm(even, codes, 0x5140)),
          look_up_four(table, magnitudes >> 16, __byte_perm(even, codes, 0x7362))};
}
