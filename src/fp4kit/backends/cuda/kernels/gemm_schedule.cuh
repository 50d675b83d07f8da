// How gemm.cu deals its tiles to its blocks.
//
// The first few tiles may be "shared": their steps, counted through all of them, are dealt to the blocks in equal
// consecutive runs. That keeps every SM busy when the tiles are few, or leave a last wave part empty. The other
// tiles go to the blocks whole, in turn.
//
// Blocks may be "paired": two of them, a cluster, then count as one block whose tiles are twice as tall. Each has
// half the rows, and both need the same tokens at the same time (gemm_boxes.cuh).
#pragma once
#include "gemm_tile.cuh"

// Mirrors structs.GemmSchedule.
struct Schedule {
  Strided partial_sums;   // where sharing blocks leave theirs, unless they form a cluster
  Strided references[2];  // of the weights' rows, for FP8 (fold.cuh)
  Divisor steps;          // of a tile
  Divisor batch_tiles, band_tiles, band_width, last_band_width;
  Divisor sharing_blocks, shared_steps;
  u32 tiles, full_bands, shared_tiles;
  // Tokens are dealt evenly, the first few tiles having one fewer, so that no box reaches past the last. What a
  // box leaves of its stage holds anything, and its sums are never stored.
  u32 most_tokens, shorter_tiles;
  Divisor cluster;   // if more than 1, every tile is shared by exactly one cluster
  int plain_output;  // 16-bit values in aligned pairs; a block may have several whole tiles only then
  u32 in_pairs;      // 0 or 1

  DEVICE u32 paired() const { return MAY_PAIR ? in_pairs : 0; }
  DEVICE u32 block() const { return blockIdx.x >> paired(); }
  DEVICE u32 blocks() const { return gridDim.x >> paired(); }
  DEVICE u32 rank_in_pair() const { return blockIdx.x & paired(); }
  // From a count of pairs, or of their tiles, to one of single blocks or theirs.
  DEVICE u32 own_half(u32 index) const { return (index << paired()) + rank_in_pair(); }

  // Tiles run through all rows for a band of tokens at a time, so that the band stays in L2.
  DEVICE Tile tile(u32 index) const {
    const u32 in_batch = index % batch_tiles, band = in_batch / band_tiles, in_band = in_batch % band_tiles;
    const Divisor width = band < full_bands ? band_width : last_band_width;
    const u32 token_tile = band * band_width.value + in_band % width;
    return {index / batch_tiles, token_tile * most_tokens - min(token_tile, shorter_tiles),
            most_tokens - (token_tile < shorter_tiles), own_half(in_band / width) * TILE_ROWS};
  }

  // These two are each other's inverse. gemm_config.py keeps their products within 31 bits.
  DEVICE u32 first_shared_step(u32 block) const { return shared_steps.value * block / sharing_blocks; }
  DEVICE u32 block_of_shared_step(u32 step) const { return ((step + 1) * sharing_blocks.value - 1) / shared_steps; }
};

// Until then, no barrier may be used.
DEVICE void wait_for_barriers(const Schedule& schedule) {
  sync_roles();
  if (schedule.paired()) sync_cluster();
}

// Walks a block's "segments", its runs of steps in one tile, the shared ones first. Every block has at least one.
//
// A run of shared steps may cover the end of one tile and the start of the next. The start goes first, so that all
// such blocks read the same tokens at the same time, which L2 serves much faster.
class Work {
 public:
  u32 tile;
  int first_step, steps;

  DEVICE Work(const Schedule& schedule) : schedule(schedule) {
    const u32 block = schedule.block();
    if (schedule.shared_tiles == 0 || block >= schedule.sharing_blocks.value) {
      start_whole(schedule.shared_tiles + block);
      return;
    }
    const u32 first = schedule.first_shared_step(block), end = schedule.first_shared_step(block + 1);
    tile = (end - 1) / schedule.steps;
    const u32 tile_start = tile * schedule.steps.value, start = max(first, tile_start);
    first_step = start - tile_start, steps = end - start, earlier_steps = start - first;
  }

  DEVICE bool is_whole() const { return tile >= schedule.shared_tiles; }

  // False after the last segment.
  DEVICE bool advance() {
    if (K_GROUPS > 1) return false;
    if (earlier_steps == 0) {
      start_whole(is_whole() ? tile + schedule.blocks() : schedule.shared_tiles + schedule.block());
    } else {
      tile--, first_step = schedule.steps.value - earlier_steps, steps = earlier_steps;
      earlier_steps = 0;
    }
    return tile < schedule.tiles;
  }

 private:
  const Schedule& schedule;
  u32 earlier_steps = 0;  // those at the end of the tile before, if they are still to come

  DEVICE void start_whole(u32 next) { tile = next, first_step = 0, steps = schedule.steps.value; }
};
