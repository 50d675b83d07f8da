// The epilogue that all the CPU's GEMMs share: global scales, bias, gating and the store.
#pragma once
#include <math.h>

#include "floats.h"
#include "linear.h"

// Loads a global scale or a bias for each of `count` rows of the weights, from `row` on.
INLINE Floats load_per_row(const Strided* tensor, Kind kind, i64 batch, i64 row, i64 count, float if_absent) {
  if (!tensor->data) return splat(if_absent);
  const u8* first = element(tensor, batch, row, 0);
  return tensor->row == 0 && kind == FLOAT32 ? splat(LOAD(float, first)) : load_floats(first, tensor->row, kind, count);
}

// Clamps from above, and keeps NaN.
INLINE Floats at_most(Floats values, float limit) {
  return (Floats)blend(values > limit, (Ints)splat(limit), (Ints)values);
}

// Returns gate * sigmoid(alpha * gate) * (up + shift), after clamping both.
INLINE Floats apply_gating(Floats gate, Floats up, Gating gating) {
  gate = at_most(gate, gating.limit);
  up = -at_most(-at_most(up, gating.limit), gating.limit);
  float decays[LANES];
  for (int j = 0; j < LANES; j++) decays[j] = expf(-gating.alpha * gate[j]);
  return gate / (1 + LOAD(Floats, decays)) * (gating.shift ? up + gating.shift : up);
}

// Turns a tile's accumulators into outputs, and stores them. acc[i] holds those of projection i, as [m, n], with rows
// that are `pitch` floats apart. It must be safe to read each row up to a whole number of vectors.
NOINLINE void epilogue(const LinearArgs* args, Tile tile, const float* const acc[2], i64 pitch) {
  const int projections = projection_count(args);
  for (i64 m = 0; m < tile.m; m++) {
    const double x_scale = global_scale(&args->x, tile.batch, tile.first_m + m);
    for (i64 done = 0; done < tile.n; done += LANES) {
      const i64 n = tile.first_n + done;
      const i64 count = tile.n - done;

      // Apply the global scales and the bias. With two global scales, this is done in doubles, because the value
      // between the two multiplications could leave float32's range.
      Floats values[2];
      for (int i = 0; i < projections; i++) {
        const Projection* projection = &args->projections[i];
        const Floats w_scales = load_per_row(&projection->weights.global_scale, FLOAT32, tile.batch, n, count, 1);
        const Floats sums = LOAD(Floats, acc[i] + m * pitch + done);
        values[i] = x_scale == 1 ? sums * w_scales
                                 : CONVERT(Floats, CONVERT(Doubles, sums) * CONVERT(Doubles, w_scales) * x_scale);
        values[i] += load_per_row(&projection->bias, projection->bias_kind, tile.batch, n, count, 0);
      }

      // Apply the gating, and store.
      if (projections == 2) values[0] = apply_gating(values[0], values[1], args->gating);
      u8* out = element(&args->out, tile.batch, tile.first_m + m, n);
      store_floats(out, args->out.column, args->out_kind, count, values[0]);
    }
  }
}
