// Quantizes one step of floats to scale bytes and codes. It does the reference's own float32 operations, in the same
// order, so the bytes are the same.
//
// The floats are in step order (see vectors.h), so a lane's eight values make one word of codes. A block covers two
// lanes in NVFP4 and four in MXFP4, and each of those lanes holds its own copy of the block's maximum and scale.
#pragma once
#include "decode.h"

// These are patterns for SHUFFLE.
#define NEIGHBOUR(j) ((j) ^ 1)
#define OTHER_PAIR(j) ((j) ^ 2)
#define FIRST_OF_PAIR(j) ((j) & ~1)
#define FIRST_OF_FOUR(j) ((j) & ~3)

// Returns, in each lane, the bits of the largest magnitude of that lane's block.
INLINE Ints block_maxima(Kind format, const Floats values[8]) {
  Ints maxima = magnitude_bits(values[0]);
  UNROLL for (int i = 1; i < 8; i++) maxima = max_ints(maxima, magnitude_bits(values[i]));
  maxima = max_ints(maxima, SHUFFLE(maxima, maxima, NEIGHBOUR));
  return format == NVFP4 ? maxima : max_ints(maxima, SHUFFLE(maxima, maxima, OTHER_PAIR));
}

// Takes the float32 bits of magnitudes that lie in the range of a small float type, such as E4M3 or E2M1. Returns that
// type's bits for them, rounded to nearest even. `lowest_exponent` is that of its smallest normal number.
INLINE Ints round_to_small_float(Ints magnitudes, int mantissa_bits, int lowest_exponent) {
  const int lowest = (127 + lowest_exponent) << 23;
  const int dropped_bits = 23 - mantissa_bits;
  const Ints binade = max_ints(magnitudes & INFINITY_BITS, splat_int(lowest));
  // The anchor is the power of two whose last bit is worth as much as the small type's last bit in this binade.
  // Adding it does the rounding, and leaves the significand in the sum's low bits. The last term adds the exponent.
  const Ints anchor = binade + (dropped_bits << 23);
  return (Ints)((Floats)magnitudes + (Floats)anchor) - anchor + ((binade - lowest) >> dropped_bits);
}

// NVFP4's scale maps the block's maximum to the largest code, 6. A block of zeros gets the scale 1, whose byte is 0x38.
INLINE Ints e4m3_scale_bytes(Ints maxima, float global_scale) {
  const Ints ratios = (Ints)((Floats)maxima / (6 * global_scale));
  const Ints clamped = min_ints(max_ints(ratios, (Ints)splat(0x1p-9f)), (Ints)splat(448));
  return blend(maxima == 0, splat_int(0x38), round_to_small_float(clamped, 3, -6));
}

// MXFP4's scale is the exponent of the block's maximum minus 2, which is the exponent of the largest code. The rule
// rounds it up if adding `rule_carry` to the maximum's bits raises the exponent.
INLINE Ints e8m0_scale_bytes(Ints maxima, int rule_carry) {
  return max_ints((Ints)(((Words)maxima + rule_carry) >> 23) - 2, splat_int(0));
}

// Decodes one scale byte in each lane. The quantizer's own bytes are never negative.
INLINE Floats decode_lane_scales(Kind format, Ints bytes) {
  return format == NVFP4 ? decode_e4m3(CONVERT(Halves, bytes)) : decode_e8m0(bytes);
}

// Returns the step's codes.
INLINE Words encode_step(const Floats values[8], Floats divisors) {
  Words codes = {0};
  UNROLL for (int i = 0; i < 8; i++) {
    // A zero keeps its sign and stays zero, even if the divisor has underflowed and the quotient is NaN.
    const Ints quotients = min_ints(magnitude_bits(values[i] / divisors), (Ints)splat(6)) & (values[i] != 0);
    codes |= ((Words)round_to_small_float(quotients, 1, 0) | ((Words)values[i] >> 28 & 8)) << 4 * i;
  }
  return codes;
}

// This is the rule "mse". It tries scale bytes near the default one, and returns for each block the one that gives the
// least squared error. The default is tried first, so it wins ties.
NOINLINE Ints least_squares_scale_bytes(Kind format, const Floats values[8], Ints default_bytes, float global_scale) {
  static const int e4m3_offsets[] = {0, -2, -1, 1, 2, 3, 4, 5, 6};
  static const int e8m0_offsets[] = {0, -1, 1};
  const int lanes_per_block = format == NVFP4 ? 2 : 4;
  const int lowest = format == NVFP4 ? 1 : 0;
  const int highest = format == NVFP4 ? 0x7E : 0xFE;
  Ints best = default_bytes;
  Doubles least = (Doubles){0} + __builtin_inf();
  for (int tried = 0; tried < (format == NVFP4 ? 9 : 3); tried++) {
    // Quantize with this candidate.
    const int offset = (format == NVFP4 ? e4m3_offsets : e8m0_offsets)[tried];
    const Ints bytes = min_ints(max_ints(default_bytes + offset, splat_int(lowest)), splat_int(highest));
    const Floats scales = decode_lane_scales(format, bytes);
    const Words codes = encode_step(values, scales * global_scale);

    // Add up the squared errors `e`. The order is pairwise, as on every other device, so that all choose alike.
    Doubles e[8];
    UNROLL for (int i = 0; i < 8; i++) {
      e[i] = CONVERT(Doubles, decode_codes(codes, i) * scales * global_scale) - CONVERT(Doubles, values[i]);
      e[i] *= e[i];
    }
    const Doubles sums = ((e[0] + e[1]) + (e[2] + e[3])) + ((e[4] + e[5]) + (e[6] + e[7]));

    // Keep each block's best candidate in its first lane.
    for (int j = 0; j < LANES; j += lanes_per_block) {
      const double error = sums[j] + sums[j + 1] + (format == NVFP4 ? 0 : sums[j + 2] + sums[j + 3]);
      const bool better = error < least[j];
      least[j] = better ? error : least[j];
      best[j] = better ? bytes[j] : best[j];
    }
  }

  // Copy it to the block's other lanes.
  best = SHUFFLE(best, best, FIRST_OF_PAIR);
  return format == NVFP4 ? best : SHUFFLE(best, best, FIRST_OF_FOUR);
}
