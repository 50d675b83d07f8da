// The product for many tokens, on TMA and wgmma. Bound by the weights' bytes up to about 64 tokens, and by
// the tensor cores above.
//
// Layout. Weights are wgmma's register operand, so they are decoded on their way from shared memory and never
// written back. Tokens are its shared-memory operand, just as TMA delivers them. Neither is permuted: the two
// adjacent columns that wgmma wants in one register are the two codes of one byte, so lane (g, t) takes byte t
// of every word of its rows.
//
// Roles. The last warpgroup produces: one thread issues TMA for tokens and codes, and three warps turn scales
// into multipliers (gemm_producer.cuh). The others consume, each with ROW_TILES x 64 weight rows and all the
// tile's tokens, decoding one batch of fragments while the tensor cores work on the one before.
//
// With many tiles, a block is persistent. With few, a cluster splits each tile's K (gemm_epilogue.cuh).
//
// Parameters: FORMAT, KIND (of the tokens), CODE_LAYOUT, SCALE_LAYOUT, SCALE_WIDTH, GATED, TILE_TOKENS,
// WARPGROUPS, ROW_TILES, STEP_K, STAGES, BLOCKS_PER_SM.
#include "gemm_epilogue.cuh"
#include "gemm_producer.cuh"
#include "wgmma.cuh"

constexpr int LAUNCH_REGISTERS = 65536 / (THREADS * BLOCKS_PER_SM) / 8 * 8;
constexpr int PRODUCER_REGISTERS = BLOCKS_PER_SM == 1 ? 56 : 48;
constexpr int CONSUMER_REGISTERS = ((WARPGROUPS + 1) * LAUNCH_REGISTERS - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8;

// Groups of 32 columns in one batch of four wgmma instructions.
constexpr int BATCH_GROUPS = 2 / ROW_TILES;

// A lane's share of one batch, as it lies in shared memory, and then as wgmma takes it.
struct Packed {
  uint4 codes[ROW_TILES][2][BATCH_GROUPS];
  u32 multipliers[ROW_TILES][2][BATCH_GROUPS];
};
using Fragments = u32[2 * BATCH_GROUPS][ROW_TILES][4];

// Where a lane finds its lines in a stage, and its byte in a word.
struct Lane {
  u32 codes[2], multipliers[2], selector;

  DEVICE Lane() : selector(kept(byte_selector(threadIdx.x % 4))) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int line = line_of(threadIdx.x / 32, threadIdx.x % 32 / 4, 0, half);
      codes[half] = kept(code_offset(line)), multipliers[half] = kept(multiplier_offset(line, 0));
    }
  }
};

DEVICE void load_batch(const Lane& lane, const Stage& stage, int first_group, Packed& packed) {
  UNROLL for (int slot = 0; slot < 2 * ROW_TILES; slot++) {
    const int r = slot / 2, half = slot % 2, further = line_of(0, 0, r, 0);
    UNROLL for (int i = 0; i < BATCH_GROUPS; i++) {
      const u32 offset = GATED ? lane.codes[half] ^ code_offset(further) ^ code_group_bits(first_group + i)
                               : (lane.codes[half] ^ code_group_bits(first_group + i)) + code_offset(further);
      packed.codes[r][half][i] = load_shared_16(stage.address() + CODES_OFFSET + offset);
    }
    load_shared(stage.address() + MULTIPLIERS_OFFSET + lane.multipliers[half] + multiplier_offset(further, first_group), packed.multipliers[r][half]);
  }
}

DEVICE void decode_batch(const Lane& lane, const Packed& packed, Fragments& fragments) {
  UNROLL for (int slot = 0; slot < 2 * ROW_TILES; slot++) {
    const int r = slot / 2, half = slot % 2;
    UNROLL for (int w = 0; w < 4 * BATCH_GROUPS; w++) {
      const u32 tiny = tiny_pair_in_order<KIND>(word(packed.codes[r][half][w / 4], w % 4), lane.selector);
      u32& pair = fragments[w / 2][r][w % 2 * 2 + half];
      pair = apply_multipliers<FORMAT, KIND>(tiny, packed.multipliers[r][half][w / 4], w / 2 % 2);
      pin(pair);
    }
  }
}

DEVICE void issue_batch(const Stage& stage, int first_group, const Fragments& fragments, Sums& sums) {
  const u64 tokens = swizzled_operand(stage.address());
  wgmma_fence();
  UNROLL for (int i = 0; i < 2 * BATCH_GROUPS; i++) {
    const int k = 32 * first_group + 16 * i;
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
      wgmma<KIND>(sums[r], fragments[i][r], tokens + (k / 64 * TOKEN_BOX_BYTES + k % 64 * 2) / 16);
    }
  }
  wgmma_commit();
}

DEVICE void multiply_tile(int steps, Stage& stage, Sums& sums) {
  const auto release = [](const Stage& used) {
    if (threadIdx.x % 32 == 0) used.empty().arrive();
  };
  const Lane lane;
  Packed packed;
  stage.wait_until_full();
  load_batch(lane, stage, 0, packed);

  Stage previous;
  for (int step = 0; step < steps; step++) {
    UNROLL for (int group = 0; group < STEP_K / 32; group += BATCH_GROUPS) {
      Fragments fragments;
      decode_batch(lane, packed, fragments);
      issue_batch(stage, group, fragments, sums);
      if (group + BATCH_GROUPS < STEP_K / 32) {
        load_batch(lane, stage, group + BATCH_GROUPS, packed);
      } else {
        previous = stage;
        stage.advance();
        if (step + 1 < steps) {
          stage.wait_until_full();
          load_batch(lane, stage, 0, packed);
        }
      }
      wgmma_wait<1>();
      if (group == 0 && step > 0) release(previous);  // its last batch has just finished
    }
  }
  wgmma_wait<0>();
  release(previous);
  UNROLL for (int i = 0; i < ROW_TILES * TILE_TOKENS / 2; i++) pin(sums[i % ROW_TILES][i / ROW_TILES]);
}

DEVICE void consume(const Product& p, const Schedule& schedule, const Work& work) {
  wait_for_previous_kernel();
  Stage stage;
  for (u32 index = work.first_tile; index < work.tiles; index += work.tile_stride) {
    const Tile tile = work.tile(index);
    // Fetched now, so that the epilogue does not wait for memory.
    const int line = line_for_terms();
    const RowTerms terms = load_row_terms(p, line / TILE_ROWS, tile.batch, tile.first_row + line % TILE_ROWS);
    const float token_global_scale = load_global_scale(p.x, tile.batch, 0);

    Sums sums = {};
    multiply_tile(work.steps, stage, sums);
    if (schedule.direct) store_directly(p, tile, sums, terms, token_global_scale);
    else store_through_cluster(p, schedule, work.rank, tile, sums, terms, token_global_scale);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    fp4kit_gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ Product p, const Schedule schedule) {
  let_next_kernel_start();
  if (threadIdx.x < STAGES) {
    const Stage stage = {int(threadIdx.x)};
    stage.full().init(1 + 32);  // the TMA thread and a scale warp
    stage.empty().init(CONSUMER_THREADS / 32);
    publish_barriers_to_tma();
  }
  const Work work(p, schedule);
  __syncthreads();

  const int producer_warp = __shfl_sync(~0u, int(threadIdx.x / 32) - CONSUMER_THREADS / 32, 0);
  if (producer_warp < 0) {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(p, schedule, work);
  } else {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (producer_warp < SCALE_WARPS) produce_multipliers(p, work, producer_warp);
    else if (threadIdx.x % 32 == 0) produce_boxes(maps, work, schedule.prefetch_steps);
  }
}
