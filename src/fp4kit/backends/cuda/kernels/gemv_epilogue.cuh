// How a block of gemv.cu divides its work among its warps, and adds their sums up again.
#pragma once
#include "gemv_ring.cuh"
#include "tokens.cuh"

constexpr int PARTS = parts_per_token(SOURCE);

struct Schedule {
  int blocks_per_batch;
  int most_tiles;  // of any block; the others have one fewer
  int brief;       // so short a run that starting up dominates it
};

// A block's run of tiles. Warp w takes its steps from w * steps_per_warp on, counted through all the tiles.
struct Share {
  int batch, first_tile, tiles, steps, steps_per_warp, staged_tokens;

  DEVICE Share(const Product& p, const Schedule& schedule) {
    const int block = blockIdx.x % schedule.blocks_per_batch, fewest_tiles = schedule.most_tiles - 1;
    const int fuller_blocks = ceil_div(p.rows, TILE_OUTPUTS) - fewest_tiles * schedule.blocks_per_batch;
    batch = blockIdx.x / schedule.blocks_per_batch;
    first_tile = block * fewest_tiles + min(block, fuller_blocks);
    tiles = fewest_tiles + (block < fuller_blocks);
    steps = ceil_div(p.k, STEP_K);
    steps_per_warp = ceil_div(tiles * steps, WARPS);
    staged_tokens = p.tokens * PARTS;
  }

  // Where a warp leaves its [staged token][16 rows] of sums for a tile. No two places coincide, as later warps
  // never have earlier tiles.
  DEVICE int partial_offset(int tile, int warp) const { return (tile + warp) * staged_tokens * 16; }
};

// Everything about one of a block's outputs but its sums, so that it can be fetched before they are ready.
struct Output {
  int token, row, first_partial, warps;
  RowTerms terms[1 + GATED];
  float token_global_scale;

  DEVICE void prepare(const Product& p, const Share& share, u32 index) {
    const u32 line = index % TILE_OUTPUTS, tile = index / TILE_OUTPUTS / p.tokens;
    const u32 first_warp = tile * share.steps / share.steps_per_warp;
    warps = ((tile + 1) * share.steps - 1) / share.steps_per_warp - first_warp + 1;
    token = index / TILE_OUTPUTS % p.tokens;
    row = (share.first_tile + tile) * TILE_OUTPUTS + line;
    first_partial = share.partial_offset(tile, first_warp) + token * PARTS * 16 + line;
    UNROLL for (int i = 0; i <= GATED; i++) terms[i] = load_row_terms(p, i, share.batch, row);
    token_global_scale = load_global_scale(p.x, share.batch, token);
  }

  DEVICE void store(const Product& p, const Share& share, const float* partials) const {
    float totals[1 + GATED] = {};
#pragma unroll 4
    for (int w = 0; w < warps; w++) {
      const float* partial = partials + first_partial + share.partial_offset(0, w);
      UNROLL for (int i = 0; i <= GATED; i++) {
        UNROLL for (int part = 0; part < PARTS; part++) totals[i] += partial[16 * part + 8 * i];
      }
    }
    const float token_scale = token_global_scale * weight_deficit(FORMAT, staged_kind(SOURCE));
    UNROLL for (int i = 0; i <= GATED; i++) totals[i] = finish_sum(totals[i], terms[i], token_scale);
    if (row < p.rows) store_output(p, share.batch, token, row, GATED ? swiglu(totals[0], totals[GATED]) : totals[0]);
  }
};
