// What the grouped products share: reading offsets that may be wrong, and the outputs of no group.
#pragma once
#include "product.cuh"

// A group's rows of x. With wrong offsets they may be any, and must not be used.
struct Rows {
  u32 first, end;

  DEVICE Rows(const u32* offsets, u32 group) : first(group ? offsets[group - 1] : 0), end(offsets[group]) {}
  DEVICE bool is_valid(u32 tokens) const { return first <= end && end <= tokens; }  // a negative offset is huge
  DEVICE u32 count() const { return end - first; }
};

// Zeros for the rows past the last group's, or unless all offsets are `valid`, NaN for all. Called by the whole grid.
DEVICE void fill_other_outputs(const LinearArgs& p, bool valid, u32 last_offset) {
#pragma unroll 1
  for (u32 token = (valid ? last_offset : 0) + blockIdx.x; token < p.m; token += gridDim.x) {
#pragma unroll 1
    for (u32 row = threadIdx.x; row < p.n; row += blockDim.x) {
      store_output(p, 0, token, row, valid ? 0.f : NOT_A_NUMBER);
    }
  }
}
