// The rule "mse": of the scale bytes near the default one, it keeps the one whose codes have the least squared error.
//
// Two candidates can differ in only the last bit of their errors. So each error is computed as the reference does it,
// in float64 and in the same order, with the intrinsics that the compiler never contracts into FMAs.
#pragma once
#include "quantize/encode.cuh"

// Adds up the COUNT terms from FIRST on, as a balanced tree.
template <int COUNT, int FIRST = 0, typename Term>
DEVICE double pairwise_sum(Term term) {
  if constexpr (COUNT == 1) {
    return term(FIRST);
  } else {
    return __dadd_rn(pairwise_sum<COUNT / 2, FIRST>(term), pairwise_sum<COUNT / 2, FIRST + COUNT / 2>(term));
  }
}

template <Kind TO, int COUNT>
DEVICE double squared_error(const float (&values)[COUNT], const Quantized<COUNT>& block, float global_scale) {
  const float scale = scale_value(TO, block.scale);
  return pairwise_sum<COUNT>([&](int i) {
    const float unscaled = __fmul_rn(code_value(block.codes.words[i / 8], i % 8), scale);
    const float restored = TO == NVFP4 ? __fmul_rn(unscaled, global_scale) : unscaled;
    const double difference = __dsub_rn(restored, values[i]);
    return __dmul_rn(difference, difference);
  });
}

// `start` is the default rule's scale byte, and must not be NaN. It wins a tie, and otherwise the lowest byte does.
template <Kind TO, int COUNT>
DEVICE Quantized<COUNT> least_squares(const float (&values)[COUNT], float amax, int start, float global_scale) {
  // The offsets are those of _MSE_OFFSETS in reference/encoding.py. `mxfp4_codes` cannot take the byte 254, but that
  // one cannot win: it is tried only for a block whose amax it would restore as infinity.
  const int first = TO == NVFP4 ? max(start - 2, 1) : max(start - 1, 0);
  const int last = TO == NVFP4 ? min(start + 6, 0x7E) : min(start + 1, 253);

  Quantized<COUNT> best = {};
  double least = __longlong_as_double(0x7FF0000000000000);  // This is infinity.
  _Pragma("unroll 1") for (int scale = first; scale <= last; scale++) {
    Quantized<COUNT> candidate = {{}, u32(scale)};
    if constexpr (TO == NVFP4) {
      candidate.codes = nvfp4_codes(values, amax, scale, global_scale);
    } else {
      candidate.codes = mxfp4_codes(values, scale);
    }
    const double error = squared_error<TO>(values, candidate, global_scale);
    // The error is NaN only if a block of zeros has an unusable global scale. That block keeps `start` too.
    if (scale == start ? !(error > least) : error < least) {
      best = candidate;
      least = error;
    }
  }
  return best;
}
