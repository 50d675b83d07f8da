// The two ways in which gemm.cu turns a tile's sums into outputs.
#pragma once
#include "gemm_tile.cuh"

// wgmma's layout: sum 4 * j + 2 * half + e of lane (g, t) belongs to row g + 8 * half and token 8 * j + 2 * t + e.
using Sums = float[ROW_TILES][TILE_TOKENS / 2];

constexpr float DEFICIT = weight_deficit(FORMAT, KIND);

// Before the main loop, lane (g, t) fetches the terms of the t-th of the lines that lanes (g, *) share.
DEVICE int line_for_terms() {
  const int slot = threadIdx.x % (2 * ROW_TILES);
  return line_of(threadIdx.x / 32, threadIdx.x % 32 / 4, slot / 2, slot % 2);
}

// Straight from registers, so that the producers can fill the stages for the next tile meanwhile. Needs an
// unsplit K, 16-bit outputs in aligned pairs, and one global scale for all tokens.
DEVICE void store_directly(const Product& p, const Tile& tile, const Sums& sums, RowTerms own_terms, float global_scale) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  RowTerms terms[ROW_TILES][2];
  UNROLL for (int slot = 0; slot < 2 * ROW_TILES; slot++) {
    terms[slot / 2][slot % 2] = {__shfl_sync(~0u, own_terms.global_scale, slot, 4), __shfl_sync(~0u, own_terms.bias, slot, 4)};
  }
  const float token_scale = global_scale * DEFICIT;
  const int first_token = tile.first_token + 2 * t, first_row = tile.first_row + line_of(warp, g, 0, 0);
  u8* const first_output = p.out.at(tile.batch, first_token, first_row);

  UNROLL for (int i = 0; i < TILE_TOKENS / 4; i++) {
    const int token = i / 2 * 8 + i % 2;
    const auto finished = [&](int row_tile, int half) {
      return finish_sum(sums[row_tile][i / 2 * 4 + 2 * half + i % 2], terms[row_tile][half], token_scale);
    };
    const auto store = [&](int row, auto bits) {
      if (first_token + token < p.tokens && first_row + row < p.rows) {
        *reinterpret_cast<decltype(bits)*>(first_output + token * p.out.row + 2 * row) = bits;
      }
    };
    if constexpr (GATED) {
      const auto gated = [&](int row_tile) { return swiglu(finished(row_tile, 0), finished(row_tile, 1)); };
      if constexpr (ROW_TILES == 1) store(0, u16(round_to_pair(p.out_kind, gated(0), 0.f)));
      else store(0, round_to_pair(p.out_kind, gated(0), gated(ROW_TILES - 1)));
    } else {
      UNROLL for (int r = 0; r < ROW_TILES; r++) store(16 * r, round_to_pair(p.out_kind, finished(r, 0), finished(r, 1)));
    }
  }
}

constexpr int MAX_SPLIT = 8;  // the largest portable cluster

// Four adjacent lines' sums for one staged token, added over the cluster in a fixed order.
DEVICE void add_cluster_sums(int split, int staged_token, int line, float (&totals)[4]) {
  const u32 address = shared_address(shared) + 4 * (staged_token * SUM_PITCH + line);
  float4 parts[MAX_SPLIT];
  UNROLL for (int rank = 0; rank < MAX_SPLIT; rank++) parts[rank] = rank < split ? load_from_cluster(address, rank) : float4{};
  UNROLL for (const float4& part : parts) totals[0] += part.x, totals[1] += part.y, totals[2] += part.z, totals[3] += part.w;
}

// Through shared memory, each block of the cluster finishing a share of the tokens. Takes any output.
DEVICE void store_through_cluster(const Product& p, const Schedule& schedule, int rank, const Tile& tile, const Sums& sums,
                                  RowTerms own_terms, float global_scale) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  RowTerms* terms = reinterpret_cast<RowTerms*>(shared + TERMS_OFFSET);
  if (t < 2 * ROW_TILES) terms[line_for_terms()] = own_terms;
  sync_threads<CONSUMER_THREADS>();  // other warps may still be reading the stages
  UNROLL for (int r = 0; r < ROW_TILES; r++) {
    UNROLL for (int i = 0; i < TILE_TOKENS / 2; i++) {
      reinterpret_cast<float*>(shared)[(i / 4 * 8 + 2 * t + i % 2) * SUM_PITCH + line_of(warp, g, r, i / 2 % 2)] = sums[r][i];
    }
  }
  sync_cluster();

  constexpr int THREADS_PER_TOKEN = TILE_ROWS / 4, TOKENS_PER_PASS = CONSUMER_THREADS / THREADS_PER_TOKEN;
  const int line = threadIdx.x % THREADS_PER_TOKEN * 4, row = tile.first_row + line;
  const int part_bits = schedule.parts - 1, first_token = tile.first_token >> part_bits;
  const int tokens = min(TILE_TOKENS >> part_bits, p.tokens - first_token);
  const bool packed = p.out_kind != FLOAT32 && p.out.column == 2 && row + 4 <= p.rows;

  for (int token = threadIdx.x / THREADS_PER_TOKEN * schedule.split + rank; token < tokens; token += TOKENS_PER_PASS * schedule.split) {
    if (p.x.global_scale.row != 0) global_scale = load_global_scale(p.x, tile.batch, first_token + token);
    float values[PROJECTIONS][4] = {};
    UNROLL for (int projection = 0; projection < PROJECTIONS; projection++) {
      const int first_line = projection * TILE_ROWS + line;
#pragma unroll 1
      for (int part = 0; part < schedule.parts; part++) {
        add_cluster_sums(schedule.split, (token << part_bits) + part, first_line, values[projection]);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        values[projection][i] = finish_sum(values[projection][i], terms[first_line + i], global_scale * DEFICIT);
      }
    }
    float(&outputs)[4] = values[0];
    if constexpr (GATED) {
      UNROLL for (int i = 0; i < 4; i++) outputs[i] = swiglu(outputs[i], values[PROJECTIONS - 1][i]);
    }
    u8* address = p.out.at(tile.batch, first_token + token, row);
    if (packed && reinterpret_cast<u64>(address) % 8 == 0) {
      *reinterpret_cast<uint2*>(address) = {round_to_pair(p.out_kind, outputs[0], outputs[1]),
                                            round_to_pair(p.out_kind, outputs[2], outputs[3])};
    } else {
      UNROLL for (int i = 0; i < 4; i++) {
        if (row + i < p.rows) store_output(p, tile.batch, first_token + token, row + i, outputs[i]);
      }
    }
  }
  sync_cluster_relaxed();  // a block's shared memory must outlive its readers
}
