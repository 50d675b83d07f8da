// What the products share: their arguments, and the way from sums to outputs.
#pragma once
#include <math.h>

#include "decode.h"

typedef struct {
  Operand weights;
  Strided bias;
  Kind bias_kind;
} Projection;

typedef struct {
  float alpha, limit, shift;
} Gating;

typedef struct {
  Operand x;
  Projection projections[2];  // gate and up, if the second has data
  Strided out;
  Kind out_kind;
  int batches, m, n, k;  // if grouped, the batches are the groups, and x and out have no batch stride
  Gating gating;
} LinearArgs;

// With these, a task takes about 120 KB of stack.
#define TILE_ROWS 48  // whole vectors, and whole groups of both kernels
#define TILE_TOKENS 24

// A part of the result.
typedef struct {
  i64 batch, first_token, tokens, first_row, rows;
} Tile;

INLINE int projection_count(const LinearArgs* p) { return p->projections[1].weights.values.data ? 2 : 1; }

// One value for each of the next `count` rows.
INLINE Floats load_row_terms(const Strided* terms, Kind kind, i64 batch, i64 row, i64 count, float if_absent) {
  if (!terms->data) return splat(if_absent);
  const u8* first = element(terms, batch, row, 0);
  return terms->row == 0 && kind == FLOAT32 ? splat(LOAD(float, first)) : load_floats(first, terms->row, kind, count);
}

// NaN stays.
INLINE Floats at_most(Floats values, float limit) {
  return (Floats)choose(values > limit, (Ints)splat(limit), (Ints)values);
}

INLINE Floats gated(Floats gate, Floats up, Gating gating) {
  gate = at_most(gate, gating.limit);
  up = -at_most(-at_most(up, gating.limit), gating.limit);
  float decays[LANES];
  for (int j = 0; j < LANES; j++) decays[j] = expf(-gating.alpha * gate[j]);
  return gate / (1 + LOAD(Floats, decays)) * (gating.shift ? up + gating.shift : up);
}

// Applies the global scales, biases and activation, and stores a tile. sums[i] is projection i's, as [token, row];
// each token's are `pitch` apart, and can be read to a whole vector.
APART void finish_tile(const LinearArgs* p, Tile tile, const float* const sums[2], i64 pitch) {
  const int projections = projection_count(p);
  for (i64 token = 0; token < tile.tokens; token++) {
    const double token_scale = global_scale(&p->x, tile.batch, tile.first_token + token);
    for (i64 done = 0; done < tile.rows; done += LANES) {
      const i64 row = tile.first_row + done, count = tile.rows - done;
      Floats values[2];
      for (int i = 0; i < projections; i++) {
        const Projection* w = &p->projections[i];
        const Floats scales = load_row_terms(&w->weights.global_scale, FLOAT32, tile.batch, row, count, 1);
        const Floats own = LOAD(Floats, sums[i] + token * pitch + done);
        // Two extreme global scales could leave float32's range between them.
        values[i] = token_scale == 1 ? own * scales
                                     : CONVERT(Floats, CONVERT(Doubles, own) * CONVERT(Doubles, scales) * token_scale);
        values[i] += load_row_terms(&w->bias, w->bias_kind, tile.batch, row, count, 0);
      }
      if (projections == 2) values[0] = gated(values[0], values[1], p->gating);
      u8* out = element(&p->out, tile.batch, tile.first_token + token, row);
      store_floats(out, p->out.column, p->out_kind, count, values[0]);
    }
  }
}
