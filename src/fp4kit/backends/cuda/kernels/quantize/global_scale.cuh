// Computes NVFP4's automatic global scale. It takes two steps, so that it needs neither atomics nor zeroed memory:
// each CTA of amax.cu writes one partial maximum, and each warp of quantize.cu reduces them all.
#pragma once
#include "common/types.cuh"

constexpr int MAX_PARTIAL_MAXIMA = 128;  // mirrored in convert.py

// The bits of non-negative floats sort like the floats, so one integer reduction finds their maximum.
DEVICE float warp_maximum(float magnitude) {
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(magnitude)));
}

// Returns the scale that maps the tensor's amax to the largest code (6) times the largest E4M3 scale (448).
// The whole warp must call it.
DEVICE float automatic_global_scale(const float* partial_maxima, int count) {
  float amax = 0.f;
  UNROLL for (int i = 0; i < MAX_PARTIAL_MAXIMA; i += 32) {
    amax = fmaxf(amax, partial_maxima[min(i + int(threadIdx.x % 32), count - 1)]);
  }
  amax = warp_maximum(amax);
  return amax == 0.f ? 1.f : fmaxf(__fdiv_rn(amax, 6.f * 448.f), 0x1p-149f);
}
