// Applies MXFP4's scales, which span more binades than a 16-bit multiplier (decode.cuh) can.
//
// One multiplication covers only a range of scales, which we call the "window". For a scale outside it, the multiplier
// is that of the window's top, and a second factor, the "excess", follows. The nonzero blocks of real weights stay
// inside the window. A block of zeros may lie outside it, which costs the second multiplication but changes nothing.
//
// In bfloat16, the window holds the E8M0 exponents 0 to 133, which is every scale up to 64. Above it, the excess is
// exact.
//
// In float16, each weight row has its own window of 22 exponents, centred on the row's first scales. Outside it,
// the excess turns every nonzero weight into an infinity on purpose. All the row's accumulators then stop being finite.
// The epilogue notices that, and `recompute_output` computes those outputs again without tensor cores.
#pragma once
#include "common/recompute.cuh"

__device__ constexpr bool has_row_windows(Kind format, Kind kind) { return format == MXFP4 && kind == FLOAT16; }

// A window's "base" is its lowest scale byte, and a byte's "offset" is its distance above the base.
template <Kind TYPE>
constexpr u32 MAX_WINDOW_OFFSET = TYPE == BFLOAT16 ? 133 : 21;

// Returns the bits of the multiplier of a scale inside the window. A decoded weight is raw pair * multiplier:
//
//                       raw pair        multiplier         decoded weight          what the epilogue applies
//   bfloat16            code * 2^-126   2^(offset - 6)     code * 2^(byte - 132)   2^5, the `residual_scale`
//   float16             code * 2^-14    2^(offset - 6)     code * 2^(offset - 20)  2^(base - 107), `row_window_scale`
//   float16, Blackwell  code            2^(offset - 20)    the same                the same
//
// The constants below are those exponents plus the type's bias. Blackwell's six smallest multipliers are subnormal.
//
// At offset 0, the code 0.5 becomes a subnormal 7 binades below the normals. A lower window would cost accuracy,
// because tensor cores align a product as if its factors were normal, and truncate the other products there.
template <Kind TYPE>
DEVICE u32 window_multiplier(u32 offset) {
  if constexpr (converts_in_hardware(TYPE)) return offset < 6 ? 0x10u << offset : (offset - 5) << 10;
  return TYPE == BFLOAT16 ? (offset + 121) << 7 : (offset + 9) << 10;
}

// Returns a pair for any scale byte: its multiplier in the low half, and its excess in the high half.
template <Kind TYPE>
DEVICE u32 multiplier_and_excess(u32 byte, u32 base) {
  constexpr u32 TOP = MAX_WINDOW_OFFSET<TYPE>;
  const u32 offset = byte - base;  // a byte below the base wraps round, and so counts as outside
  const u32 multiplier = window_multiplier<TYPE>(min(offset, TOP));
  const u32 excess = TYPE == BFLOAT16 ? (max(offset, TOP) - 6) << 7
                     : offset > TOP   ? 0x7800u /* 2^15 */
                                      : 0x3C00u /* 1 */;
  return multiplier | (byte == 0xFF ? 0x7FFFu /* NaN */ : excess) << 16;
}

// Returns the same pair in one instruction for a scale inside the window, whose excess is 1.
template <Kind TYPE>
DEVICE u32 multiplier_and_one(u32 offset) {
  return window_multiplier<TYPE>(offset) + (TYPE == BFLOAT16 ? 0x3F800000u : 0x3C000000u);
}

// In float16 the excess applies twice, so that even the smallest nonzero weight overflows.
template <Kind TYPE>
DEVICE u32 apply_excess(u32 pair, u32 multiplier_and_excess) {
  pair = multiply_broadcast<TYPE>(pair, multiplier_and_excess, 1);
  return TYPE == BFLOAT16 ? pair : multiply_broadcast<TYPE>(pair, multiplier_and_excess, 1);
}

// Returns the base of a row's float16 window, from its first two scales. Rows past N get the last row's.
DEVICE u32 row_window_base(const LinearArgs& p, int projection, u32 batch, u32 row) {
  const Matrix scales(p.projections[projection].weights.scales, batch);
  const auto place = scale_row_place(SCALE_LAYOUT, min(row, p.n - 1));
  const int centre = max(*scales.at(place, 0), *scales.at(place, p.k > 32 ? scale_column(SCALE_LAYOUT, 1) : 0));
  constexpr int TOP = MAX_WINDOW_OFFSET<FLOAT16>;
  // Blocks of zeros have the byte 0, which says nothing about the rest of the row. A typical byte stands in for it.
  constexpr int TYPICAL = 120;
  return min(max((centre == 0 ? TYPICAL : centre) - TOP / 2, 0), 254 - TOP);
}

// A row's accumulators are too small by this factor, because its multipliers were relative to its window.
DEVICE float row_window_scale(u32 base) { return __uint_as_float((base + 20) << 23); }

DEVICE bool is_finite(float value) { return fabsf(value) < __uint_as_float(0x7F800000u); }

// Computes one output again in scalar code, after its accumulators were found not to be finite. The activations are
// row `x_row` of x, and the result goes to row `token` of the output. These differ only in moe_gemv.
//
// Both x and the output must be in their natural order along K and N. So a layer that has windows in float16 never
// takes the route of moe.py that K-interleaves them, and other plans keep the original x in `p`.
DEVICE void recompute_output(const LinearArgs& p, bool gated, int batch, int x_row, int token, int row) {
  // Look for a scale outside the window. With none, the activations are to blame, and the stored output is right.
  bool outside = false;
#pragma unroll 1
  for (int projection = 0; projection <= gated; projection++) {
    const u32 base = row_window_base(p, projection, batch, row);
#pragma unroll 4
    for (int block = 0; block < p.k / 32; block++) {
      outside |=
          *scale_address(p.projections[projection].weights, batch, row, block) - base > MAX_WINDOW_OFFSET<FLOAT16>;
    }
  }
  if (outside) store_output(p, batch, token, row, scalar_output(p, FLOAT16, MXFP4, gated, batch, x_row, row));
}
