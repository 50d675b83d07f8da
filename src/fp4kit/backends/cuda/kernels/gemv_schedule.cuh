// How gemv.cu deals its steps to clusters, blocks and warps.
#pragma once
#include "tokens.cuh"
#include "window.cuh"

constexpr Kind KIND = staged_kind(SOURCE, FORMAT);
constexpr bool WINDOWS = has_row_windows(FORMAT, KIND);
constexpr int THREADS = 32 * WARPS;
constexpr int TILE_OUTPUTS = GATED ? 8 : 16;
constexpr int STEP_K = 256;
constexpr int PIECE = STEP_K / 8;  // the uint4 of one step of one token

// Mirrors structs.GemvSchedule. A "team" of clusters takes one batch entry's rows for one group of its tokens.
struct Schedule {
  Divisor team_clusters, token_groups;
  Divisor steps;         // of one tile in one block
  Divisor warp_steps;    // of a run, with staged tokens
  Divisor cluster_rows;  // of the fuller clusters
  u32 group_tokens;
  u32 fewest_tiles, fuller_clusters;  // those of a team that have one tile more
  u32 split;                          // blocks to a cluster: on Hopper, 1 or 2
  int tokens_in_place;                // see gemv_tokens.cuh
  int brief;                          // so short a run that starting up dominates it
#if !USES_CLUSTERS
  Strided partial_sums;  // see gemv_sum.cuh
#endif
};

#if USES_CLUSTERS
#include "hopper.cuh"
#else  // a "cluster" is a column of the grid, whose blocks never meet
DEVICE u32 cluster_in_grid() { return blockIdx.x; }
DEVICE u32 rank_in_cluster() { return blockIdx.y; }
#endif

// A cluster owns a run of tiles, and each of its blocks a run of their columns.
struct Share {
  u32 batch, first_token, tokens, first_tile, tiles, first_step, steps;
  u32 first_source;  // the row of x that `first_token` is; only slot_gemv.cu tells them apart

  DEVICE Share(const LinearArgs& p, const Schedule& schedule) : steps(schedule.steps.value) {
    const u32 team = cluster_in_grid() / schedule.team_clusters, cluster = cluster_in_grid() % schedule.team_clusters;
    batch = team / schedule.token_groups;
    first_source = first_token = team % schedule.token_groups * schedule.group_tokens;
    tokens = min(schedule.group_tokens, p.m - first_token);
    first_tile = cluster * schedule.fewest_tiles + min(cluster, schedule.fuller_clusters);
    tiles = schedule.fewest_tiles + (cluster < schedule.fuller_clusters);
    first_step = rank_in_cluster() * steps;
  }

  // A tile's sums are [quad][16 lines] of float4, each for a "quad" of four tokens.
  DEVICE u32 quads() const { return (tokens + 3) / 4; }

  DEVICE u32 sums_offset(u32 place) const { return place * quads() * 16; }

  // Where a warp leaves those. With staged tokens later warps never have earlier tiles, so no two places coincide.
  DEVICE u32 partial_offset(u32 tile, u32 warp) const {
    return sums_offset(tile * (STREAMS_TOKENS ? WARPS : 1) + warp);
  }
};

// A warp's steps: a consecutive run of its block's, counted through all the tiles. Or with STREAMS_TOKENS, every
// WARPSth step of each tile, all tiles for one step before the next.
struct Run {
  u32 tile, step;  // of the first one
  int steps;       // none if this is 0 or less

  DEVICE Run(const Schedule& schedule, const Share& share, u32 warp) {
    if constexpr (STREAMS_TOKENS) {
      tile = 0, step = warp, steps = share.tiles * ((share.steps + WARPS - 1 - warp) / WARPS);
    } else {
      const u32 first = warp * schedule.warp_steps.value;
      tile = first / schedule.steps, step = first % schedule.steps;
      steps = min(int(schedule.warp_steps.value), int(share.tiles * share.steps - first));
    }
  }
};
