// The workspace that fp8_prepare leaves for gemm and for fp8_fallback.
//
// A token or a weight row is "lossy" if FP8 cannot represent it. That happens if a block with a nonzero code needs a
// shift above MAX_FP8_SHIFT, or if the row scale is so large or small that gemm's epilogue could leave float32's range.
// A row whose row scale is NaN is not lossy, because its outputs are NaN either way.
#pragma once
#include "common/operand.cuh"
#include "fp8/convert.cuh"

constexpr int ROWS_PER_FLAG = 8;

// The workspace starts with x in FP8, and the other fields are offsets in bytes from there. Mirrors
// structs.Fp8Workspace.
struct Fp8Workspace {
  Strided memory;
  i64 token_scales;   // float32 [batch, token]
  i64 row_scales[2];  // float32 [batch, row], for each projection
  i64 max_scales[2];  // u8 [batch, row], for each projection
  // The flags lie back to back, with zeros from `flags_end` up to a multiple of 16, so that one scan covers them all.
  i64 lossy_tokens;   // u8 [batch, token]
  i64 lossy_rows[2];  // u8 [batch, row / 8], with a bit for each row, for each projection
  i64 flags_end;

  template <typename T = u8>
  DEVICE T* at(i64 offset) const {
    return reinterpret_cast<T*>(memory.data + offset);
  }
};

struct RowScale {
  float value;
  bool overflows;        // If it does, the row is lossy whatever it holds.
  u32 lowest_safe_byte;  // A nonzero block whose scale byte is below this makes the row lossy.
};

DEVICE RowScale row_scale_of(u32 max_scale, float global_scale) {
  const float scale = __fmul_rn(scale_value(MXFP4, max_scale), global_scale);
  if (isnan(scale)) return {scale, false, 0};
  // If the scale underflows, no byte is safe. Rows of zeros often have such a scale, but they have no nonzero block.
  const bool underflows = fabsf(scale) < 0x1p-64f && global_scale != 0.f;
  return {scale, fabsf(scale) > 0x1p64f, underflows ? 256 : max(max_scale, MAX_FP8_SHIFT) - MAX_FP8_SHIFT};
}

DEVICE bool any_nonzero(const u32 (&codes)[4]) { return (codes[0] | codes[1] | codes[2] | codes[3]) & 0x77777777u; }
