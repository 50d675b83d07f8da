// The micro-kernel of bf16_tile.h for AVX-512 BF16. vdpbf16ps multiplies a broadcast pair of weights by the same pair
// of columns of a strip's 16 tokens.

#define ACCUMULATORS 16  // So many independent sums cover the instruction's latency.

INLINE void begin_multiplying(void) {}
INLINE void end_multiplying(void) {}

INLINE void multiply_strips(int strips, const Bf16Weights w, const u16* x, i64 columns, StripSums acc[]) {
  const int nr = ACCUMULATORS / strips;
  for (int first = 0; first < BF16_NR; first += nr) {
    // The sums start from zero, because the instruction rounds after every product, and a long chain would drift.
    Floats sums[ACCUMULATORS] = {0};
    for (i64 k = 0; k < columns; k += 2) {
      __m512bh tokens[2];
      UNROLL for (int s = 0; s < strips; s++) tokens[s] = LOAD(__m512bh, x + (s * columns + k) * STRIP_M);
      UNROLL for (int r = 0; r < nr; r++) {
        const __m512bh pair = (__m512bh)splat_int(LOAD(int32_t, &w[first + r][k]));
        UNROLL for (int s = 0; s < strips; s++) sums[s * nr + r] = _mm512_dpbf16_ps(sums[s * nr + r], tokens[s], pair);
      }
    }
    UNROLL for (int s = 0; s < strips; s++) {
      UNROLL for (int r = 0; r < nr; r++) STORE(acc[s][first + r], LOAD(Floats, acc[s][first + r]) + sums[s * nr + r]);
    }
  }
}
