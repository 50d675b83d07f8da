// One tile of a product's result, from tokens that are staged as float32 in step order.
#pragma once
#include "gemm.h"
#include "gemv.h"

// Every row meets one piece of the tokens before the next is read, so that it stays in the cache.
APART void sum_tile(const Operand* w, Tile tile, i64 k, const float* x, i64 pitch, bool few, Floats* totals) {
  const int group = few ? GEMV_ROWS : GEMM_ROWS;
  _Static_assert(GEMM_ROWS >= GEMV_ROWS, "one array serves both");
  Piece pieces[GEMM_ROWS];
  memset(totals, 0, tile.tokens * TILE_ROWS * sizeof(Floats));
  for (i64 done = 0; done < k; done += PIECE) {
    const int columns = MIN(k - done, PIECE);
    for (int row = 0; row < tile.rows; row += group) {
      for (int r = 0; r < group; r++) {
        fetch_piece(&pieces[r], w, tile.batch, tile.first_row + MIN(row + r, tile.rows - 1), done, columns);
      }
      (few ? gemv : gemm)(w, pieces, columns, x + done, tile.tokens, pitch, totals + row);
    }
  }
}

// `x` is the tile's first staged token, and `few` chooses gemv.
INLINE void compute_tile(const LinearArgs* p, Tile tile, const float* x, i64 pitch, bool few) {
  Floats totals[TILE_TOKENS * TILE_ROWS], sums[2][TILE_TOKENS * TILE_ROWS / LANES];
  for (int i = 0; i < projection_count(p); i++) {
    sum_tile(&p->projections[i].weights, tile, p->k, x, pitch, few, totals);
    for (int j = 0; j < tile.tokens * TILE_ROWS / LANES; j++) sums[i][j] = sum_each(totals + j * LANES);
  }
  finish_tile(p, tile, (const float* const[]){(float*)sums[0], (float*)sums[1]}, TILE_ROWS);
}

// Waking the threads takes longer than staging a few tokens.
INLINE i64 staging_threads(i64 elements, i64 thread_count) { return elements < 1 << 15 ? 1 : thread_count; }
