// Stands in for the compiler's header, so that any CPU can test the logic of the AVX-512 and AMX kernels.
// It has only the intrinsics that they use. Each follows the pseudocode in Intel's manual, with its flushing.
#pragma once
#include <math.h>
#include <stdlib.h>

typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef u16 __m512bh __attribute__((vector_size(64)));
typedef int8_t SignedBytes __attribute__((vector_size(16)));
typedef _Float16 Float16s __attribute__((vector_size(32)));

// Builds a vector whose element j is `value`.
#define BUILD(Type, value)                                                      \
  ({                                                                            \
    Type built_;                                                                \
    for (int j = 0; j < sizeof built_ / sizeof built_[0]; j++) built_[j] = (value); \
    built_;                                                                     \
  })

NOINLINE Floats _mm512_fmadd_ps(Floats a, Floats b, Floats c) { return BUILD(Floats, fmaf(a[j], b[j], c[j])); }
NOINLINE Ints _mm512_max_epi32(__m512i a, __m512i b) { return blend((Ints)a > (Ints)b, (Ints)a, (Ints)b); }
NOINLINE Ints _mm512_min_epi32(__m512i a, __m512i b) { return blend((Ints)a < (Ints)b, (Ints)a, (Ints)b); }
NOINLINE Floats _mm512_permutexvar_ps(__m512i i, Floats a) { return BUILD(Floats, a[((Ints)i)[j] & 15]); }
NOINLINE __m512bh _mm512_permutexvar_epi16(__m512i i, __m512i a) {
  return BUILD(__m512bh, ((__m512bh)a)[((__m512bh)i)[j] & 31]);
}
NOINLINE Words _mm512_maskz_loadu_epi32(int mask, const u8* from) {
  return BUILD(Words, mask >> j & 1 ? LOAD(u32, from + 4 * j) : 0);
}
NOINLINE Floats _mm256_loadu_ps(const float* from) { return BUILD(Floats, j < 8 ? from[j] : NAN); }
NOINLINE __m512i _mm512_broadcast_i32x4(__m128i a) { return BUILD(__m512i, a[j % 2]); }
NOINLINE __m512i _mm512_broadcast_i64x4(__m256i a) { return BUILD(__m512i, a[j % 4]); }
NOINLINE __m512i _mm512_castsi256_si512(__m256i a) { return BUILD(__m512i, j < 4 ? a[j] : -1); }
NOINLINE __m512i _mm512_inserti64x4(__m512i a, __m256i b, int half) {
  return BUILD(__m512i, j / 4 == half ? b[j % 4] : a[j]);
}
#define _mm512_castps256_ps512(a) (a)
#define _mm512_cvtepu8_epi32(a) CONVERT(Ints, (Bytes)(a))
#define _mm256_cvtepi8_epi16(a) CONVERT(Halves, (SignedBytes)(a))
#define _mm512_cvtepu16_epi32(a) CONVERT(Words, (Halves)(a))
#define _mm512_cvtph_ps(a) CONVERT(Floats, (Float16s)(a))
#define _mm512_cvtps_ph(a, rounding) CONVERT(Float16s, a)

INLINE float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }
INLINE float from_bf16(u32 bits) { return flushed(LOAD(float, &(u32){bits << 16})); }
INLINE float add_product(float sum, u16 a, u16 b) { return flushed(fmaf(from_bf16(a), from_bf16(b), flushed(sum))); }

NOINLINE Floats _mm512_dpbf16_ps(Floats sums, __m512bh a, __m512bh b) {
  return BUILD(Floats, add_product(add_product(sums[j], a[2 * j + 1], b[2 * j + 1]), a[2 * j], b[2 * j]));
}

// Only registers of 16 rows by 64 bytes are emulated. Using them without that configuration aborts.
static _Thread_local __m512bh* tile_registers;

NOINLINE __m512bh* tile_rows(int tile) {
  if (!tile_registers) abort();
  return tile_registers + 16 * tile;
}
NOINLINE void _tile_loadconfig(const void* config) {
  const u8* bytes = config;
  for (int i = 0; i < 8; i++) {
    if (bytes[0] != 1 || LOAD(u16, bytes + 16 + 2 * i) != 64 || bytes[48 + i] != 16) abort();
  }
  tile_registers = aligned_alloc(64, 8 * 16 * 64);
}
NOINLINE void _tile_release(void) {
  free(tile_registers);
  tile_registers = NULL;
}
NOINLINE void _tile_loadd(int tile, const void* from, i64 stride) {
  for (int r = 0; r < 16; r++) memcpy(tile_rows(tile) + r, (const u8*)from + r * stride, 64);
}
#define _tile_stream_loadd _tile_loadd
NOINLINE void _tile_stored(int tile, void* to, i64 stride) {
  for (int r = 0; r < 16; r++) memcpy((u8*)to + r * stride, tile_rows(tile) + r, 64);
}
NOINLINE void _tile_dpbf16ps(int c_tile, int a_tile, int b_tile) {
  const __m512bh *a = tile_rows(a_tile), *b = tile_rows(b_tile);
  for (int r = 0; r < 16; r++) {
    float sums[32] = {0};  // The even and the odd columns have sums of their own.
    for (int p = 0; p < 16; p++) {
      for (int j = 0; j < 32; j++) sums[j] = add_product(sums[j], a[r][2 * p + j % 2], b[p][j]);
    }
    const Floats c = LOAD(Floats, tile_rows(c_tile) + r);
    STORE(tile_rows(c_tile) + r, BUILD(Floats, flushed(flushed(c[j]) + flushed(sums[2 * j] + sums[2 * j + 1]))));
  }
}
