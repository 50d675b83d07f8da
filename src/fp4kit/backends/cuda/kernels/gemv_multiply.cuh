// How a warp of gemv.cu multiplies one step, and leaves its sums in shared memory.
#pragma once
#include "gemv_ring.cuh"

DEVICE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                      \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (KIND == BFLOAT16) MMA("bf16");
  else MMA("f16");
#undef MMA
}

using Sums = float[TOKEN_TILES][4];

// `tokens` takes a tile of them and one of the lane's eight words of codes, and gives the values that those meet.
// `scale` takes a decoded pair, its half of the tile, and which 16 of the lane's 64 columns it lies in.
template <typename Tokens, typename Scale>
DEVICE void multiply_decoded(const Step& step, Tokens tokens, Sums& sums, Scale scale) {
  // Tensor cores truncate as they accumulate, so ordinary additions join the steps. With two sets, an mma need not
  // wait for the one before.
  Sums runs[2] = {};
  UNROLL for (int w = 0; w < 8; w++) {
    u32 a[2][4];
    UNROLL for (int half = 0; half < 2; half++) {
      decode_pairs<KIND>(word(step.codes[half][w / 4], w % 4), a[half]);
      UNROLL for (int i = 0; i < 4; i++) a[half][i] = scale(a[half][i], half, w / 2);
    }
    UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
      const uint4 b = tokens(tile, w);
      mma(runs[0][tile], a[0][0], a[1][0], a[0][1], a[1][1], b.x, b.y);
      mma(runs[1][tile], a[0][2], a[1][2], a[0][3], a[1][3], b.z, b.w);
    }
  }
  UNROLL for (int i = 0; i < 4 * TOKEN_TILES; i++) sums[i / 4][i % 4] += runs[0][i / 4][i % 4] + runs[1][i / 4][i % 4];
}

// `bottoms` are those of the two halves' windows (window.cuh).
template <typename Tokens>
DEVICE void multiply_step(const Step& step, const u32 (&bottoms)[2], Tokens tokens, Sums& sums) {
  if constexpr (FORMAT == NVFP4) {
    multiply_decoded(step, tokens, sums, [&](u32 pair, int half, int sixteen) {
      return multiply_by_half<KIND>(pair, nvfp4_multipliers<KIND>(step.scales[half] >> sixteen / 2 * 16), sixteen % 2);
    });
  } else {
    const auto e8m0 = [&](int half, int group) { return __byte_perm(step.scales[half], 0, byte_selector(group)); };
    const auto height = [&](int half, int group) { return e8m0(half, group) - bottoms[half]; };
    const u32 highest = max(max(height(0, 0), height(0, 1)), max(height(1, 0), height(1, 1)));
    if (__builtin_expect(__all_sync(~0u, highest <= WINDOW_TOP<KIND>), 1)) {
      multiply_decoded(step, tokens, sums, [&](u32 pair, int half, int sixteen) {
        return multiply_by_half<KIND>(pair, window_multiplier<KIND>(height(half, sixteen / 2)), 0);
      });
    } else {
      multiply_decoded(step, tokens, sums, [&](u32 pair, int half, int sixteen) {
        const u32 factors = multiplier_and_excess<KIND>(e8m0(half, sixteen / 2), bottoms[half]);
        return apply_excess<KIND>(multiply_by_half<KIND>(pair, factors, 0), factors);
      });
    }
  }
}

// The visitor takes each two of a lane's sums that have a place in `partial`, and that place.
template <typename Visitor>
DEVICE void visit_places(Sums& sums, u32 quads, float4* partial, Visitor visitor) {
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
    const u32 quad = 2 * tile + t / 2;
    UNROLL for (int half = 0; half < 2; half++) {
      float2* const place = reinterpret_cast<float2*>(partial + 16 * quad + g + 8 * half) + t % 2;
      if (quad < quads) visitor(sums[tile] + 2 * half, *place);
    }
  }
}

DEVICE void flush_sums(Sums& sums, u32 quads, float4* partial) {
  visit_places(sums, quads, partial, [](float* two, float2& place) { place = {two[0], two[1]}; });
}

DEVICE void restore_sums(Sums& sums, u32 quads, float4* partial) {
  visit_places(sums, quads, partial, [](float* two, float2 place) { two[0] = place.x, two[1] = place.y; });
}
