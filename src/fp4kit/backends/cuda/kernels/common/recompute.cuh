// Computes one output of a matmul in scalar code, from the operands as the caller gave them. The tensor-core kernels
// use it for the rare rows whose scales their types cannot hold (scale_window.cuh and fp8/scales.cuh).
#pragma once
#include "common/linear_args.cuh"
#include "quantize/encode.cuh"

// Replaces `values`, which are the eight of a float token from column k on, by what MXFP4's rule "even" makes of them.
DEVICE void round_to_mxfp4(const Operand& x, int batch, int token, int k, float (&values)[8]) {
  u32 amax = 0;
#pragma unroll 1
  for (int column = k / 32 * 32; column < k / 32 * 32 + 32; column += 8) {
    float others[8];
    load_values(x, x.kind, batch, token, column, others);
    amax = max(amax, __float_as_uint(largest_magnitude(others)));
  }
  const u32 byte = mxfp4_scale(__uint_as_float(amax), EVEN_RULE_CARRY);
  const u32 codes = mxfp4_codes(values, byte).words[0];
  UNROLL for (int i = 0; i < 8; i++) values[i] = __fmul_rn(code_value(codes, i), scale_value(MXFP4, byte));
}

// Returns the output for that token of x and that weight row. `x_kind` and `format` equal the kinds in `p`, and are
// arguments so that a caller can pass constants. With `quantizes_x`, a float x counts as MXFP4.
DEVICE float scalar_output(const LinearArgs& p, Kind x_kind, Kind format, bool gated, int batch, int token, int row,
                           bool quantizes_x = false) {
  float result;
#pragma unroll 1
  for (int projection = 0; projection <= gated; projection++) {
    double total = 0;
#pragma unroll 1
    for (int k = 0; k < p.k; k += 8) {
      float x[8], w[8];
      float sum = 0.f;
      load_values(p.x, x_kind, batch, token, k, x);
      if (quantizes_x) round_to_mxfp4(p.x, batch, token, k, x);
      load_values(p.projections[projection].weights, format, batch, row, k, w);
      UNROLL for (int i = 0; i < 8; i++) sum = fmaf(x[i], w[i], sum);
      total += sum;
    }
    const float x_scale = is_fp4(x_kind) ? load_global_scale(p.x, batch, token) : 1.f;
    const float value = apply_scales_and_bias(total, load_scale_and_bias(p, projection, batch, row), x_scale);
    result = projection == 0 ? value : swiglu(p, result, value);
  }
  return result;
}
