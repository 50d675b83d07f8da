// grouped_gemm: a GEMM in which each group of tokens has its own weights, such as one matmul of an MoE layer.
//
// The warps' roles, the ring and the main loop are gemm's, so read gemm/gemm.cu first: it has the drawing. With few
// tokens in each group, this kernel is bound by reading and decoding the weights. It differs from gemm in these ways:
//   - The CTAs schedule themselves, because only the device knows the groups' sizes (grouped_scheduler.cuh). They take
//     whole tiles, so there is no stream-K, split-K, sliced-K or multicast.
//   - Each tile chooses its own wgmma N, and TMA fetches only that many tokens. So groups of all sizes share a launch.
//   - In 16 bits, a last k-tile multiplies only the chunks that K has.
//   - In an MoE layer, gate and up may gather their tokens, and down may store bfloat16 values (values_epilogue.cuh).
//   - SwiGLU has an alpha, a limit and a shift (common/linear_args.cuh).
//
// The groups come in one of two forms. With MAX_PROBLEMS = 1, they are ranges of the rows of one x, between offsets on
// the device, and group g uses batch entry g of the weights. With more, they are a "list" of unrelated matmuls of any
// sizes. A first kernel, interleave_listed_x, then expands all their FP4 activations into one matrix.
//
// Parameters: those of gemm/gemm.cu, and these.
//   OUTPUT         Which epilogue is compiled (gemm/epilogue.cuh).
//   MAX_PROBLEMS   The most matmuls that the arguments have room for.
//   GATHERS_X      Whether a further warpgroup fetches x, from scattered rows (producer_gather.cuh).
//   STAGED_TOKENS  The tokens that values_epilogue.cuh passes through shared memory at a time, or 0 for none.
//   MAX_WAVES      The most tiles that one CTA can take.
#define MOE 1
#include "gemm/epilogue.cuh"
#include "gemm/interleave_x.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/producer_scales.cuh"
#include "gemm/producer_tma.cuh"
#include "moe/grouped_scheduler.cuh"
#include "moe/producer_gather.cuh"
#include "moe/values_epilogue.cuh"

static_assert(KIND != E5M2 && (OUTPUT != SLOT_VALUES || (KIND != FLOAT16 && !GATED)));

// A box's height is part of its descriptor, so x has a descriptor for each wgmma N, unless it is gathered.
struct GroupedTensorMaps {
#if !GATHERS_X
  TensorMap x[WGMMA_N_COUNT];
#endif
  TensorMap codes[MAX_PROBLEMS][PROJECTIONS];
};

// One thread runs this.
DEVICE void run_tma_producer(const GroupedTensorMaps& maps, const GroupedArgs& args, const TileList& tiles,
                             Stage stage) {
  const u64 policy = args.reads_weights_again ? evict_normal_policy() : evict_first_policy();
  Stage oldest = stage;
  int unchecked_stages = MAX_STAGES_IN_FLIGHT;
  for (u32 wave = 0; wave < tiles.size; wave++) {
    // 1. Choose the tile's descriptors. A listed problem has its own for its codes, and a range of rows in the one x.
    const Tile tile = tiles[wave];
    const u32 n_steps = ceil_div(tile.tokens, WGMMA_N_STEP);
    const u32 problem = IS_LIST ? tile.batch : 0;
    [[maybe_unused]] const u32 problem_start = IS_LIST ? GroupTokens(args.offsets(), problem).first : 0;
    const int k_tiles = args.k_tiles(tile);
    const int total_boxes = args.x_boxes(tile);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
      // 2. Stay within MAX_STAGES_IN_FLIGHT as gemm does, and wait for the consumers to release the stage.
      const int boxes = GATHERS_X ? 0 : min(X_BOXES, total_boxes - k_tile * X_BOXES);
      if (unchecked_stages > 0) {
        unchecked_stages--;
      } else if (STAGES > MAX_STAGES_IN_FLIGHT) {
        oldest.wait_until_full();
        oldest.advance();
      }
      stage.wait_until_empty();

      // 3. Load the codes, and those boxes of x that K has, unless they are gathered.
      stage.full().arrive_expect_tx(CODE_BOXES * CODE_BOX_BYTES + boxes * 128 * WGMMA_N_STEP * n_steps);
      load_code_boxes(maps.codes[problem], stage, k_tile, tile.first_row, tile.batch - problem, policy);
#if !GATHERS_X
      UNROLL for (int i = 0; i < X_BOXES; i++) {
        if (i == boxes) break;
        const u32 to = stage.address() + i * X_BOX_BYTES;
        maps.x[n_steps - 1].load(to, stage.full(), k_tile * BLOCK_K + X_BOX_K * i, problem_start + tile.first_token, 0);
      }
#endif
      stage.advance();
    }
  }
}

// Prefetches a CTA's first codes of down to L2. The last CTAs of gate and up leave most of the memory's bandwidth idle.
DEVICE void prefetch_codes(const GroupedTensorMaps& maps, const GroupedArgs& args, const TileList& tiles) {
  constexpr int PREFETCHED_COLUMNS = 2048;  // This was tuned on an H100.
  int left = ODD_ROWS ? 0 : PREFETCHED_COLUMNS / BLOCK_K;
  for (u32 wave = 0; wave < tiles.size && left > 0; wave++) {
    const Tile tile = tiles[wave];
#pragma unroll 1
    for (int k_tile = 0; k_tile < args.k_tiles(tile) && left > 0; k_tile++, left--) {
      maps.codes[0][0].prefetch_to_l2(code_box_column(k_tile), code_box_row(tile.first_row), tile.batch);
    }
  }
}

DEVICE void run_scale_producer(const GroupedArgs& args, const TileList& tiles, Stage stage, int scale_warp) {
  stage.advance(scale_warp);
  int next_k_tile = scale_warp;
  for (u32 wave = 0; wave < tiles.size; wave++) {
    const Tile tile = tiles[wave];
    const ScaleProducer producer(args.problem(tile.batch), scale_warp);
    producer.fill_unit(args.fp8, tile, 0, args.k_tiles(tile), next_k_tile, stage);
  }
  finish_code_copies();
}

// Works like `dispatch_wgmma_n`, but with one jump in place of a chain of branches. The kernels of an MoE layer take
// turns, so each starts with a cold instruction cache, and every jump to new code waits for memory.
template <typename Action>
DEVICE void switch_wgmma_n(u32 tokens, Action action) {
  static_assert(WGMMA_N_COUNT <= 8);
#define CASE(STEPS) \
  case STEPS:       \
    if constexpr (STEPS <= WGMMA_N_COUNT) return action(WgmmaN<STEPS * WGMMA_N_STEP>());
  switch ((tokens + WGMMA_N_STEP - 1) / WGMMA_N_STEP) {
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
    default: __builtin_unreachable();
  }
#undef CASE
}

DEVICE void start_epilogue(Epilogue& epilogue, const Tile& tile) {
  epilogue.locate(tile, threadIdx.x);
  epilogue.start_loads(/*with_row_scales=*/!IN_FP8);
}

// Replaces the rare outputs of a tile that the tensor cores could not compute.
DEVICE void recompute_tile(const GroupedArgs& args, const Tile& tile) {
  const float factor = OUTPUT == SLOT_VALUES ? 1 / bfloat16_values_scale(FORMAT) : 1.f;
  Epilogue epilogue(args.problem(tile.batch), args.fp8, IN_FP8 && GATED && args.interleaves_out);
  epilogue.locate(tile, threadIdx.x);
  epilogue.recompute(0, ACC_FRAGMENTS, reinterpret_cast<const u32*>(args.x_rows.data), factor);
}

// The assembler would serialize wgmma if it could not prove that the branches on a tile are uniform.
DEVICE Tile uniform_tile(const TileList& tiles, u32 wave) {
  const Tile tile = tiles[wave];
  return {warp_uniform(tile.batch), tile.first_token, warp_uniform(tile.tokens), tile.first_row};
}

// Works like `run_consumer` below, but with the epilogue for an MoE layer's bfloat16 values.
DEVICE void run_values_consumer(const GroupedArgs& args, const TileList& tiles, Stage stage) {
  WeightDecoder<DECODING> decoder;
  ValuesEpilogue epilogue(args.problems[0]);
  if (!IN_FP8) epilogue.locate_buffers();
  for (u32 wave = 0; wave < tiles.size; wave++) {
    const Tile tile = uniform_tile(tiles, wave);
    if (IN_FP8) {
      Fp8EpilogueScales().start_copies(args.problems[0], args.fp8, tile);
    } else {
      epilogue.start_loads(tile);
    }
    switch_wgmma_n(tile.tokens, [&](auto wgmma_n) {
      typename decltype(wgmma_n)::Accumulators acc = {};
      chunked_mainloop(decoder, args.chunks(tile), stage, acc);
      if (IN_FP8) {
        epilogue.start_loads(tile);
        epilogue.locate_buffers();
      }
      epilogue.store_tile(tile, acc);
    });

    // The barrier matters, because other threads may have stored the outputs that this one replaces. It also frees
    // both buffers for the next tile.
    if (IN_FP8 && any_in_warpgroup(Fp8EpilogueScales().any_is_lossy())) recompute_tile(args, tiles[wave]);
  }
}

DEVICE void run_consumer(const GroupedArgs& args, const TileList& tiles, Stage stage) {
  WeightDecoder<DECODING> decoder;
  for (u32 wave = 0; wave < tiles.size; wave++) {
    // 1. Read the tile.
    const Tile tile = uniform_tile(tiles, wave);

    // 2. Start the epilogue's loads. FP8 and the general epilogue have no registers to hold them that long.
    constexpr bool LATE_EPILOGUE = IN_FP8 || OUTPUT == ANY_OUTPUT;
    Epilogue epilogue(args.problem(tile.batch), args.fp8, GATED && DECODING != IN_ORDER && args.interleaves_out);
    if (!LATE_EPILOGUE) start_epilogue(epilogue, tile);
    if (IN_FP8) Fp8EpilogueScales().start_copies(args.problems[0], args.fp8, tile);

    bool recomputes;
    switch_wgmma_n(tile.tokens, [&](auto wgmma_n) {
      // 3. Run the main loop.
      typename decltype(wgmma_n)::Accumulators acc = {};
      chunked_mainloop(decoder, args.chunks(tile), stage, acc);

      // 4. Store the outputs. The producers are already filling stages for the next tile. FP8 reads the tile again,
      // so that no register holds it through the main loop.
      if (LATE_EPILOGUE) start_epilogue(epilogue, IN_FP8 ? tiles[wave] : tile);
      epilogue.store_tile<OUTPUT>(acc);
      recomputes = epilogue.may_need_recompute(acc_fragment(acc, 0));
    });
    if (recomputes) recompute_tile(args, tiles[wave]);
    __syncwarp();
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    fp4kit_grouped_gemm(const __grid_constant__ GroupedTensorMaps maps, const __grid_constant__ GroupedArgs args) {
  // 1. Initialize the barriers and prefetch the descriptors, while the previous kernel still runs.
  if (!GATED) pdl_launch_dependents();
  const Stage first_stage = {warp_uniform(shared_address(shared))};
  const int warp = warp_uniform(threadIdx.x / 32);
  const int producer_warp = warp - CONSUMER_THREADS / 32;
  init_barriers(first_stage, warp);
  if (IN_FP8 && producer_warp < 0) WeightDecoder<TO_FP8>::fill_tables();
  const int used_maps = (GATHERS_X ? 0 : WGMMA_N_COUNT) + (IS_LIST ? args.groups : 1) * CODE_BOXES;
  if (int(threadIdx.x) < used_maps) reinterpret_cast<const TensorMap*>(&maps)[threadIdx.x].prefetch_descriptor();

  // 2. Find this CTA's tiles. That synchronizes the CTA, and so also makes the barriers safe to use. The previous
  // kernel may still be writing offsets on the device, so the CTA must wait for it first. Two kinds of launch can find
  // their tiles before the wait. With a list of problems, the offsets are kernel arguments. And an MoE layer's down
  // follows its gate and up, which for that reason let it start only after their own wait.
  const bool offsets_are_final = IS_LIST || (!GATED && args.order.data);
  if (!offsets_are_final) pdl_wait();
  if (GATED) pdl_launch_dependents();
  const TileList tiles(args);
  if (!IS_LIST && offsets_are_final && producer_warp == SCALE_WARPS && elect_one()) prefetch_codes(maps, args, tiles);
  if (offsets_are_final) pdl_wait();

  // 3. Split into roles.
  if (producer_warp < 0) {
    grow_registers_to<CONSUMER_REGISTERS>();
    if constexpr (OUTPUT == SLOT_VALUES) {
      run_values_consumer(args, tiles, first_stage);
    } else {
      run_consumer(args, tiles, first_stage);
    }
  } else if (GATHERS_X && producer_warp >= 4) {
    if constexpr (GATHERS_X) shrink_registers_to<GATHER_REGISTERS>();
    run_gather_producer(args, tiles, first_stage);
  } else {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (producer_warp < SCALE_WARPS) {
      run_scale_producer(args, tiles, first_stage, producer_warp);
    } else if (elect_one()) {
      run_tma_producer(maps, args, tiles, first_stage);
    }
  }
}

#if MAX_PROBLEMS > 1
// Expands the activations of problem `blockIdx.y` into its rows of `interleaved_x`. The grid is as wide as the largest
// problem needs.
extern "C" __global__ void __launch_bounds__(256) fp4kit_interleave_listed_x(const __grid_constant__ GroupedArgs args) {
  const LinearArgs& p = args.problems[blockIdx.y];
  const Extent extent = {1, p.m, args.interleaved_x.row / 16};
  if (i64(blockIdx.x) * blockDim.x >= extent.size()) return;
  u8* const out = args.interleaved_x.at(0, GroupTokens(args.offsets(), blockIdx.y).first);
  interleave_x<EXPAND_FP4>(p.x, out, extent, p.k);
}
#endif
