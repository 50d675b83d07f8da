// Computes one tile of the output from packed activations, with one of the micro-kernels in gemv.h and gemm.h.
//
//   for each projection
//     for each chunk of BLOCK_K columns          the tile's part of x then stays in the cache
//       for each few rows of weights             GEMV_NR or GEMM_NR of them
//         fetch their chunks, and run the micro-kernel
//     sum the lanes of each accumulator
//   run the epilogue
#pragma once
#include "decode.h"
#include "epilogue.h"
#include "gemm.h"
#include "gemv.h"

// Fills acc[BLOCK_M][BLOCK_N] with one projection's accumulators. Each is a vector whose lanes are yet to be summed.
NOINLINE void accumulate_tile(const Operand* w, Tile tile, i64 k, const float* x, i64 pitch, bool use_gemv,
                              Floats* acc) {
  const int nr = use_gemv ? GEMV_NR : GEMM_NR;
  _Static_assert(GEMM_NR >= GEMV_NR, "one array of chunks serves both micro-kernels");
  Fp4Chunk chunks[GEMM_NR];
  memset(acc, 0, tile.m * BLOCK_N * sizeof(Floats));
  for (i64 first_k = 0; first_k < k; first_k += BLOCK_K) {
    const int columns = MIN(k - first_k, BLOCK_K);
    for (int n = 0; n < tile.n; n += nr) {
      // Past the tile's end, the last row is repeated. Those results are never stored.
      for (int r = 0; r < nr; r++) {
        fetch_chunk(&chunks[r], w, tile.batch, tile.first_n + MIN(n + r, tile.n - 1), first_k, columns);
      }
      (use_gemv ? gemv : gemm)(w, chunks, columns, x + first_k, tile.m, pitch, acc + n);
    }
  }
}

// `x` points to the tile's first row of packed activations, whose rows are `pitch` floats apart.
INLINE void compute_tile(const LinearArgs* args, Tile tile, const float* x, i64 pitch, bool use_gemv) {
  Floats acc[BLOCK_M * BLOCK_N];
  Floats sums[2][BLOCK_M * BLOCK_N / LANES];
  for (int i = 0; i < projection_count(args); i++) {
    accumulate_tile(&args->projections[i].weights, tile, args->k, x, pitch, use_gemv, acc);
    for (int j = 0; j < tile.m * BLOCK_N / LANES; j++) sums[i][j] = horizontal_sums(acc + j * LANES);
  }
  epilogue(args, tile, (const float* const[]){(float*)sums[0], (float*)sums[1]}, BLOCK_N);
}

// Returns how many threads should pack so many elements. Waking the threads takes longer than packing a few rows.
INLINE i64 packing_threads(i64 elements, i64 thread_count) { return elements < 1 << 15 ? 1 : thread_count; }
