// The main loop of gemm's consumers. Each function wraps the one before it:
//
//   mainloop             Multiplies k-tiles, and decodes each chunk while the tensor cores work on the one before.
//   promoting_mainloop   Runs that in pieces of PROMOTE_K columns, for accuracy.
//   chunked_mainloop     Also takes a last k-tile of which only some chunks exist. Only grouped_gemm uses it.
#pragma once
#include "gemm/weight_decoder.cuh"
#include "gemm/wgmma.cuh"

// The compiler does not know that wgmma writes its accumulators later. Without this after each wait, it could move
// their first use above that wait.
template <int COUNT>
DEVICE void pin(float (&acc)[COUNT]) {
  UNROLL for (float& value : acc) pin(value);
}

// Issues a chunk's wgmma instructions as one group. Each takes the next 32 bytes of every token.
template <int COUNT>
DEVICE void issue_chunk(const Stage& stage, int chunk, const WeightFragments& weights, float (&acc)[COUNT],
                        bool accumulate) {
  const int offset = chunk * CHUNK_K / X_BOX_K * X_BOX_BYTES + chunk * CHUNK_K % X_BOX_K;
  const u64 x = smem_descriptor(stage.base) + u64(u32(stage.index)) * (STAGE_BYTES / 16) + offset / 16;
  wgmma_fence();
  UNROLL for (int i = 0; i < CHUNK_WGMMAS; i++) {
    wgmma<WEIGHT_KIND, KIND>(acc, weights[i], x + 2 * i, accumulate || i > 0);
  }
  wgmma_commit();
}

// Works round the assembler's register allocation. Without it, grouped_gemm spills or serializes its wgmma.
//
// wgmma reads its registers after it is issued, so the assembler keeps the previous k-tile's fragments alive until the
// next k-tile's first wait. The first k-tile has no previous one. The assembler then finds no place where those
// registers are written, and reserves them from the kernel's start, one set for every wgmma N.
//
// This store never runs, because `stage.base` is aligned and so never 1. But it reads the fragments, which `mainloop`
// sets to zeros before its loop, and so their live range starts there.
DEVICE void pretend_to_use(const WeightFragments& fragments, const Stage& stage) {
  if (__builtin_expect(stage.base == 1, 0)) {
    UNROLL for (int i = 0; i < 4 * CHUNK_WGMMAS; i++) store_shared_4(stage.base, fragments[i / 4][i % 4]);
  }
}

// Multiplies one or more k-tiles, starting at `stage`. Unless `accumulate` is set, the result replaces `acc`.
template <int COUNT>
DEVICE void mainloop(WeightDecoder<DECODING>& decoder, int k_tiles, Stage& stage, float (&acc)[COUNT],
                     bool accumulate) {
  // Prologue: load the first chunk's codes.
  stage.wait_until_full();
  decoder.load(stage, 0);

  Stage previous = stage;
  WeightFragments in_flight = {};  // only `pretend_to_use` reads these
  bool is_first = true;
  do {
    const Stage current = stage;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      // 1. Decode this chunk. The tensor cores are working on the previous one. The next stage's barrier takes tens of
      // clocks to answer, so it is asked first. The last k-tile asks its own again, since a branch would delay that.
      const bool is_last = chunk + 1 == CHUNKS;
      const bool has_next = !is_last || k_tiles > 1;
      if (is_last) stage.advance(has_next ? K_SLICES : 0);
      const bool next_is_full = is_last && stage.is_full();
      WeightFragments weights;
      decoder.decode(weights, chunk);
      pin(weights);

      // 2. Load the next chunk's codes, which may be in the next stage. They arrive while the warp waits to issue.
      if (is_last) previous = current;
      if (has_next) {
        if (is_last && __builtin_expect(!next_is_full, 0)) stage.wait_until_full();
        decoder.load(stage, (chunk + 1) % CHUNKS);
      }

      // 3. Issue this chunk, and wait for the previous one, whose registers the next decoding will take.
      issue_chunk(current, chunk, weights, acc, accumulate || chunk > 0 || !is_first);
      wgmma_wait<1>();
      if (MOE && chunk == 0) pretend_to_use(in_flight, stage);
      UNROLL for (int i = 0; i < 4 * CHUNK_WGMMAS; i++) in_flight[i / 4][i % 4] = weights[i / 4][i % 4];

      // 4. If the chunk that just finished was the last of its stage, release that stage to the producers.
      if (chunk == 0 && !is_first) previous.release();
    }
    is_first = false;
  } while (--k_tiles > 0);

  // Drain: wait for the last chunk, and release its stage.
  wgmma_wait<0>();
  previous.release();
  stage.advance(K_SLICES);
  pin(acc);
}

// Moves each accumulator to a total in bfloat16. What that cannot hold stays behind, so nothing is lost, and the
// accumulator is small again.
template <int PAIRS>
DEVICE void promote_to_bfloat16(float (&acc)[2 * PAIRS], u32 (&totals)[PAIRS]) {
  UNROLL for (int i = 0; i < PAIRS; i++) {
    // The conversion saturates. Otherwise an infinite total would leave Inf - Inf behind, which is NaN.
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(totals[i]) : "f"(acc[2 * i]), "f"(acc[2 * i + 1]));
    const float2 total = widen_pair(BFLOAT16, totals[i]);
    acc[2 * i] -= total.x;
    acc[2 * i + 1] -= total.y;
  }
}

template <int PAIRS>
DEVICE void add_totals(float (&acc)[2 * PAIRS], const u32 (&totals)[PAIRS]) {
  UNROLL for (int i = 0; i < PAIRS; i++) {
    const float2 total = widen_pair(BFLOAT16, totals[i]);
    acc[2 * i] += total.x;
    acc[2 * i + 1] += total.y;
  }
}

// Multiplies `k_tiles` k-tiles into `acc`, which must start as zeros.
//
// Tensor cores truncate as they accumulate, and each time they lose a fraction of the running sum. So after every
// PROMOTE_K columns, the accumulators are "promoted": ordinary additions move them to a second set of registers.
template <int COUNT>
DEVICE void promoting_mainloop(WeightDecoder<DECODING>& decoder, int k_tiles, Stage& stage, float (&acc)[COUNT]) {
  static_assert(PROMOTE_K > 0 || K_SLICES == 1, "only the last branch allows a slice without k-tiles");
  constexpr int PROMOTE_K_TILES = PROMOTE_K / BLOCK_K;
  if constexpr (PROMOTE_K == 0) {
    // The tile has no registers for a second set. gemm_config.py chooses it only where K is short enough.
    mainloop(decoder, k_tiles, stage, acc, true);
  } else if constexpr (CONSUMER_REGISTERS < BLOCK_M + (IN_FP8 ? 48 : 96)) {
    // Two sets take BLOCK_M registers, and the rest of the loop takes about 96, or 48 in FP8. This tile has registers
    // for only half a second set, so the totals are bfloat16 pairs. COUNT is never 0, but it delays the assertion until
    // this branch is instantiated.
    static_assert(COUNT == 0 || K_SLICES == 1, "this branch needs at least one k-tile, and a slice may have none");
    u32 totals[COUNT / 2] = {};
    for (int done = 0;; done += PROMOTE_K_TILES) {
      mainloop(decoder, min(k_tiles - done, PROMOTE_K_TILES), stage, acc, true);
      if (done > 0) add_totals(acc, totals);
      if (done + PROMOTE_K_TILES >= k_tiles) break;
      promote_to_bfloat16(acc, totals);
    }
  } else {
    // The tile has registers for a whole second set.
    float partial[COUNT] = {};
    for (; k_tiles > 0; k_tiles -= PROMOTE_K_TILES) {
      mainloop(decoder, min(k_tiles, PROMOTE_K_TILES), stage, partial, false);
      UNROLL for (int i = 0; i < COUNT; i++) acc[i] += partial[i];
    }
  }
}

// Works like `promoting_mainloop`, but counts K in chunks, so that a last k-tile multiplies only the columns that
// exist. The chunks of such a k-tile run in a rolled loop without overlap, which keeps the code small.
template <int COUNT>
DEVICE void chunked_mainloop(WeightDecoder<DECODING>& decoder, u32 chunks, Stage& stage, float (&acc)[COUNT]) {
  // The loop below adds straight to the totals, which FP8 tensor cores would truncate. So FP8 takes whole k-tiles.
  if (IN_FP8) return promoting_mainloop(decoder, ceil_div(chunks, CHUNKS), stage, acc);
  if (chunks >= CHUNKS) promoting_mainloop(decoder, chunks / CHUNKS, stage, acc);
  if (chunks % CHUNKS == 0) return;
  stage.wait_until_full();
#pragma unroll 1
  for (u32 chunk = 0; chunk < chunks % CHUNKS; chunk++) {
    WeightFragments weights;
    decoder.load(stage, chunk);
    decoder.decode(weights, chunk);
    pin(weights);
    issue_chunk(stage, chunk, weights, acc, true);
    wgmma_wait<0>();
    pin(acc);
  }
  stage.release();
  stage.advance();
}

// A tag that carries a wgmma N into a generic lambda.
template <int N>
struct WgmmaN {
  using Accumulators = float[N / 2];
};

// Calls `action(WgmmaN<N>())` for the smallest compiled N that holds `tokens`. The tensor cores' time grows with N, so
// a tile with 100 tokens should pay for 104 and not for 128.
template <int N = BLOCK_M, typename Action>
DEVICE void dispatch_wgmma_n(u32 tokens, Action action) {
  if constexpr (N > MIN_WGMMA_N) {
    if (tokens <= N - WGMMA_N_STEP) return dispatch_wgmma_n<N - WGMMA_N_STEP>(tokens, action);
  }
  action(WgmmaN<N>());
}
