// The arguments and the tiles of all the CPU's GEMMs, which compute out[M, N] = x[M, K] w[N, K]^T.
// x is the activations, and w is the FP4 weights. The first three structures mirror backends/common/abi.py.
#pragma once
#include "operand.h"

typedef struct {
  Operand weights;
  Strided bias;
  Kind bias_kind;
} Projection;

typedef struct {
  float alpha, limit, shift;
} Gating;

// In a grouped GEMM, `batches` counts the groups, `m` counts the rows of all of them, and x and out have no batch
// stride.
typedef struct {
  Operand x;
  Projection projections[2];  // If the second has weights, they are gate and up.
  Strided out;
  Kind out_kind;
  int batches, m, n, k;
  Gating gating;
} LinearArgs;

// This is the largest tile that gemv and gemm compute. With it, a task takes about 120 KB of stack.
#define BLOCK_M 24
#define BLOCK_N 48  // It is a multiple of LANES, GEMV_NR and GEMM_NR.

// A tile is `m` rows and `n` columns of the output. In a grouped GEMM, `batch` is its group.
typedef struct {
  i64 batch;
  i64 first_m, m;
  i64 first_n, n;
} Tile;

INLINE int projection_count(const LinearArgs* args) { return args->projections[1].weights.values.data ? 2 : 1; }
