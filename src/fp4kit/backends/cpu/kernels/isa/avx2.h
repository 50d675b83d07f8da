// The primitives that vectors.h lists, for AVX2 with FMA and F16C.
#include <immintrin.h>

#define REGISTERS 16
#define IN_BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints max_ints(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints min_ints(Ints a, Ints b) { return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }

// Two byte shuffles look up the low and the high byte of 32 weights as bfloat16. Unpacking joins those bytes, and a
// shift or a mask then turns eight of the weights into float32.
INLINE Floats decode_codes(Words codes, int i) {
  const __m256i low_table = IN_BOTH_HALVES(0, 0, -128, -64, 0, 64, -128, -64, 0, 0, -128, -64, 0, 64, -128, -64);
  const __m256i high_table = IN_BOTH_HALVES(0, 63, 63, 63, 64, 64, 64, 64, -128, -65, -65, -65, -64, -64, -64, -64);
  // Unpacking moves bytes to other lanes. This shuffle does the inverse first, so each weight ends in its own lane.
  const __m256i order = IN_BOTH_HALVES(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i nibbles = (__m256i)((Words)_mm256_shuffle_epi8((__m256i)codes, order) >> 4 * (i % 2) & 0x0F0F0F0F);
  const __m256i low = _mm256_shuffle_epi8(low_table, nibbles);
  const __m256i high = _mm256_shuffle_epi8(high_table, nibbles);
  const Words pairs = (Words)(i < 4 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high));
  return (Floats)(i % 4 < 2 ? pairs << 16 : pairs & 0xFFFF0000);
}

INLINE Words load_partial(const u8* address, int count) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7};
  return (Words)_mm256_maskload_epi32((const int*)address, (__m256i)(lanes < count));
}

INLINE Floats lane_scales(const float* scales, Ints blocks) {
  const __m128 four = _mm_loadu_ps(scales);
  return _mm256_permutevar_ps(_mm256_set_m128(four, four), (__m256i)blocks);
}

INLINE Ints widen_unsigned(Bytes bytes) { return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((i64)bytes)); }
INLINE Halves widen_signed(Bytes bytes) { return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((i64)bytes)); }
INLINE Words widen_halves(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
INLINE Floats from_float16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
