// gemm.cu for groups of tokens that each have their own weights. Its layout, roles and main loop are the same. With
// few tokens in each group it is bound by reading and decoding the weights.
//
// The groups are either the rows of one x, between offsets that only the device knows; or with PRODUCTS above 1, a
// "list" of up to so many products of any sizes, whose FP4 tokens a first kernel expands into one matrix.
//
// Blocks are persistent and take whole tiles (grouped_schedule.cuh). Each tile is as wide as its tokens need: it has
// its own wgmma width, and TMA fetches only so many.
//
// Parameters: those of gemm.cu, and OUTPUT, PRODUCTS, MOST_ROUNDS.
#define EXPERTS 1
#include "gemm_boxes.cuh"
#include "gemm_epilogue.cuh"
#include "gemm_multiply.cuh"
#include "gemm_scales.cuh"
#include "grouped_schedule.cuh"
#include "stage_tokens.cuh"

struct GroupMaps {
  TensorMap tokens[WIDTHS], codes[PRODUCTS][PROJECTIONS];
};

// Run by one thread.
DEVICE void produce_boxes(const GroupMaps& maps, const Groups& groups, const TileList& tiles, Stage stage) {
  const u64 policy = groups.reads_weights_again ? evict_normal_policy() : evict_first_policy();
  Stage oldest = stage;
  int unlimited = STAGES_IN_FLIGHT;
  for (u32 round = 0; round < tiles.size; round++) {
    const Tile tile = tiles[round];
    const u32 units = ceil_div(tile.tokens, WIDTH_STEP), listed = LISTED ? tile.batch : 0;
    const u32 first_token = tile.first_token + (LISTED ? Rows(groups.offsets(), listed).first : 0);
    const int steps = groups.steps(tile), batches = groups.batches(tile);
#pragma unroll 1
    for (int step = 0; step < steps; step++, stage.advance()) {
      const int boxes = min(BATCHES, batches - step * BATCHES);
      if (unlimited > 0) unlimited--;
      else if (STAGES > STAGES_IN_FLIGHT) oldest.wait_until_full(), oldest.advance();
      stage.wait_until_empty();
      stage.full().arrive_expecting(LINES * CODE_PITCH + boxes * 128 * WIDTH_STEP * units);
      load_code_boxes(maps.codes[listed], stage, step, tile.first_row, tile.batch - listed, policy);
      UNROLL for (int i = 0; i < BATCHES; i++) {
        if (i == boxes) break;
        maps.tokens[units - 1].load_box(stage.address() + i * TOKEN_BOX_BYTES, stage.full(),
                                        step * STEP_K + BATCH_K * i, first_token, 0);
      }
    }
  }
}

DEVICE void produce_multipliers(const Groups& groups, const TileList& tiles, Stage stage, int scale_warp) {
  stage.advance(scale_warp);
  int step = scale_warp;
  for (u32 round = 0; round < tiles.size; round++) {
    const Tile tile = tiles[round];
    ScaleLane(groups.product(tile.batch), scale_warp).fill_segment(nullptr, tile, 0, groups.steps(tile), step, stage);
  }
}

// `at_width` in one jump. A layer's kernels take turns, so each jump to new code waits for memory.
template <typename Action>
DEVICE void jump_to_width(u32 tokens, Action action) {
  static_assert(WIDTHS <= 8);
#define CASE(UNITS) \
  case UNITS: if constexpr (UNITS <= WIDTHS) return action(Width<UNITS * WIDTH_STEP>());
  switch ((tokens + WIDTH_STEP - 1) / WIDTH_STEP) {
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
    default: __builtin_unreachable();
  }
#undef CASE
}

DEVICE void consume(const Groups& groups, const TileList& tiles, Stage stage) {
  Decoder<DECODING> decoder;
  bool spoilt = false;
  for (u32 round = 0; round < tiles.size; round++) {
    Tile tile = tiles[round];
    // wgmma is asynchronous only where the assembler knows that a warp keeps together.
    tile.batch = __shfl_sync(~0u, tile.batch, 0), tile.tokens = __shfl_sync(~0u, tile.tokens, 0);
    Epilogue epilogue(groups.product(tile.batch), GATED && DECODING == PERMUTED && groups.permutes_out);
    const auto start_epilogue = [&] { epilogue.find(tile, threadIdx.x), epilogue.start_loads(); };
    // The general epilogue leaves no registers for loading ahead.
    if (OUTPUT != ANY_OUTPUT) start_epilogue();
    jump_to_width(tile.tokens, [&](auto width) {
      typename decltype(width)::Sums sums = {};
      multiply_batches(decoder, groups.batches(tile), stage, sums);
      if (OUTPUT == ANY_OUTPUT) start_epilogue();
      epilogue.store_tile<OUTPUT>(sums), spoilt |= epilogue.may_need_repair(octet(sums, 0));
    });
  }
  for (u32 round = 0; spoilt && round < tiles.size; round++) {
    Epilogue epilogue(groups.product(tiles[round].batch));
    epilogue.find(tiles[round], threadIdx.x);
    epilogue.repair(0, OCTETS);
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    fp4kit_grouped_gemm(const __grid_constant__ GroupMaps maps, const __grid_constant__ Groups groups) {
  let_next_kernel_start();
  const Stage first_stage = {__shfl_sync(~0u, shared_address(shared), 0)};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), producer_warp = warp - CONSUMER_THREADS / 32;
  init_barriers(first_stage, warp);
  const u32 used_maps = WIDTHS + (LISTED ? groups.count : 1) * PROJECTIONS;
  if (threadIdx.x < used_maps) reinterpret_cast<const TensorMap*>(&maps)[threadIdx.x].prefetch_descriptor();
  if (!LISTED) wait_for_previous_kernel();
  const TileList tiles(groups);  // in which all threads meet
  if (LISTED) wait_for_previous_kernel();
  if (producer_warp < 0) {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(groups, tiles, first_stage);
  } else {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (producer_warp < SCALE_WARPS) produce_multipliers(groups, tiles, first_stage, producer_warp);
    else if (elect_one()) produce_boxes(maps, groups, tiles, first_stage);
  }
}

#if PRODUCTS > 1
// A layer of the grid takes each product.
extern "C" __global__ void __launch_bounds__(256) fp4kit_stage_listed_tokens(const __grid_constant__ Groups groups) {
  const LinearArgs& p = groups.products[blockIdx.y];
  const Extent extent = {1, p.m, groups.staged.row / 16};
  if (i64(blockIdx.x) * blockDim.x >= extent.size()) return;
  stage_permuted<EXPAND_FP4>(p.x, groups.staged.at(0, Rows(groups.offsets(), blockIdx.y).first), extent, p.k);
}
#endif
