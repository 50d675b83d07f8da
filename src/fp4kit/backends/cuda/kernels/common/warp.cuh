// Operations that all 32 lanes of a warp call together.
#pragma once
#include "common/types.cuh"

// Returns the sum of the values of lanes 0 up to and including this one.
DEVICE u32 warp_inclusive_sum(u32 sum) {
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    sum += threadIdx.x % 32 >= distance ? earlier : 0;
  }
  return sum;
}

// Returns a value that is already the same in all lanes, in a way that proves this to the assembler. The assembler can
// then use uniform registers for it, and knows that a branch on it does not diverge.
template <typename T>
DEVICE T warp_uniform(T value) {
  return __shfl_sync(ALL_LANES, value, 0);
}
