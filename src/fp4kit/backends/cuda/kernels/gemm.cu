// The product for many tokens, on TMA and wgmma. Bound by the decoding instructions up to about 64 tokens,
// and by the tensor cores from about 256. In between, both count: they hardly overlap.
//
// Layout. Weights are wgmma's register operand, so they are decoded on their way from shared memory and never
// written back. Tokens are its shared-memory operand, just as TMA delivers them. Neither is permuted: the two
// adjacent columns that wgmma wants in one register are the two codes of one byte, so lane (g, t) takes byte t
// of every word of its rows.
//
// Roles. The last warpgroup produces: one thread issues TMA for tokens and codes, and three warps turn scales
// into multipliers (gemm_producer.cuh). The others consume, each with 64 weight rows and all the
// tile's tokens, decoding one batch of fragments while the tensor cores work on the one before.
//
// With many tiles, a block is persistent. With few, a cluster splits each tile's K (gemm_epilogue.cuh).
//
// Parameters: FORMAT, KIND (of the tokens), CODE_LAYOUT, SCALE_LAYOUT, SCALE_WIDTH, GATED, TILE_TOKENS,
// WARPGROUPS, STEP_K, STAGES, BLOCKS_PER_SM, RUN_K, SHARED_BYTES.
#include "gemm_epilogue.cuh"
#include "gemm_producer.cuh"
#include "wgmma.cuh"

constexpr int LAUNCH_REGISTERS = 65536 / (THREADS * BLOCKS_PER_SM) / 8 * 8;
constexpr int PRODUCER_REGISTERS = BLOCKS_PER_SM == 1 ? 56 : 48;
constexpr int CONSUMER_REGISTERS = ((WARPGROUPS + 1) * LAUNCH_REGISTERS - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8;

// A "batch" is four wgmma instructions, so 64 columns. A lane's share, as it lies in shared memory and decoded:
struct Packed {
  uint4 codes[2][2];  // [half][group of 32 columns]
  uint2 multipliers[2];
};
using Fragments = u32[4][4];

// Where a lane finds its two lines in a stage, and its byte in a word.
struct Lane {
  u32 codes[2], multipliers[2], selector;

  DEVICE Lane() : selector(kept(byte_selector(threadIdx.x % 4))) {
    UNROLL for (int half = 0; half < 2; half++) {
      codes[half] = kept(code_offset(own_line(half)));
      multipliers[half] = kept(multiplier_offset(own_line(half), 0));
    }
  }
};

DEVICE Packed load_batch(const Lane& lane, const Stage& stage, int batch) {
  Packed packed;
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 offset = lane.codes[half] ^ code_group_bits(2 * batch + i);
      packed.codes[half][i] = load_shared_16(stage.address() + CODES_OFFSET + offset);
    }
    const u32 offset = lane.multipliers[half] + multiplier_offset(0, 2 * batch);
    packed.multipliers[half] = load_shared_8(stage.address() + MULTIPLIERS_OFFSET + offset);
  }
  return packed;
}

DEVICE void decode_batch(const Lane& lane, const Packed& packed, Fragments& fragments) {
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int w = 0; w < 8; w++) {
      const u32 tiny = tiny_pair_in_order<KIND>(word(packed.codes[half][w / 4], w % 4), lane.selector);
      const u32 multipliers = w < 4 ? packed.multipliers[half].x : packed.multipliers[half].y;
      pin(fragments[w / 2][w % 2 * 2 + half] = apply_multipliers<FORMAT, KIND>(tiny, multipliers, w / 2 % 2));
    }
  }
}

DEVICE void issue_batch(const Stage& stage, int batch, const Fragments& fragments, Sums& sums) {
  const u64 tokens = swizzled_operand(stage.address());
  wgmma_fence();
  UNROLL for (int i = 0; i < 4; i++) wgmma<KIND>(sums, fragments[i], tokens + (batch * TOKEN_BOX_BYTES + 32 * i) / 16);
  wgmma_commit();
}

DEVICE void multiply_steps(const Lane& lane, int steps, Stage& stage, Sums& sums) {
  const auto release = [](const Stage& used) {
    if (threadIdx.x % 32 == 0) used.empty().arrive();
  };
  stage.wait_until_full();
  Packed packed = load_batch(lane, stage, 0);

  Stage previous = stage;
  for (int step = 0; step < steps; step++) {
    UNROLL for (int batch = 0; batch < STEP_K / 64; batch++) {
      Fragments fragments;
      decode_batch(lane, packed, fragments);
      issue_batch(stage, batch, fragments, sums);
      if (batch + 1 < STEP_K / 64) {
        packed = load_batch(lane, stage, batch + 1);
      } else {
        previous = stage;
        stage.advance();
        if (step + 1 < steps) {
          stage.wait_until_full();
          packed = load_batch(lane, stage, 0);
        }
      }
      wgmma_wait<1>();
      if (batch == 0 && step > 0) release(previous);  // its last batch has just finished
    }
  }
  wgmma_wait<0>();
  release(previous);
  UNROLL for (float& sum : sums) pin(sum);
}

// Tensor cores truncate as they accumulate, so their error grows with K. Where there are registers for a second
// set of sums, they start afresh every RUN_K columns, and ordinary additions join the runs.
DEVICE void multiply_tile(const Lane& lane, int steps, Stage& stage, Sums& sums) {
  if constexpr (RUN_K == 0) {
    multiply_steps(lane, steps, stage, sums);
  } else {
    for (; steps > 0; steps -= RUN_K / STEP_K) {
      Sums run = {};
      multiply_steps(lane, min(steps, RUN_K / STEP_K), stage, run);
      UNROLL for (int i = 0; i < TILE_TOKENS / 2; i++) sums[i] += run[i];
    }
  }
}

DEVICE void consume(const Product& p, const Schedule& schedule, const Work& work, Stage stage) {
  const Lane lane;
  wait_for_previous_kernel();
  for (u32 index = work.first_tile; index < work.tiles; index += work.tile_stride) {
    const Epilogue epilogue(p, work.tile(index), schedule.parts);
    Sums sums = {};
    multiply_tile(lane, work.steps, stage, sums);
    if (schedule.split == 1 && schedule.plain_output) epilogue.store_directly(sums);
    else epilogue.reduce_and_store(sums, schedule, work.rank);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    fp4kit_gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ Product p, const Schedule schedule) {
  let_next_kernel_start();
  const Stage first_stage = {__shfl_sync(~0u, shared_address(shared), 0)};  // or it is recomputed in every step
  if (threadIdx.x < STAGES) {
    const Stage stage = {first_stage.base, int(threadIdx.x)};
    stage.full().init(1 + 32);  // the TMA thread and a scale warp
    stage.empty().init(CONSUMER_THREADS / 32);
    if (threadIdx.x == 0) reduction_barrier().init(1);
    publish_barriers();
  }
  const Work work(p, schedule);
  __syncthreads();

  const int producer_warp = __shfl_sync(~0u, int(threadIdx.x / 32) - CONSUMER_THREADS / 32, 0);
  if (producer_warp < 0) {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(p, schedule, work, first_stage);
  } else {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (producer_warp < SCALE_WARPS) produce_multipliers(p, work, first_stage, producer_warp);
    else if (elect_one()) produce_boxes(maps, work, first_stage);
  }
}
