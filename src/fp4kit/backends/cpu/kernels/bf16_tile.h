// Computes one tile of the output for bf16_gemm.c.
//
//   for each projection
//     for each chunk of BF16_KC columns          the tile's tokens for it then stay in L2
//       for each BF16_NR rows of weights
//         decode them into L1
//         multiply them by two strips of tokens at a time
//   for each strip, and each BF16_NR rows
//     transpose the sums, compute again those that are not finite, and run the epilogue
#pragma once
#include "bf16_operands.h"
#include "bf16_recompute.h"
#include "epilogue.h"

// These are the sums of BF16_NR rows of weights and one strip. They are the transpose of the output.
typedef float StripSums[BF16_NR][STRIP_M];

// Each of these files defines the following:
//   begin_multiplying(), end_multiplying()       enclose a thread's calls of multiply_strips.
//   multiply_strips(strips, w, x, columns, acc)  adds the products of the weights and one or two consecutive strips to
//                                                acc. `strips` must be a constant, and `columns` whole K steps.
#ifdef AMX
#include "isa/amx.h"
#else
#include "isa/avx512_bf16.h"
#endif

INLINE i64 whole_k_steps(i64 columns) { return ceil_div(columns, K_STEP) * K_STEP; }

// The packed tokens of a tile are [chunk, strip, the chunk's columns, STRIP_M], so that they are read in order.
INLINE i64 packed_offset(i64 strips, i64 strip, i64 first_k, int columns) {
  return (first_k * strips + strip * whole_k_steps(columns)) * STRIP_M;
}

// Fills acc[block of BF16_NR rows][strip] with one projection's sums.
NOINLINE void accumulate_bf16_tile(const Operand* w, Tile tile, i64 k, const u16* x, StripSums acc[]) {
  const i64 strips = ceil_div(tile.m, STRIP_M);
  _Alignas(64) Bf16Weights decoded;
  memset(acc, 0, ceil_div(tile.n, BF16_NR) * strips * sizeof(StripSums));
  begin_multiplying();
  for (i64 first_k = 0; first_k < k; first_k += BF16_KC) {
    const int columns = MIN(k - first_k, BF16_KC);
    for (i64 n = 0; n < tile.n; n += BF16_NR) {
      decode_bf16_weights(decoded, w, tile.batch, tile.first_n + n, tile.n - n, first_k, columns);
      for (i64 strip = 0; strip < strips; strip += 2) {
        const u16* tokens = x + packed_offset(strips, strip, first_k, columns);
        StripSums* sums = acc + n / BF16_NR * strips + strip;
        if (strip + 1 < strips) {
          multiply_strips(2, decoded, tokens, whole_k_steps(columns), sums);
        } else {
          multiply_strips(1, decoded, tokens, whole_k_steps(columns), sums);
        }
      }
    }
  }
  end_multiplying();
}

// Transposes a strip's sums. The result has a lane for each token, which says whether one of its sums is not finite.
INLINE Ints transpose_sums(float to[STRIP_M][BF16_NR], const StripSums from) {
  Ints largest = {0};
  for (int n = 0; n < BF16_NR; n += LANES) {
    Words square[LANES];
    UNROLL for (int r = 0; r < LANES; r++) {
      square[r] = LOAD(Words, from[n + r]);
      largest = max_ints(largest, magnitude_bits((Floats)square[r]));
    }
    transpose(square);
    UNROLL for (int t = 0; t < STRIP_M; t++) STORE(&to[t][n], square[t]);
  }
  return is_not_finite((Floats)largest);
}

// `x` is the tile's packed tokens. `acc` has room for the sums of every projection, in whole strips and blocks of rows.
INLINE void compute_bf16_tile(const LinearArgs* args, Tile tile, const u16* x, StripSums acc[]) {
  const i64 strips = ceil_div(tile.m, STRIP_M);
  const i64 blocks = ceil_div(tile.n, BF16_NR);
  for (int i = 0; i < projection_count(args); i++) {
    accumulate_bf16_tile(&args->projections[i].weights, tile, args->k, x, acc + i * blocks * strips);
  }

  for (i64 strip = 0; strip < strips; strip++) {
    for (i64 block = 0; block < blocks; block++) {
      const Tile part = {
          .batch = tile.batch,
          .first_m = tile.first_m + strip * STRIP_M,
          .m = MIN(tile.m - strip * STRIP_M, STRIP_M),
          .first_n = tile.first_n + block * BF16_NR,
          .n = MIN(tile.n - block * BF16_NR, BF16_NR),
      };
      _Alignas(64) float sums[2][STRIP_M][BF16_NR];
      for (int i = 0; i < projection_count(args); i++) {
        const Ints affected = transpose_sums(sums[i], acc[(i * blocks + block) * strips + strip]);
        if (any(affected)) recompute(args, &args->projections[i].weights, part, affected, sums[i]);
      }
      epilogue(args, part, (const float* const[]){(float*)sums[0], (float*)sums[1]}, BF16_NR);
    }
  }
}
