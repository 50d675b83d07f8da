// Computes again, with gemm.h in float32, those sums of bf16_gemm.c that are not finite.
//
// Such a sum has met an operand that is too small for the BF16 instructions (see bf16_operands.h), or a real NaN or
// infinity. Finite sums are left alone, so that an output's bits never depend on another token or row.
#pragma once
#include "bf16_operands.h"
#include "gemm.h"

INLINE Ints is_not_finite(Floats values) { return magnitude_bits(values) >= INFINITY_BITS; }

// The tile has up to STRIP_M tokens and BF16_NR rows of weights. `affected` has a lane for each token.
NOINLINE void recompute(const LinearArgs* args, const Operand* w, Tile tile, Ints affected, float sums[][BF16_NR]) {
  int tokens[STRIP_M];
  int m = 0;
  for (int t = 0; t < tile.m; t++) {
    if (affected[t]) tokens[m++] = t;
  }
  if (m == 0) return;

  // Pack a part of those tokens at a time, and multiply it by all the rows.
  float x[STRIP_M][GEMM_KC + LANES];
  Fp4Chunk chunks[GEMM_NR];
  Floats acc[STRIP_M * BLOCK_N];
  memset(acc, 0, m * BLOCK_N * sizeof(Floats));
  for (i64 first_k = 0; first_k < args->k; first_k += GEMM_KC) {
    const int columns = MIN(args->k - first_k, GEMM_KC);
    for (int i = 0; i < m; i++) pack_row(x[i], &args->x, tile.batch, tile.first_m + tokens[i], first_k, columns);
    for (int n = 0; n < tile.n; n += GEMM_NR) {
      for (int r = 0; r < GEMM_NR; r++) {
        fetch_chunk(&chunks[r], w, tile.batch, tile.first_n + MIN(n + r, tile.n - 1), first_k, columns);
      }
      gemm(w, chunks, columns, (const float*)x, m, GEMM_KC + LANES, acc + n);
    }
  }

  // Replace the sums that are not finite.
  for (int i = 0; i < m; i++) {
    for (int n = 0; n < tile.n; n += LANES) {
      const Floats old = LOAD(Floats, &sums[tokens[i]][n]);
      const Floats exact = horizontal_sums(acc + i * BLOCK_N + n);
      STORE(&sums[tokens[i]][n], blend(is_not_finite(old), (Ints)exact, (Ints)old));
    }
  }
}
