// Computes one tile of a matmul in float32, for operands of any kind, layout, strides, alignment and K.
//
// This is the textbook SIMT GEMM, and it is bound by float32 arithmetic. For each k-tile, the CTA expands 64 tokens and
// 64 weight rows into two float32 panels in shared memory, and each thread accumulates 4 x 4 outputs from them. In a
// gated matmul, the weight panel has 32 rows of each projection.
#pragma once
#include "common/linear_args.cuh"

constexpr int TILE = 64;  // both BLOCK_M and BLOCK_N
constexpr int BLOCK_K = 32;
constexpr int THREADS = 256;
constexpr int SIDE = 16;                 // The threads form a square of SIDE x SIDE.
constexpr int PER_THREAD = TILE / SIDE;  // A thread has this many tokens and this many rows, each SIDE apart.

using Panel = float[TILE][BLOCK_K + 1];  // The padding avoids bank conflicts.

struct Tile {
  int batch, first_token, end_token, first_row;
};

// Returns the output columns of a tile.
DEVICE int output_n(bool gated) { return gated ? TILE / 2 : TILE; }

// Tiles are numbered as [batch][M][N].
DEVICE Tile tile_at(const LinearArgs& p, bool gated, u32 index) {
  const u32 n_tiles = ceil_div(p.n, output_n(gated));
  const u32 m_tiles = ceil_div(p.m, TILE);
  const int batch = index / n_tiles / m_tiles;
  const int m_tile = index / n_tiles % m_tiles;
  return {batch, m_tile * TILE, p.m, int(index % n_tiles) * output_n(gated)};
}

// Each thread expands 8 values of the operand's `row` into row `threadIdx.x / 4` of the panel. Past `rows` or `k` it
// writes zeros.
DEVICE void fill_panel(Panel& panel, const Operand& from, int batch, int row, int rows, int first_k, int k) {
  const int column = threadIdx.x % 4 * 8;
  float values[8] = {};
  if (row < rows && column < k - first_k) load_values(from, from.kind, batch, row, first_k + column, values);
  UNROLL for (int i = 0; i < 8; i++) panel[threadIdx.x / 4][column + i] = values[i];
}

// The whole CTA must call this.
DEVICE void multiply_tile(const LinearArgs& p, bool gated, Tile tile) {
  __shared__ Panel x_panel, w_panel;
  const int batch = tile.batch;
  const int first_token = tile.first_token;
  const int first_row = tile.first_row;
  const int tile_n = output_n(gated);
  const int panel_row = threadIdx.x / 4;
  const int thread_n = threadIdx.x % SIDE;
  const int thread_m = threadIdx.x / SIDE;

  float acc[PER_THREAD][PER_THREAD] = {};
  for (int k = 0; k < p.k; k += BLOCK_K) {
    // 1. Expand the k-tile of both operands.
    fill_panel(x_panel, p.x, batch, first_token + panel_row, tile.end_token, k, p.k);
    fill_panel(w_panel, p.projections[panel_row / tile_n].weights, batch, first_row + panel_row % tile_n, p.n, k, p.k);
    __syncthreads();

    // 2. Multiply the panels. Summing each k-tile on its own keeps the rounding error of a long K small.
    float partial[PER_THREAD][PER_THREAD] = {};
#pragma unroll 8
    for (int c = 0; c < BLOCK_K; c++) {
      UNROLL for (int m = 0; m < PER_THREAD; m++) {
        UNROLL for (int n = 0; n < PER_THREAD; n++) {
          partial[m][n] = fmaf(x_panel[thread_m + SIDE * m][c], w_panel[thread_n + SIDE * n][c], partial[m][n]);
        }
      }
    }
    UNROLL for (int i = 0; i < PER_THREAD * PER_THREAD; i++) {
      acc[i / PER_THREAD][i % PER_THREAD] += partial[i / PER_THREAD][i % PER_THREAD];
    }
    __syncthreads();
  }

  // 3. Run the epilogue. In a gated matmul, a thread's first two rows are the gate's, and its last two are up's.
  ScaleAndBias rows[PER_THREAD];
  UNROLL for (int n = 0; n < PER_THREAD; n++) {
    rows[n] = load_scale_and_bias(p, SIDE * n / tile_n, batch, first_row + thread_n + SIDE * n % tile_n);
  }
  UNROLL for (int m = 0; m < PER_THREAD; m++) {
    const int token = first_token + thread_m + SIDE * m;
    if (token >= tile.end_token) break;
    const float token_scale = load_global_scale(p.x, batch, token);
    const auto value = [&](int n) { return apply_scales_and_bias(acc[m][n], rows[n], token_scale); };
    UNROLL for (int n = 0; n < PER_THREAD; n++) {
      const int row = first_row + thread_n + SIDE * n;
      if (SIDE * n >= tile_n || row >= p.n) break;
      const int up = (n + PER_THREAD / 2) % PER_THREAD;
      store_output(p, batch, token, row, gated ? swiglu(p, value(n), value(up)) : value(n));
    }
  }
}
