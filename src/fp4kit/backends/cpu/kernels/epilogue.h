// The epilogue that all the CPU's GEMMs share: global scales, bias, gating and the store.
#pragma once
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

// Returns 1 + e^x, with a relative error under 2^-22. Calling expf for each lane would be slow beside bf16_gemm.c.
INLINE Floats one_plus_exp(Floats x) {
  // Beyond these limits the result is 1 or infinite anyway.
  x = -at_most(-at_most(x, 89), 80);

  // Split x into n * ln(2) + r. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. ln(2) comes in
  // two parts, of which the first is so short that its product is exact.
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
  const Floats n = shifted - 0x1.8p23f;
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));

  // Sum the Taylor series of e^r, and scale it. 2^n may overflow where the result does not, so 2^(n - 1) is used.
  const float coefficients[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = splat(1.f / 5040);
  UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(coefficients[i]));
  return multiply_add(series + series, (Floats)(((Words)shifted + 126) << 23), splat(1));
}

// Returns gate * sigmoid(alpha * gate) * (up + shift), after clamping both.
INLINE Floats apply_gating(Floats gate, Floats up, Gating gating) {
  gate = at_most(gate, gating.limit);
  up = -at_most(-at_most(up, gating.limit), gating.limit);
  return gate / one_plus_exp(-gating.alpha * gate) * (gating.shift ? up + gating.shift : up);
}

// Turns a tile's accumulators into outputs, and stores them. acc[i] holds those of projection i, as [m, n], with rows
// that are `pitch` floats apart. It must be safe to read each row up to a whole number of vectors.
NOINLINE void epilogue(const LinearArgs* args, Tile tile, const float* const acc[2], i64 pitch) {
  const int projections = projection_count(args);
  for (i64 done = 0; done < tile.n; done += LANES) {
    const i64 n = tile.first_n + done;
    const i64 count = tile.n - done;

    // Load the weights' global scales and the biases, which all the tokens share.
    Floats w_scales[2], biases[2];
    for (int i = 0; i < projections; i++) {
      const Projection* projection = &args->projections[i];
      w_scales[i] = load_per_row(&projection->weights.global_scale, FLOAT32, tile.batch, n, count, 1);
      biases[i] = load_per_row(&projection->bias, projection->bias_kind, tile.batch, n, count, 0);
    }

    for (i64 m = 0; m < tile.m; m++) {
      // Apply the global scales and the bias. With two global scales, this is done in doubles, because the value
      // between the two multiplications could leave float32's range.
      const double x_scale = global_scale(&args->x, tile.batch, tile.first_m + m);
      Floats values[2];
      for (int i = 0; i < projections; i++) {
        const Floats sums = LOAD(Floats, acc[i] + m * pitch + done);
        values[i] = x_scale == 1 ? sums * w_scales[i]
                                 : CONVERT(Floats, CONVERT(Doubles, sums) * CONVERT(Doubles, w_scales[i]) * x_scale);
        values[i] += biases[i];
      }

      // Apply the gating, and store.
      if (projections == 2) values[0] = apply_gating(values[0], values[1], args->gating);
      u8* out = element(&args->out, tile.batch, tile.first_m + m, n);
      store_floats(out, args->out.column, args->out_kind, count, values[0]);
    }
  }
}
