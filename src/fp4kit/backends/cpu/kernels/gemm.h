// gemm, the micro-kernel for M above gemv's. It decodes a small block of weights once, and multiplies it by all the
// tile's rows of x.
//
// Layout. GEMM_NR rows by GEMM_KC columns of weights are decoded to float32, and stay in L1. x is packed float32, and
// streams from L2. Both are in step order (see vectors.h). The lanes run along K, so no M wastes any of them.
// GEMM_MR x GEMM_NR accumulators stay in registers.
//
// Bounds. It is bound by the multiply-adds.
#pragma once
#include "decode.h"
#include "linear.h"

#define GEMM_MR (REGISTERS == 32 ? 4 : 3)
#define GEMM_NR (REGISTERS == 32 ? 6 : 4)
#define GEMM_KC 512

typedef float DecodedWeights[GEMM_NR][GEMM_KC];

// Multiplies the decoded weights by `mr` rows of x. `mr` must be a constant.
INLINE void gemm_rows(int mr, const DecodedWeights w, int columns, const float* x, i64 pitch, Floats* tile_acc) {
  Floats acc[GEMM_NR][GEMM_MR] = {0};
  for (i64 k = 0; k < columns; k += LANES) {
    Floats activations[GEMM_MR];
    UNROLL for (int t = 0; t < mr; t++) activations[t] = LOAD(Floats, x + t * pitch + k);
    UNROLL for (int r = 0; r < GEMM_NR; r++) {
      const Floats weights = LOAD(Floats, &w[r][k]);
      UNROLL for (int t = 0; t < mr; t++) acc[r][t] = multiply_add(weights, activations[t], acc[r][t]);
    }
  }
  UNROLL for (int t = 0; t < mr; t++) {
    UNROLL for (int r = 0; r < GEMM_NR; r++) tile_acc[t * BLOCK_N + r] += acc[r][t];
  }
}

// It takes the same arguments as `gemv`, but with the chunks of GEMM_NR rows of weights.
NOINLINE void gemm(const Operand* w, const Fp4Chunk chunks[], int columns, const float* x, int m, i64 pitch,
                   Floats* tile_acc) {
  _Alignas(64) DecodedWeights decoded;
  for (int k = 0; k < columns; k += GEMM_KC) {
    // Decode the weights.
    const int end = MIN(k + GEMM_KC, columns);
    for (int r = 0; r < GEMM_NR; r++) decode_steps(decoded[r], w, &chunks[r], k, end);

    // Multiply them by GEMM_MR rows of x at a time. The unrolled loop compiles the code once for each number of rows.
    for (int first = 0; first < m; first += GEMM_MR) {
      UNROLL for (int mr = 1; mr <= GEMM_MR; mr++) {
        if (MIN(m - first, GEMM_MR) != mr) continue;
        gemm_rows(mr, decoded, end - k, x + first * pitch + k, pitch, tile_acc + first * BLOCK_N);
      }
    }
  }
}
