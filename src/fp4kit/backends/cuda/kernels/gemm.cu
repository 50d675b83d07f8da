// The product for many tokens, on TMA and wgmma. Bound by instruction issue up to about 128 tokens, and by the
// tensor cores and the power limit from there. Decoding hardly overlaps them, so every instruction counts.
//
// Layout. Weights are wgmma's register operand, so they are decoded on their way from shared memory and never
// written back (gemm_decode.cuh). Tokens are its shared-memory operand, just as TMA delivers them.
//
// Roles. The last warpgroup produces: one thread issues TMA for tokens and codes (gemm_boxes.cuh), and three warps
// turn scales into multipliers (gemm_scales.cuh). The others consume, each with 64 weight rows and all the tile's
// tokens, decoding one batch of fragments while the tensor cores work on the one before (gemm_multiply.cuh).
//
// A block has an SM to itself. It takes whole tiles, or shares their K with others (gemm_schedule.cuh), and then
// their sums must be added up (gemm_reduction.cuh).
//
// Parameters: FORMAT, KIND (of the tokens), DECODING, CODE_LAYOUT, SCALE_LAYOUT, SCALE_WIDTH, GATED, TILE_TOKENS,
// NARROWEST, WIDTH_STEP, WARPGROUPS, K_GROUPS, STEP_K, STAGES, REGISTERS, RUN_K, MAY_PAIR, SHARED_BYTES.
#include "gemm_boxes.cuh"
#include "gemm_multiply.cuh"
#include "gemm_reduction.cuh"
#include "gemm_scales.cuh"

// Too short to hold the rows' terms through a tile; see gemm_factors.cuh.
constexpr bool SHORT_OF_REGISTERS = KIND == FLOAT8;

DEVICE void repair_whole_tiles(Epilogue& epilogue, const Schedule& schedule) {
  Work work(schedule);
  do {
    epilogue.find(schedule.tile(work.tile), threadIdx.x);
    epilogue.repair(0, work.is_whole() ? OCTETS : 0);
  } while (work.advance());
}

DEVICE void consume(const LinearArgs& p, const Schedule& schedule, Stage stage) {
  const int k_group = K_GROUPS == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / GROUP_THREADS, 0);
  stage.advance(k_group);
  Work work(schedule);
  Decoder<DECODING> decoder;
  wait_for_barriers(schedule);
  wait_for_previous_kernel();

  Epilogue epilogue(p);
  const auto start_epilogue = [&](bool with_row_scales) {
    epilogue.find(schedule.tile(work.tile), threadIdx.x), epilogue.start_loads(with_row_scales);
  };
  const bool in_cluster = schedule.shared_tiles == 0 ? !schedule.plain_output : schedule.cluster.value > 1;
  bool spoilt = false;
  const auto hand_over = [&](const auto& sums) {
    if (SHORT_OF_REGISTERS) start_epilogue(in_cluster);
    if (in_cluster) send_in_cluster(sums, schedule);
    else if (!work.is_whole()) leave_partial_sums(sums, schedule, work.tile);
    else epilogue.store_tile(sums), spoilt |= epilogue.may_need_repair(octet(sums, 0));
  };

  // Sums that outlive their width's code take more registers, which only K groups have.
  float merged[4 * OCTETS];
  at_width(schedule.most_tokens, [&](auto width) {
    do {
      if (!SHORT_OF_REGISTERS) start_epilogue(true);
      else if (!in_cluster && work.is_whole()) TileFactors().start_copies(p, schedule.tile(work.tile));
      typename decltype(width)::Sums sums = {};
      multiply_segment(decoder, (work.steps + K_GROUPS - 1 - k_group) / K_GROUPS, stage, sums);
      if constexpr (K_GROUPS == 1) hand_over(sums);
      else merge_k_groups(sums, k_group, merged);
    } while (work.advance());
  });
  if constexpr (K_GROUPS > 1) hand_over(merged);
  if (in_cluster) finish_in_cluster(epilogue, schedule);
  else if (spoilt) repair_whole_tiles(epilogue, schedule);
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    fp4kit_gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ LinearArgs p,
                const __grid_constant__ Schedule schedule) {
  let_next_kernel_start();
  const Stage first_stage = {__shfl_sync(~0u, shared_address(shared), 0)};  // or it is recomputed in every step
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), producer_warp = warp - CONSUMER_THREADS / 32;
  if (producer_warp < 0) {
    init_barriers(first_stage, warp);
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(p, schedule, first_stage);
  } else {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (producer_warp < SCALE_WARPS) produce_multipliers(p, schedule, first_stage, producer_warp);
    else produce_boxes(maps, schedule, first_stage);
  }
}
