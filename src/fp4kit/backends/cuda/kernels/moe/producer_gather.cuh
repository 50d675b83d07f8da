// grouped_gemm's gather producer: a warpgroup that fills the stages with activations from scattered rows of x. With it,
// an MoE layer need not copy each token top_k times.
//
// Hopper's TMA fetches only ranges of rows. So these threads use cp.async, and write the swizzle that TMA would. That
// slows the main loop by about a tenth, so it pays only if the copies would cost more. x must be reordered already.
//
// As in CUTLASS's Hopper kernels that feed wgmma by cp.async, the full barrier alone orders copies and reads.
#pragma once
#include "gemm/pipeline.cuh"
#include "moe/grouped_scheduler.cuh"

static_assert(!(GATHERS_X && IN_FP8) || X_BOXES == 1, "the rows of x are padded only to whole boxes");

// Eight lanes copy 128 bytes of one token, so an instruction takes four whole cache lines, and the warpgroup takes 16
// tokens in each pass. Past the tile's tokens, a stage keeps older values, whose accumulators are never stored.
DEVICE void run_gather_producer(const GroupedArgs& args, const TileList& tiles, Stage stage) {
  constexpr int PASSES = BLOCK_M / 16;
  const Matrix x(args.interleaved_x, 0);
  const u32 token = threadIdx.x % 128 / 8;
  const u32 vector = threadIdx.x % 8;
  const u32 offset_in_stage = 128 * token + 16 * (vector ^ token % 8);
  for (u32 wave = 0; wave < tiles.size; wave++) {
    // 1. Look up this thread's rows of x.
    const Tile tile = tiles[wave];
    const int tokens_left = tile.tokens - token;
    const u32* const x_rows = reinterpret_cast<const u32*>(args.x_rows.data) + tile.first_token + token;
    u32 rows[PASSES] = {};
    UNROLL for (int i = 0; i < PASSES; i++) {
      if (16 * i < tokens_left) rows[i] = x_rows[16 * i];
    }

    // 2. Copy them to each stage. A last k-tile has only some of its boxes.
    const int boxes = args.x_boxes(tile);
#pragma unroll 1
    for (int first_box = 0; first_box < boxes; first_box += X_BOXES) {
      stage.wait_until_empty();
      const auto copy = [&](int first, int count) {
        UNROLL for (int i = 0; i < PASSES; i++) {
          const u8* const from = x.at({rows[i], 0}, 128 * (first_box + first) + 16 * vector);
          const u32 to = stage.address() + offset_in_stage + first * X_BOX_BYTES + 16 * 128 * i;
          UNROLL for (int box = 0; box < count; box++) {
            cp_async_16_if(16 * i < tokens_left, to + box * X_BOX_BYTES, from + 128 * box);
          }
        }
      };
      if (first_box + X_BOXES <= boxes) {
        copy(0, X_BOXES);
      } else {
#pragma unroll 1
        for (int box = 0; first_box + box < boxes; box++) copy(box, 1);
      }
      stage.full().arrive_after_copies();
      stage.advance();
    }
  }

  // 3. A thread must outlive its copies, which still have to arrive for it.
  cp_async_commit();
  cp_async_wait<0>();
}
