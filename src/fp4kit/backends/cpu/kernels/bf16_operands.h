// Turns both operands of bf16_gemm.c into bfloat16, in which an FP4 code times its block scale is exact.
//
// Layout. One vector of bfloat16 holds a "K step" of 32 columns. Element j is column 4 * (j % 8) + j / 8, because the
// codes decode most quickly into that order. The weights stay row-major. The tokens are packed in "strips" of 16, in
// the VNNI layout: vector p of a K step holds elements 2p and 2p + 1 of all 16 tokens.
//
// Range. The BF16 instructions flush subnormal inputs and results to zero. A token's element of at least 2^-78 is a
// multiple of 2^-85, and a weight whose scale is at least 2^-40 is a multiple of 2^-41. Their products, and all sums of
// those, are then multiples of 2^-126, so none is subnormal. Any smaller operand but zero is replaced by NaN here,
// which makes bf16_recompute.h compute its outputs again. The main loop thus needs no check.
#pragma once
#include "decode.h"

#define K_STEP 32
#define STRIP_M 16

// So many rows and columns of weights are decoded together, which fits in L1. The columns must be a multiple of 256.
#define BF16_NR 32
#define BF16_KC 512

#define MIN_TOKEN_BITS ((127 - 78) << 7)
#define MIN_E8M0_BYTE (127 - 40)

typedef u16 Bf16s __attribute__((vector_size(2 * K_STEP)));

// The padding keeps the rows out of the same cache sets.
typedef u16 Bf16Weights[BF16_NR][BF16_KC + K_STEP];

#define EIGHT_ELEMENTS(f, i) FOUR_LANES(f, i), FOUR_LANES(f, i + 4)
#define EACH_ELEMENT(f) EIGHT_ELEMENTS(f, 0), EIGHT_ELEMENTS(f, 8), EIGHT_ELEMENTS(f, 16), EIGHT_ELEMENTS(f, 24)
#define COLUMN_OF(j) (4 * ((j) % 8) + (j) / 8)
#define NIBBLE_SHIFT(j) (COLUMN_OF(j) % 4 * 4)
#define NVFP4_TABLE_START(j) (COLUMN_OF(j) / 16 * 16)

INLINE Bf16s look_up(Bf16s table, Bf16s indices) {
  return (Bf16s)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

// This holds the 16 values of a block, for each format and each scale byte.
static __m256i block_values[2][256];

__attribute__((constructor)) static void fill_block_values(void) {
  const Floats codes = decode_codes((Words){EACH_LANE(LANE_ITSELF)}, 0);
  for (Kind format = NVFP4; format <= MXFP4; format++) {
    for (int byte = 0; byte < 256; byte++) {
      const Bytes bytes = (u8)byte + (Bytes){0};
      Ints values = (Ints)(codes * decode_scales(format, (const u8*)&bytes));
      // Zeros are kept, because quantizers give a block of zeros the smallest scale.
      if (format == MXFP4 && byte < MIN_E8M0_BYTE) values = blend(codes == 0, values, splat_int(NAN_BITS));
      store_vector((u8*)&block_values[format - NVFP4][byte], BFLOAT16, (Floats)values);
    }
  }
}

// Decodes 16 bytes of codes, which have two scales in NVFP4 and one in MXFP4.
INLINE Bf16s decode_k_step(Kind format, const u8* codes, const u8* scales) {
  const __m256i* values = block_values[format - NVFP4];
  const Bf16s nibbles = (Bf16s)_mm512_broadcast_i32x4(LOAD(__m128i, codes)) >> (Bf16s){EACH_ELEMENT(NIBBLE_SHIFT)};
  // The look-up reads five bits of each index. With the same values in both halves of the table, the fifth is harmless.
  if (format == MXFP4) return look_up((Bf16s)_mm512_broadcast_i64x4(values[scales[0]]), nibbles);
  const __m512i table = _mm512_inserti64x4(_mm512_castsi256_si512(values[scales[0]]), values[scales[1]], 1);
  return look_up((Bf16s)table, (nibbles & 15) | (Bf16s){EACH_ELEMENT(NVFP4_TABLE_START)});
}

// `format` must be a constant.
INLINE void decode_bf16_row(Kind format, u16* to, const Operand* w, i64 batch, i64 row, i64 first_k, int columns) {
  const int shift = block_shift(format);
  u8 gathered_codes[BF16_KC / 2], gathered_scales[BF16_KC / 16];

  // Find contiguous codes and scales, and prefetch those of the rows that are decoded next.
  const u8* codes = gathered_codes;
  const u8* scales = gathered_scales;
  const bool whole_steps = columns % K_STEP == 0;
  if (w->code_layout == PLAIN && w->values.column == 1 && whole_steps) {
    codes = element(&w->values, batch, row, 0) + first_k / 2;
    UNROLL for (int i = 0; i < BF16_KC / 2; i += 64) prefetch(codes + i, BF16_NR / PREFETCH_ROWS * w->values.row);
  } else {
    gather_codes(gathered_codes, w, batch, row, first_k / 2, columns / 2);
  }
  if (w->scale_layout == PLAIN && w->scales.column == 1 && whole_steps) {
    scales = element(&w->scales, batch, row, 0) + (first_k >> shift);
    prefetch(scales, BF16_NR / PREFETCH_ROWS * w->scales.row);
  } else {
    gather_scales(gathered_scales, w, batch, row, first_k >> shift, columns >> shift);
  }

  // A row of NVFP4 can end in the middle of a K step. A block of zeros then completes it.
  if (!whole_steps) {
    memset(gathered_codes + columns / 2, 0, 8);
    gathered_scales[columns >> shift] = 0;
  }

  const i64 steps = ceil_div(columns, K_STEP);
#pragma GCC unroll 4
  for (i64 step = 0; step < steps; step++) {
    STORE(to + step * K_STEP, decode_k_step(format, codes + step * (K_STEP / 2), scales + step * (K_STEP >> shift)));
  }
}

// Decodes up to BF16_KC columns of `rows` rows. The last row is repeated up to BF16_NR, for results that nobody stores.
NOINLINE void decode_bf16_weights(Bf16Weights to, const Operand* w, i64 batch, i64 first_row, i64 rows, i64 first_k,
                                  int columns) {
  UNROLL for (Kind constant_format = NVFP4; constant_format <= MXFP4; constant_format++) {
    if (w->kind != constant_format) continue;
    for (int r = 0; r < BF16_NR; r++) {
      decode_bf16_row(constant_format, to[r], w, batch, first_row + MIN(r, rows - 1), first_k, columns);
    }
  }
}

// Transposes a square of 32-bit elements.
INLINE void transpose(Words rows[LANES]) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Words next[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
      next[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
}

// Loads a K step of a token, with zeros after the first `count` columns.
INLINE Bf16s load_k_step(const u8* first, i64 stride, i64 count) {
  u8 gathered[sizeof(Bf16s)];
  if (count < K_STEP || stride != 2) {
    memset(gathered, 0, sizeof gathered);
    copy_elements(gathered, 2, first, stride, 2, MIN(count, K_STEP));
    first = gathered;
  }
  const Bf16s values = LOAD(Bf16s, first);
  // Subtracting one wraps zero around, so it is not tiny. The comparison gives all ones, which is a NaN.
  const Bf16s is_tiny = (Bf16s)((values & 0x7FFF) - 1 < MIN_TOKEN_BITS - 1);
  return look_up(values | is_tiny, (Bf16s){EACH_ELEMENT(COLUMN_OF)});
}

// Packs `columns` columns of `m` tokens as a strip. Zeros fill it to STRIP_M tokens, and to whole K steps.
INLINE void pack_strip(u16* to, const Strided* x, i64 batch, i64 first_m, i64 m, i64 first_k, int columns) {
  for (int k = 0; k < columns; k += K_STEP) {
    Words pairs[STRIP_M] = {0};
    for (int t = 0; t < m; t++) {
      pairs[t] = (Words)load_k_step(element(x, batch, first_m + t, first_k + k), x->column, columns - k);
    }
    transpose(pairs);
    UNROLL for (int p = 0; p < LANES; p++) STORE(to + k * STRIP_M + p * K_STEP, pairs[p]);
  }
}
