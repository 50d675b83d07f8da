// The warp of gemm.cu that fills its stages with tokens and codes.
//
// Tokens are most of what a wide tile reads from L2. So paired blocks each fetch every other box of them, for both.
// Only these two warps know of it: each tells the other when its own stage is empty. A block waits for all that
// its partner sends it, so nothing is sent to one that has exited.
#pragma once
#include "gemm_schedule.cuh"

struct TensorMaps {
  TensorMap tokens, codes[2];
};

// Aiter's codes are described as rows of 16 weight rows, in elements of 8 bytes.
DEVICE int code_box_column(int step) { return step * (CODE_LAYOUT == AITER ? 2 * CODE_PITCH : CODE_PITCH); }
DEVICE int code_box_row(int row) { return CODE_LAYOUT == AITER ? row / 16 : row; }

// L2 answers even hits late while it has too many misses to serve, so a block must not ask for much at once.
constexpr int PREFETCHED_STEPS = 512 / STEP_K, STAGES_IN_FLIGHT = 4;

DEVICE void load_code_boxes(const TensorMap* maps, const Stage& stage, int step, int row, int batch, u64 policy) {
  UNROLL for (int i = 0; i < PROJECTIONS; i++) {
    maps[i].load_box(stage.address() + CODES_OFFSET + i * TILE_ROWS * CODE_PITCH, stage.full(), code_box_column(step),
                     code_box_row(row), batch, policy);
  }
}

// Whatever this loop does between a stage's turn and its requests adds to the memory's latency. So each kind of block
// has its own.
template <bool PAIRED>
DEVICE void fill_stages(const TensorMaps& maps, const Schedule& schedule, Stage stage, Work work, Tile tile,
                        u64 policy) {
  const u32 stage_bytes = LINES * CODE_PITCH + BATCHES * 128 * schedule.most_tokens, rank = schedule.rank_in_pair();
  Stage oldest = stage;
  for (int unlimited = STAGES_IN_FLIGHT;;) {
#pragma unroll 1
    for (int step = work.first_step; step < work.first_step + work.steps; step++, stage.advance()) {
      if (unlimited > 0) unlimited--;
      else if (STAGES > STAGES_IN_FLIGHT) oldest.wait_until_full(), oldest.advance();
      stage.wait_until_empty();
      stage.full().arrive_expecting(stage_bytes);
      if (PAIRED) stage.partner_empty().arrive_in_block(1 - rank);
      load_code_boxes(maps.codes, stage, step, tile.first_row, tile.batch, policy);
      if (PAIRED) stage.partner_empty().wait(stage.parity);
      UNROLL for (int i = 0; i < BATCHES; i += 1 + PAIRED) {
        const u32 box = PAIRED ? i + rank : i;
        const u32 to = stage.address() + box * TOKEN_BOX_BYTES, column = step * STEP_K + BATCH_K * box;
        if (PAIRED) maps.tokens.load_box_for_pair(to, stage.full(), column, tile.first_token, tile.batch);
        else maps.tokens.load_box(to, stage.full(), column, tile.first_token, tile.batch);
      }
    }
    if (!work.advance()) return;
    tile = schedule.tile(work.tile);
  }
}

// Run by one warp, of which one thread does the work.
DEVICE void produce_boxes(const TensorMaps& maps, const Schedule& schedule, Stage stage) {
  if (elect_one()) {
    maps.tokens.prefetch_descriptor();
    UNROLL for (int i = 0; i < PROJECTIONS; i++) maps.codes[i].prefetch_descriptor();
  }
  // Over several waves, blocks that read the same weights drift apart.
  const bool read_again = schedule.band_width.value > 1 && schedule.tiles > schedule.blocks();
  const u64 policy = read_again ? evict_normal_policy() : evict_first_policy();
  const Work work(schedule);
  const Tile tile = schedule.tile(work.tile);
  if (elect_one()) {
    UNROLL for (int i = 0; i < PROJECTIONS * PREFETCHED_STEPS; i++) {
      const int step = i / PROJECTIONS, column = code_box_column(work.first_step + step);
      if (step < work.steps) maps.codes[i % PROJECTIONS].prefetch_box(column, code_box_row(tile.first_row), tile.batch);
    }
  }
  __syncwarp();
  wait_for_barriers(schedule);
  if (!elect_one()) return;
  wait_for_previous_kernel();
  if (schedule.paired()) fill_stages<true>(maps, schedule, stage, work, tile, policy);
  else fill_stages<false>(maps, schedule, stage, work, tile, policy);
}
