// The primitives that vectors.h lists, for any little-endian CPU. They are plain arithmetic on bits, which the compiler
// maps to whatever vector instructions the CPU has.

#define REGISTERS 16

// This is not fused, because a fused multiply-add may be a slow library call. So the product is rounded, which makes a
// difference only for float32 activations.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Ints max_ints(Ints a, Ints b) { return blend(a > b, a, b); }
INLINE Ints min_ints(Ints a, Ints b) { return blend(a < b, a, b); }

INLINE Floats decode_codes(Words codes, int i) {
  typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
  // Build two weights of each lane as bfloat16. Any code but zero starts from 0x3F00, which is 0.5. From code 2 on,
  // its three magnitude bits are added to the lowest two bits of the exponent and the highest of the mantissa.
  const Shorts magnitudes = (Shorts)(codes >> 4 * (i % 4)) & 7;
  const Shorts bits = ((magnitudes & (magnitudes > 1)) << 6) + ((magnitudes > 0) & 0x3F00);
  const Words pairs = (Words)bits | (codes << (12 - 4 * (i % 4)) & 0x80008000);
  return (Floats)(i < 4 ? pairs << 16 : pairs & 0xFFFF0000);
}

// A block has two words or four, so a partial vector of four lanes always has two.
INLINE Words load_partial(const u8* address, int count) { return (Words){LOAD(u32, address), LOAD(u32, address + 4)}; }

INLINE Floats lane_scales(const float* scales, Ints blocks) {
  return (Floats)blend(blocks == 0, (Ints)splat(scales[0]), (Ints)splat(scales[1]));
}

INLINE Ints widen_unsigned(Bytes bytes) { return CONVERT(Ints, bytes); }
INLINE Halves widen_signed(Bytes bytes) { return (CONVERT(Halves, bytes) ^ 0x80) - 0x80; }
INLINE Words widen_halves(Halves halves) { return CONVERT(Words, halves); }

INLINE Floats from_float16(Halves bits) {
  const Words wide = widen_halves(bits);
  const Ints magnitudes = (Ints)(wide & 0x7FFF);
  const Ints subnormal = (Ints)(CONVERT(Floats, magnitudes) * 0x1p-24f);
  const Ints normal = ((magnitudes << 13) + ((127 - 15) << 23)) | ((magnitudes >= 0x7C00) & INFINITY_BITS);
  return (Floats)((Words)blend(magnitudes < 0x400, subnormal, normal) | (wide & 0x8000) << 16);
}

INLINE Halves to_float16(Floats values) {
  const Ints magnitudes = magnitude_bits(values);
  const Ints finite = min_ints(magnitudes, (Ints)splat(0x1p16f));
  const Ints normal = (finite - ((127 - 15) << 23) + 0xFFF + (finite >> 13 & 1)) >> 13;
  // The last bit of 0.5 is worth as much as float16's smallest subnormal, so the addition does the rounding.
  const Ints subnormal = (Ints)((Floats)finite + .5f) - (Ints)splat(.5f);
  const Ints bits = blend((Floats)finite < 0x1p-14f, subnormal, normal) | ((magnitudes > INFINITY_BITS) & 0x200);
  return CONVERT(Halves, (Words)bits | ((Words)values >> 16 & 0x8000));
}
