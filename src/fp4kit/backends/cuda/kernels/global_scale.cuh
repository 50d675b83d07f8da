// NVFP4's automatic global scale takes two steps, so that it needs neither atomics nor zeroed memory:
// each block of amax.cu writes one partial maximum, and each warp of quantize.cu reduces them all.
#pragma once
#include "common.cuh"

constexpr int MAX_PARTIAL_MAXIMA = 128;  // mirrored in convert.py

// The bits of non-negative floats sort like the floats.
DEVICE float warp_maximum(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(magnitude)));
}

// Called by a whole warp.
DEVICE float automatic_global_scale(const float* partial_maxima, int count) {
  float amax = 0.f;
  UNROLL for (int i = 0; i < MAX_PARTIAL_MAXIMA; i += 32) {
    amax = fmaxf(amax, partial_maxima[min(i + int(threadIdx.x % 32), count - 1)]);
  }
  amax = warp_maximum(amax);
  return amax == 0.f ? 1.f : fmaxf(__fdiv_rn(amax, 6.f * 448.f), 0x1p-149f);
}
