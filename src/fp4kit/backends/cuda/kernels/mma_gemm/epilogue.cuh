// mma_gemm's epilogue. The accumulators pass through shared memory, where the slices of K are added up in a fixed
// order. Each thread then has four neighbouring outputs of a token.
#pragma once
#include "mma_gemm/layout.cuh"

// For each row tile and m-tile, lane (g, t) has tokens 2t and 2t + 1: first for its row in half 0, and then in half 1.
using Accumulators = float[ROW_TILES][M_TILES][4];
// The finished sums of four outputs, for each projection.
using Sums = float4[1 + GATED];

constexpr int OUTPUT_VECTORS = OUTPUT_N / 4;
constexpr float RESIDUAL_SCALE = residual_scale(FORMAT, KIND);

DEVICE u32 k_slice() { return threadIdx.x / 32 / WARPS_N; }

// Returns the lane's row in either half, for one of its warp's row tiles.
DEVICE u32 lane_row(int row_tile) {
  return (threadIdx.x / 32 % WARPS_N * ROW_TILES + row_tile) * 8 + threadIdx.x % 32 / 4;
}

// The CTA must synchronize before it reads `staged`.
DEVICE void stage_scales_and_biases(const LinearArgs& p, const Tile& tile, ScaleAndBias* staged) {
  for (u32 i = threadIdx.x; i < BLOCK_N; i += THREADS) {
    const int half = i / HALF_ROWS;
    staged[i] = load_scale_and_bias(p, tile.projection(half), tile.batch, tile.row(half, i % HALF_ROWS));
  }
}

// Calls `finish(token, sums)` for this thread's share of the first `tokens` tokens, always for the same four rows.
template <typename Finish>
DEVICE void add_slices(const Accumulators& acc, float* buffer, u32 tokens, Finish finish) {
  // The buffer is [slice][token][PITCH], for as many m-tiles at a time as fit. The padding avoids bank conflicts.
  constexpr int PITCH = BLOCK_N + 4;
  constexpr int PASSES = ceil_div(M_TILES, RING_BYTES / (K_SLICES * 8 * PITCH * 4));
  constexpr int PASS_M_TILES = ceil_div(M_TILES, PASSES);
  constexpr int SLICE_FLOATS = 8 * PASS_M_TILES * PITCH;
  constexpr int TOKEN_STRIDE = THREADS / OUTPUT_VECTORS;

  UNROLL for (int first = 0; first < M_TILES; first += PASS_M_TILES) {
    if (first > 0) __syncthreads();
    float* const own = buffer + k_slice() * SLICE_FLOATS + threadIdx.x % 4 * 2 * PITCH + lane_row(0);
    UNROLL for (int m = 0; m < PASS_M_TILES && first + m < M_TILES; m++) {
      UNROLL for (int i = 0; i < 4 * ROW_TILES; i++) {
        own[(8 * m + i % 2) * PITCH + i % 4 / 2 * HALF_ROWS + i / 4 * 8] = acc[i / 4][first + m][i % 4];
      }
    }
    __syncthreads();

    if (threadIdx.x >= TOKEN_STRIDE * OUTPUT_VECTORS) continue;
    const u32 end = min(tokens, min(8 * (first + PASS_M_TILES), BLOCK_M));
#pragma unroll 1
    for (u32 token = 8 * first + threadIdx.x / OUTPUT_VECTORS; token < end; token += TOKEN_STRIDE) {
      const float* const from = buffer + (token - 8 * first) * PITCH + threadIdx.x % OUTPUT_VECTORS * 4;
      Sums sums;
      UNROLL for (int i = 0; i <= GATED; i++) {
        const float4* const parts = reinterpret_cast<const float4*>(from + i * HALF_ROWS);
        sums[i] = parts[0];
        UNROLL for (int slice = 1; slice < K_SLICES; slice++) add(sums[i], parts[slice * SLICE_FLOATS / 4]);
      }
      finish(token, sums);
    }
  }
}

// Four neighbouring weight rows, whose outputs one thread stores.
struct OutputRows {
  ScaleAndBias rows[1 + GATED][4];

  // `staged` points to the first row's entry from `stage_scales_and_biases`.
  DEVICE void read(const ScaleAndBias* staged) {
    UNROLL for (int i = 0; i < 4 * (1 + GATED); i++) rows[i / 4][i % 4] = staged[i / 4 * HALF_ROWS + i % 4];
  }

  DEVICE void load(const LinearArgs& p, u32 batch, u32 first_row) {
    UNROLL for (int i = 0; i < 4 * (1 + GATED); i++) {
      rows[i / 4][i % 4] = load_scale_and_bias(p, i / 4, batch, first_row + i % 4);
    }
  }

  DEVICE void store(const LinearArgs& p, const Schedule& schedule, Extent::Position at, const Sums& sums) const {
    const int batch = at.batch, token = at.row, first_row = at.column;
    float outputs[4];
    u32 not_finite = 0;
    UNROLL for (int e = 0; e < 4; e++) {
      const auto value = [&](int i) { return apply_scales_and_bias(word(sums[i], e), rows[i][e], RESIDUAL_SCALE); };
      outputs[e] = GATED ? swiglu(p, value(0), value(GATED)) : value(0);
      if (WINDOWS && first_row + e < p.n && !is_finite(word(sums[0], e) + word(sums[GATED], e))) not_finite |= 1 << e;
    }

    u8* const to = p.out.at(batch, token, first_row);
    if (schedule.stores_vectors) {
      *reinterpret_cast<uint2*>(to) = {round_to_pair(p.out_kind, outputs[0], outputs[1]),
                                       round_to_pair(p.out_kind, outputs[2], outputs[3])};
    } else {
      UNROLL for (int e = 0; e < 4; e++) {
        if (first_row + e < p.n) store_output(p, to + e * p.out.column, outputs[e]);
      }
    }

    // Compute an output again if its row may have left its window (common/scale_window.cuh).
#pragma unroll 1
    for (; not_finite; not_finite &= not_finite - 1) {
      recompute_output(p, GATED, batch, token, token, first_row + __ffs(not_finite) - 1);
    }
  }
};
