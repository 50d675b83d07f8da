// MXFP4's scales span more than the multipliers of either 16-bit type, so one multiplication covers only a
// "window" of scale bytes. Real weights stay inside it. A byte's "height" is counted from the window's bottom.
//
// bfloat16: the window is bytes 0 to 133, a scale of 64. Above it, a second factor, the "excess", is exact.
//
// float16: each row has its own window of 22 bytes, centred on its first scales. Outside it, the excess turns
// every nonzero weight into an infinity. That shows in all the row's sums, and `repair_output` computes them
// again without tensor cores.
#pragma once
#include "product.cuh"

__device__ constexpr bool has_row_windows(Kind format, Kind kind) { return format == MXFP4 && kind == FLOAT16; }

template <Kind KIND>
constexpr u32 WINDOW_TOP = KIND == BFLOAT16 ? 133 : 21;

// At height 0, code 0.5 becomes a subnormal 7 binades below the normals. Any lower would cost accuracy: tensor cores
// align a product as if its factors were normal, and cut the others off there.
template <Kind KIND>
DEVICE u32 window_multiplier(u32 height) {
  if constexpr (converts_in_hardware(KIND)) return height < 6 ? 0x10u << height : (height - 5) << 10;
  return KIND == BFLOAT16 ? (height + 121) << 7 : (height + 9) << 10;
}

// For any byte: its multiplier in the low half and its excess in the high half.
template <Kind KIND>
DEVICE u32 multiplier_and_excess(u32 byte, u32 bottom) {
  constexpr u32 TOP = WINDOW_TOP<KIND>;
  const u32 height = byte - bottom, multiplier = window_multiplier<KIND>(min(height, TOP));
  const u32 excess = KIND == BFLOAT16 ? (max(height, TOP) - 6) << 7 : height > TOP ? 0x7800u : 0x3C00u;
  return multiplier | (byte == 0xFF ? 0x7FFFu : excess) << 16;
}

// The same for a byte inside the window, in one instruction.
template <Kind KIND>
DEVICE u32 multiplier_and_one(u32 height) {
  return window_multiplier<KIND>(height) + (KIND == BFLOAT16 ? 0x3F800000u : 0x3C000000u);
}

template <Kind KIND>
DEVICE u32 apply_excess(u32 pair, u32 multiplier_and_excess) {
  pair = multiply_by_half<KIND>(pair, multiplier_and_excess, 1);
  return KIND == BFLOAT16 ? pair : multiply_by_half<KIND>(pair, multiplier_and_excess, 1);  // overflows from 1 up
}

// Rows past the end get the last row's.
DEVICE u32 row_window_bottom(const LinearArgs& p, int projection, u32 batch, u32 row) {
  const Matrix scales(p.projections[projection].weights.scales, batch);
  const auto place = scale_row_place(SCALE_LAYOUT, min(row, p.n - 1));
  const int centre = max(*scales.at(place, 0), *scales.at(place, p.k > 32 ? scale_column(SCALE_LAYOUT, 1) : 0));
  constexpr int TOP = WINDOW_TOP<FLOAT16>, TYPICAL = 120;
  return min(max((centre == 0 ? TYPICAL : centre) - TOP / 2, 0), 254 - TOP);  // 0 is the scale of all zeros
}

// What a row's sums are too small by.
DEVICE float row_window_factor(u32 bottom) { return __uint_as_float((bottom + 20) << 23); }

DEVICE bool is_finite(float value) { return fabsf(value) < __uint_as_float(0x7F800000u); }

// For an output whose sums were not finite. If the tokens alone are to blame, it leaves after the scales.
// `source` is the token's row of x.
DEVICE void repair_output(const LinearArgs& p, bool gated, int batch, int source, int token, int row) {
  bool outside = false;
#pragma unroll 1
  for (int projection = 0; projection <= gated; projection++) {
    const u32 bottom = row_window_bottom(p, projection, batch, row);
#pragma unroll 4
    for (int block = 0; block < p.k / 32; block++) {
      outside |= *scale_address(p.projections[projection].weights, batch, row, block) - bottom > WINDOW_TOP<FLOAT16>;
    }
  }
  if (!outside) return;

  float result;
#pragma unroll 1
  for (int projection = 0; projection <= gated; projection++) {
    double total = 0;
#pragma unroll 1
    for (int k = 0; k < p.k; k += 8) {
      float x[8], w[8], sum = 0.f;
      load_values(p.x, FLOAT16, batch, source, k, x);
      load_values(p.projections[projection].weights, MXFP4, batch, row, k, w);
      UNROLL for (int i = 0; i < 8; i++) sum = fmaf(x[i], w[i], sum);
      total += sum;
    }
    const float value = finish_sum(total, load_row_terms(p, projection, batch, row), 1.f);
    result = projection == 0 ? value : swiglu(p, result, value);
  }
  store_output(p, batch, token, row, result);
}
