// The main loop of gemm.cu's consumers.
#pragma once
#include "gemm_decode.cuh"
#include "wgmma.cuh"

template <int COUNT>
DEVICE void issue_batch(const Stage& stage, int batch, const Fragments& fragments, float (&sums)[COUNT],
                        bool accumulate) {
  const u64 tokens = swizzled_operand(stage.address()) + batch * TOKEN_BOX_BYTES / 16;
  wgmma_fence();
  UNROLL for (int i = 0; i < 4; i++) wgmma<KIND>(sums, fragments[i], tokens + 2 * i, accumulate || i > 0);
  wgmma_commit();
}

// To the assembler, a step's first wait uses the fragments of the step before, which the first step lacks. So it holds
// their registers from the kernel's start, and a loop over tiles of several widths would hold those of them all. This
// use, which never happens, makes it see that they start as zeros in `multiply_steps`.
DEVICE void pretend_to_use(const Fragments& fragments, const Stage& stage) {
  if (__builtin_expect(stage.base == 1, 0)) {
    UNROLL for (int i = 0; i < 16; i++) store_shared_4(stage.base, fragments[i / 4][i % 4]);
  }
}

// Without `accumulate`, the product replaces the sums.
template <int COUNT>
DEVICE void multiply_steps(Decoder<DECODING>& decoder, int steps, Stage& stage, float (&sums)[COUNT], bool accumulate) {
  stage.wait_until_full();
  decoder.load(stage, 0);

  Stage previous = stage;
  Fragments in_flight = {};
  int step = 0;
  do {
    const Stage current = stage;
    UNROLL for (int batch = 0; batch < BATCHES; batch++) {
      Fragments fragments;
      decoder.decode(fragments);
      UNROLL for (int i = 0; i < 16; i++) pin(fragments[i / 4][i % 4]);
      // The next loads go first, so that they pass while the warp waits to issue.
      if (batch + 1 < BATCHES) {
        decoder.load(stage, batch + 1);
      } else {
        previous = stage;
        stage.advance(K_GROUPS);
        if (step + 1 < steps) {
          stage.wait_until_full();
          decoder.load(stage, 0);
        }
      }
      issue_batch(current, batch, fragments, sums, accumulate || batch > 0 || step > 0);
      wgmma_wait<1>();
      if (EXPERTS && batch == 0) pretend_to_use(in_flight, stage);
      UNROLL for (int i = 0; i < 16; i++) in_flight[i / 4][i % 4] = fragments[i / 4][i % 4];
      if (batch == 0 && step > 0) previous.release();  // its last batch has just finished
    }
  } while (++step < steps);
  wgmma_wait<0>();
  previous.release();
  UNROLL for (float& sum : sums) pin(sum);
}

// Moves all but a small remainder of each sum into a bfloat16, which holds the total of earlier runs.
template <int PAIRS>
DEVICE void set_aside(float (&sums)[2 * PAIRS], u32 (&aside)[PAIRS]) {
  UNROLL for (int i = 0; i < PAIRS; i++) {
    const float2 before = widen_pair(BFLOAT16, aside[i]), total = {before.x + sums[2 * i], before.y + sums[2 * i + 1]};
    // Saturation leaves an infinity in the remainder, and not a NaN.
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(aside[i]) : "f"(total.x), "f"(total.y));
    const float2 after = widen_pair(BFLOAT16, aside[i]);
    sums[2 * i] = total.x - after.x, sums[2 * i + 1] = total.y - after.y;
  }
}

// Tensor cores truncate as they accumulate, each time by a share of the running sum. So every RUN_K columns, that
// sum moves to a second set of registers, if the tile has any. `sums` start as zeros.
template <int COUNT>
DEVICE void multiply_segment(Decoder<DECODING>& decoder, int steps, Stage& stage, float (&sums)[COUNT]) {
  static_assert(RUN_K > 0 || (K_GROUPS == 1 && KIND != FLOAT8), "only runs allow for no steps, or scale the sums");
  constexpr int RUN_STEPS = RUN_K / STEP_K;
  if constexpr (RUN_K == 0) {
    multiply_steps(decoder, steps, stage, sums, true);
  } else if constexpr (CONSUMER_REGISTERS < TILE_TOKENS + 96 && KIND != FLOAT8) {  // it has room for half a set
    static_assert(COUNT == 0 || K_GROUPS == 1, "a K group may have no steps");
    u32 aside[COUNT / 2] = {};
    while (true) {
      multiply_steps(decoder, min(steps, RUN_STEPS), stage, sums, true);
      if ((steps -= RUN_STEPS) <= 0) break;
      set_aside(sums, aside);
    }
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
      const float2 pair = widen_pair(BFLOAT16, aside[i]);
      sums[2 * i] += pair.x, sums[2 * i + 1] += pair.y;
    }
  } else {
    constexpr float SCALE = KIND == FLOAT8 ? FOLDED_SUM_SCALE : 1.f;
    float run[COUNT] = {};
    for (; steps > 0; steps -= RUN_STEPS) {
      multiply_steps(decoder, min(steps, RUN_STEPS), stage, run, false);
      UNROLL for (int i = 0; i < COUNT; i++) sums[i] = fmaf(run[i], SCALE, sums[i]);
    }
  }
}

// The same for so many batches, which need not fill their last step. That one's do not overlap each other.
template <int COUNT>
DEVICE void multiply_batches(Decoder<DECODING>& decoder, u32 batches, Stage& stage, float (&sums)[COUNT]) {
  if (batches >= BATCHES) multiply_segment(decoder, batches / BATCHES, stage, sums);
  if (batches % BATCHES == 0) return;
  stage.wait_until_full();
#pragma unroll 1
  for (u32 batch = 0; batch < batches % BATCHES; batch++) {
    Fragments fragments;
    decoder.load(stage, batch);
    decoder.decode(fragments);
    UNROLL for (int i = 0; i < 16; i++) pin(fragments[i / 4][i % 4]);
    issue_batch(stage, batch, fragments, sums, true);
    wgmma_wait<0>();
    UNROLL for (float& sum : sums) pin(sum);
  }
  stage.release();
  stage.advance();
}

template <int WIDTH>
struct Width {
  using Sums = float[WIDTH / 2];
};

// The tensor cores' time grows with an instruction's width, so a tile has code for each of a few.
template <int WIDTH = TILE_TOKENS, typename Action>
DEVICE void at_width(u32 tokens, Action action) {
  if constexpr (WIDTH > NARROWEST) {
    if (tokens <= WIDTH - WIDTH_STEP) return at_width<WIDTH - WIDTH_STEP>(tokens, action);
  }
  action(Width<WIDTH>());
}
