// The primitives that vectors.h lists, for AVX-512 F, BW, DQ and VL.
#include <immintrin.h>

#define REGISTERS 32

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints max_ints(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Ints min_ints(Ints a, Ints b) { return (Ints)_mm512_min_epi32((__m512i)a, (__m512i)b); }

// One permute looks up 16 weights. It ignores all but the low nibble of each lane, so no mask is needed.
INLINE Floats decode_codes(Words codes, int i) {
  const Floats table = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
  return _mm512_permutexvar_ps((__m512i)(codes >> 4 * i), table);
}

INLINE Words load_partial(const u8* address, int count) {
  return (Words)_mm512_maskz_loadu_epi32((1u << count) - 1, address);
}

INLINE Floats lane_scales(const float* scales, Ints blocks) {
  return _mm512_permutexvar_ps((__m512i)blocks, _mm512_castps256_ps512(_mm256_loadu_ps(scales)));
}

INLINE Ints widen_unsigned(Bytes bytes) { return (Ints)_mm512_cvtepu8_epi32((__m128i)bytes); }
INLINE Halves widen_signed(Bytes bytes) { return (Halves)_mm256_cvtepi8_epi16((__m128i)bytes); }
INLINE Words widen_halves(Halves halves) { return (Words)_mm512_cvtepu16_epi32((__m256i)halves); }
INLINE Floats from_float16(Halves bits) { return _mm512_cvtph_ps((__m256i)bits); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
