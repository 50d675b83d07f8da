// What the grouped kernels share. A "group" is a range of tokens that has its own weights, and `offsets[g]` is where
// group g ends. The offsets live on the device, so the kernels themselves must check them.
#pragma once
#include "common/linear_args.cuh"

// One group's tokens. They must not be used unless they are valid.
struct GroupTokens {
  u32 first, end;

  DEVICE GroupTokens(const u32* offsets, u32 group) : first(group ? offsets[group - 1] : 0), end(offsets[group]) {}

  // A negative offset reads as a huge unsigned one, and so fails too.
  DEVICE bool is_valid(u32 m) const { return first <= end && end <= m; }
  DEVICE u32 count() const { return end - first; }
};

// Writes the outputs that belong to no group. If the offsets are valid, those are the outputs of the tokens past the
// last group, which become zeros. Otherwise they are all outputs, which become NaN. The whole grid must call it.
DEVICE void fill_ungrouped_outputs(const LinearArgs& p, bool valid, u32 last_offset) {
#pragma unroll 1
  for (u32 token = (valid ? last_offset : 0) + blockIdx.x; token < p.m; token += gridDim.x) {
#pragma unroll 1
    for (u32 row = threadIdx.x; row < p.n; row += blockDim.x) {
      store_output(p, 0, token, row, valid ? 0.f : NOT_A_NUMBER);
    }
  }
}
