// The scales that fp8_prepare leaves for a matmul on FP8 tensor cores.
//
// FP8 spans few binades, so each token and each weight row is divided by a scale of its own, which includes its global
// scale. An output is then its accumulator times the "row scale" and the "token scale".
//
//   operand          FP8 type   its values
//   float tokens     E4M3       are rounded. The largest magnitude becomes 448.
//   MXFP4, either    E5M2       stay exact. The largest block scale becomes 2^13.
//   NVFP4 weights    E4M3       are rounded. The largest block scale lands between 32 and 64.
//
// A weight row or an MXFP4 token is "lossy" if that fails. Either its values span more binades than E5M2 has, or its
// scale is so large or small that the epilogue could leave float32's range. Its scale is then LOSSY. The epilogue sees
// that, and computes those outputs again in scalar code. Real weights never need it, and the host never waits for it.
#pragma once
#include "common/recompute.cuh"

#define LOSSY __uint_as_float(0x7F800000u)

struct alignas(8) RowScale {
  float value;
  u32 base;  // the byte that the row's block scales are relative to (tables.cuh)
};

// Mirrors structs.Fp8Scales.
struct Fp8Scales {
  Strided tokens;  // float32 [batch, token]
  Strided rows;    // RowScale [batch, row, projection]

  DEVICE float* token(u32 batch, u32 token) const { return reinterpret_cast<float*>(tokens.at(batch, token)); }
  DEVICE RowScale* row(u32 batch, u32 row, int projection) const {
    return reinterpret_cast<RowScale*>(rows.at(batch, row) + projection * sizeof(RowScale));
  }

  // A token whose scale is NaN keeps its NaN in every output.
  DEVICE bool is_lossy(bool gated, u32 batch, u32 token_index, u32 row_index) const {
    const float token_scale = *token(batch, token_index);
    const bool row_is_lossy = row(batch, row_index, 0)->value == LOSSY || row(batch, row_index, gated)->value == LOSSY;
    return token_scale == LOSSY || (row_is_lossy && !isnan(token_scale));
  }
};

// Returns a row's or a token's scale, given its largest block scale times its global scale. `to_fp8` is the factor by
// which the FP8 values are too large on top of that.
DEVICE float checked_scale(float scale, float to_fp8, bool loses_values) {
  if (isnan(scale)) return scale;
  return loses_values || fabsf(scale) > 0x1p64f ? LOSSY : scale / to_fp8;
}

// A scale that underflows loses every value that is not zero. Rows of zeros often have such a scale.
DEVICE bool underflows(float scale, float global_scale) { return fabsf(scale) < 0x1p-64f && global_scale != 0.f; }

DEVICE u32 round_to_four_e4m3(float first, float second, float third, float fourth) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bytes) : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}
