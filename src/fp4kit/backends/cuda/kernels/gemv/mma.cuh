// Decodes and multiplies one step of a gemv warp, and moves its accumulators to and from shared memory.
#pragma once
#include "common/mma_sync.cuh"
#include "gemv/weight_pipeline.cuh"

// For each 8 tokens, lane (g, t) has the accumulators of tokens 2t and 2t + 1: first for row g, and then for row g + 8.
using Accumulators = float[M_TILES][4];

// Multiplies the lane's eight words of codes in each half, with two mma for each word and each 8 tokens.
//   `x_values(m_tile, w)` returns the eight values of x that word w meets.
//   `apply_scale(pair, half, k16)` scales a decoded pair, which lies in the `k16`th 16 of the lane's 64 columns.
template <typename XValues, typename ApplyScale>
DEVICE void decode_and_multiply(const LaneWeights& weights, XValues x_values, Accumulators& acc,
                                ApplyScale apply_scale) {
  // Tensor cores truncate as they accumulate, so each step starts from zero, and ordinary additions join the steps.
  // There are two chains, so that an mma need not wait for the one before it.
  Accumulators chains[2] = {};
  UNROLL for (int w = 0; w < 8; w++) {
    u32 a[2][4];
    UNROLL for (int half = 0; half < 2; half++) {
      decode_pairs<KIND>(word(weights.codes[half][w / 4], w % 4), a[half]);
      UNROLL for (int i = 0; i < 4; i++) a[half][i] = apply_scale(a[half][i], half, w / 2);
    }
    UNROLL for (int m_tile = 0; m_tile < M_TILES; m_tile++) {
      const uint4 b = x_values(m_tile, w);
      mma<KIND>(chains[0][m_tile], a[0][0], a[1][0], a[0][1], a[1][1], b.x, b.y);
      mma<KIND>(chains[1][m_tile], a[0][2], a[1][2], a[0][3], a[1][3], b.z, b.w);
    }
  }
  UNROLL for (int i = 0; i < 4 * M_TILES; i++) acc[i / 4][i % 4] += chains[0][i / 4][i % 4] + chains[1][i / 4][i % 4];
}

// These two return the scale of one of the lane's two MXFP4 blocks in a row: as a byte, and relative to the row's
// window.
DEVICE u32 mxfp4_scale_byte(const LaneWeights& weights, int half, int block) {
  return __byte_perm(weights.scales[half], 0, byte_selector(block));
}

DEVICE u32 window_offset(const LaneWeights& weights, const u32 (&window_bases)[2], int half, int block) {
  return mxfp4_scale_byte(weights, half, block) - window_bases[half];
}

// Adds one step to `acc`. Only MXFP4 uses the bases of the two rows' windows (common/scale_window.cuh).
template <typename XValues>
DEVICE void multiply_step(const LaneWeights& weights, const u32 (&window_bases)[2], XValues x_values,
                          Accumulators& acc) {
  if constexpr (FORMAT == NVFP4) {
    decode_and_multiply(weights, x_values, acc, [&](u32 pair, int half, int k16) {
      const u32 multipliers = nvfp4_multipliers<KIND>(weights.scales[half] >> k16 / 2 * 16);
      return multiply_broadcast<KIND>(pair, multipliers, k16 % 2);
    });
  } else {
    const auto offset = [&](int half, int block) { return window_offset(weights, window_bases, half, block); };
    const u32 max_offset = max(max(offset(0, 0), offset(0, 1)), max(offset(1, 0), offset(1, 1)));
    if (__builtin_expect(__all_sync(ALL_LANES, max_offset <= MAX_WINDOW_OFFSET<KIND>), 1)) {
      // All the warp's scales lie inside their windows, so one multiplication applies each.
      decode_and_multiply(weights, x_values, acc, [&](u32 pair, int half, int k16) {
        return multiply_broadcast<KIND>(pair, window_multiplier<KIND>(offset(half, k16 / 2)), 0);
      });
    } else {
      decode_and_multiply(weights, x_values, acc, [&](u32 pair, int half, int k16) {
        const u32 factors = multiplier_and_excess<KIND>(mxfp4_scale_byte(weights, half, k16 / 2), window_bases[half]);
        return apply_excess<KIND>(multiply_broadcast<KIND>(pair, factors, 0), factors);
      });
    }
  }
}

// Calls `visit(two accumulators, their float2 in the partial)` for those of the lane's tokens that the partial has room
// for.
template <typename Visit>
DEVICE void visit_partial(Accumulators& acc, u32 token_vectors, float4* partial, Visit visit) {
  const u32 g = threadIdx.x % 32 / 4;
  const u32 t = threadIdx.x % 4;
  UNROLL for (int m_tile = 0; m_tile < M_TILES; m_tile++) {
    const u32 vector = 2 * m_tile + t / 2;
    UNROLL for (int half = 0; half < 2; half++) {
      float2* const stored = reinterpret_cast<float2*>(partial + 16 * vector + g + 8 * half) + t % 2;
      if (vector < token_vectors) visit(acc[m_tile] + 2 * half, *stored);
    }
  }
}

DEVICE void store_partial(Accumulators& acc, u32 token_vectors, float4* partial) {
  visit_partial(acc, token_vectors, partial, [](float* two, float2& stored) { stored = {two[0], two[1]}; });
}

DEVICE void load_partial(Accumulators& acc, u32 token_vectors, float4* partial) {
  visit_partial(acc, token_vectors, partial, [](float* two, float2 stored) {
    two[0] = stored.x;
    two[1] = stored.y;
  });
}
