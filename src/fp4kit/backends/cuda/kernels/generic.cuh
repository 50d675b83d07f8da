// One tile of a product in float32, for operands of any kind, layout, strides, alignment and K.
//
// A block expands 64 tokens and 64 weight rows to float32 in shared memory, 32 columns at a time, and each
// thread sums 4 x 4 outputs. If gated, the rows are 32 of each projection. Bound by float32 arithmetic.
#pragma once
#include "encode.cuh"
#include "product.cuh"

constexpr int TILE = 64, STEP_K = 32, THREADS = 256, SIDE = 16, OWNED = TILE / SIDE;

using Panel = float[TILE][STEP_K + 1];

struct Tile {
  int batch, first_token, end_token, first_row;
};

DEVICE int rows_per_tile(bool gated) { return gated ? TILE / 2 : TILE; }

// Rows run fastest, then tokens.
DEVICE Tile tile_at(const LinearArgs& p, bool gated, u32 index) {
  const u32 row_tiles = ceil_div(p.n, rows_per_tile(gated)), token_tiles = ceil_div(p.m, TILE);
  const int batch = index / row_tiles / token_tiles, token_tile = index / row_tiles % token_tiles;
  return {batch, token_tile * TILE, p.m, int(index % row_tiles) * rows_per_tile(gated)};
}

// Each thread expands 8 values of line `threadIdx.x / 4` of the panel, which is `row` of the operand.
DEVICE void fill_panel(Panel& panel, const Operand& from, int batch, int row, int rows, int first_k, int k,
                       bool quantize = false) {
  const int column = threadIdx.x % 4 * 8;
  float values[8] = {};
  if (row < rows && column < k - first_k) load_values(from, from.kind, batch, row, first_k + column, values);
  if (quantize) {
    const Quantized<8> block = quantize_mxfp4(values, EVEN_RULE_CARRY);
    const float scale = scale_value(MXFP4, block.scale);
    UNROLL for (int i = 0; i < 8; i++) values[i] = __fmul_rn(code_value(block.codes.words[0], i), scale);
  }
  UNROLL for (int i = 0; i < 8; i++) panel[threadIdx.x / 4][column + i] = values[i];
}

// Called by a whole block. `quantize_tokens` makes float tokens MXFP4 on the way, by the rule "even".
DEVICE void multiply_tile(const LinearArgs& p, bool gated, Tile tile, bool quantize_tokens) {
  __shared__ Panel tokens, weights;
  const int batch = tile.batch, first_token = tile.first_token, first_row = tile.first_row;
  const int tile_rows = rows_per_tile(gated);
  const int line = threadIdx.x / 4, own_row = threadIdx.x % SIDE, own_token = threadIdx.x / SIDE;

  // Summing each step apart keeps the rounding error of a long K small.
  float sums[OWNED][OWNED] = {};
  for (int k = 0; k < p.k; k += STEP_K) {
    fill_panel(tokens, p.x, batch, first_token + line, tile.end_token, k, p.k, quantize_tokens);
    fill_panel(weights, p.projections[line / tile_rows].weights, batch, first_row + line % tile_rows, p.n, k, p.k);
    __syncthreads();
    float step[OWNED][OWNED] = {};
#pragma unroll 8
    for (int c = 0; c < STEP_K; c++) {
      UNROLL for (int m = 0; m < OWNED; m++) {
        UNROLL for (int n = 0; n < OWNED; n++) {
          step[m][n] = fmaf(tokens[own_token + SIDE * m][c], weights[own_row + SIDE * n][c], step[m][n]);
        }
      }
    }
    UNROLL for (int i = 0; i < OWNED * OWNED; i++) sums[i / OWNED][i % OWNED] += step[i / OWNED][i % OWNED];
    __syncthreads();
  }

  RowTerms terms[OWNED];
  UNROLL for (int n = 0; n < OWNED; n++) {
    terms[n] = load_row_terms(p, SIDE * n / tile_rows, batch, first_row + own_row + SIDE * n % tile_rows);
  }
  UNROLL for (int m = 0; m < OWNED; m++) {
    const int token = first_token + own_token + SIDE * m;
    if (token >= tile.end_token) break;
    const float token_scale = load_global_scale(p.x, batch, token);
    const auto finished = [&](int n) { return finish_sum(sums[m][n], terms[n], token_scale); };
    UNROLL for (int n = 0; n < OWNED; n++) {
      const int row = first_row + own_row + SIDE * n;
      if (SIDE * n >= tile_rows || row >= p.n) break;
      store_output(p, batch, token, row, gated ? swiglu(p, finished(n), finished((n + OWNED / 2) % OWNED)) : finished(n));
    }
  }
}
