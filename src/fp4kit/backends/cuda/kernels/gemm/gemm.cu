// gemm: out[M, N] = x[M, K] w[N, K]^T for many tokens and FP4 weights, on Hopper's TMA and wgmma.
//
// The operands are swapped. Hopper has no FP4 tensor cores, so the weights must be decoded in registers, and only
// wgmma's operand A can come from registers. So the weights are A and the activations are B, and the instruction
// computes out^T. A tile's BLOCK_N weight rows lie along the wgmma M, 64 to a warpgroup, and its BLOCK_M tokens are the
// wgmma N. Everywhere else, M, N and K are those of the matmul. common/types.cuh defines the other words.
//
// The kernel is warp-specialized, and each CTA has an SM to itself:
//
//   consumers       2 or 3 warpgroups   Decode codes into A fragments, issue wgmma, store outputs   mainloop.cuh
//   scale producer  3 warps             Load scales and turn them into multipliers                  producer_scales.cuh
//   TMA producer    1 thread            Loads x and the codes                                       producer_tma.cuh
//
// Shared memory is a ring of stages (layout.cuh). Each stage holds one "k-tile", which is BLOCK_K columns of a tile:
//
//   | stage 0 | stage 1 | ... | stage STAGES-1 | barriers | row bases | epilogue scales and tables (FP8) |
//    \         \________________________________________________________________________
//     | x, box 0         | x, box 1         | ... | codes                | multipliers   |
//     | [BLOCK_M][128 B] | [BLOCK_M][128 B] |     | [BLOCK_N][BLOCK_K/2] | 4 B for each  |
//     |                  |                  |     |                      | 32 weights    |
//      '------------------------- written by TMA -----------------------' '- scale warp -'
//
// If the rows of codes start on only 8 bytes, the scale warps copy them in TMA's place (producer_codes.cuh).
//
// A "chunk" is the K of four wgmma instructions, or of two in FP8's largest tiles. Each stage has a full and an empty
// barrier (pipeline.cuh), and a consumer overlaps the chunks in its registers:
//
//                 .------------------------------ empty[stage] <------------------------------.
//                 v                                                                            |
//   TMA producer:   expect bytes, load x and codes --.                                         |
//                                                    +--> full[stage] --> consumers --> release the stage
//   scale producer: store multipliers, arrive -------'
//
//   consumer warp:  | decode 0 | load 1, issue 0 | decode 1 | load 2, issue 1 | decode 2 | ...
//   tensor cores:                                | wgmma of chunk 0           | wgmma of chunk 1 ...
//
// scheduler.cuh gives a CTA whole tiles, or parts of their K. Partial accumulators are then added in a fixed order:
// within the CTA (sliced_k.cuh), within a cluster (split_k.cuh), or by a second kernel (stream_k.cuh).
//
// MXFP4's scales span more than one 16-bit multiplication can apply (common/scale_window.cuh). In float16, each weight
// row therefore has a "window" of scales, which starts at its "row base". A scale outside the window deliberately
// overflows the row's accumulators. The epilogue sees that, and scalar code computes those outputs again.
//
// In FP8, fp8/fp8_prepare.cu comes first. It converts x, and gives each token and each weight row a scale. The same
// scalar code then replaces the rare outputs whose operands FP8 cannot represent (fp8/scales.cuh).
//
// Up to about 128 tokens the kernel is bound by instruction issue, and from there by the tensor cores and the power
// limit. Decoding competes with wgmma for issue cycles and registers, so every instruction of the main loop counts.
//
// Parameters (variants.py sets them):
//   FORMAT                     The weights' format, NVFP4 or MXFP4.
//   GATED                      Whether there are two projections, gate and up, which the epilogue joins by SwiGLU.
//   CODE_LAYOUT, SCALE_LAYOUT  How the weights are stored (common/operand.cuh).
//   SCALE_ALIGNMENT            The bytes of scales that one aligned load can take.
//   KIND                       The type in which the tensor cores get x: BFLOAT16, FLOAT16, E4M3 or E5M2.
//   DECODING                   How codes become A fragments, and so the order that x must have (weight_decoder.cuh).
//   BLOCK_M, BLOCK_K, STAGES   The tile and the ring. BLOCK_N is 64 * CONSUMER_WARPGROUPS / K_SLICES.
//   MIN_WGMMA_N, WGMMA_N_STEP  There is a main loop for each wgmma N from MIN_WGMMA_N to BLOCK_M, in these steps.
//   CONSUMER_WARPGROUPS        2 or 3.
//   K_SLICES                   2 for sliced-K, and otherwise 1.
//   PROMOTE_K                  The columns after which accumulators are promoted, or 0 for never (mainloop.cuh).
//   MAY_MULTICAST              Whether a launch may pair its CTAs to multicast x.
//   REGISTERS, SHARED_BYTES    The registers of each thread at launch, and the CTA's shared memory.
#include "common/warp.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/producer_scales.cuh"
#include "gemm/producer_tma.cuh"
#include "gemm/sliced_k.cuh"
#include "gemm/split_k.cuh"
#include "gemm/stream_k.cuh"

// An FP8 consumer has no registers to hold the epilogue's addresses and scales through the main loop. So it starts its
// epilogue afterwards, and the scales wait in shared memory (fp8/epilogue_scales.cuh).
constexpr bool LATE_EPILOGUE = IN_FP8;

DEVICE void start_epilogue(Epilogue& epilogue, const Schedule& schedule, const WorkUnit& work, bool with_row_scales) {
  epilogue.locate(schedule.tile(work.tile), threadIdx.x);
  epilogue.start_loads(with_row_scales);
}

// Walks the CTA's tiles a second time, to replace the rare outputs that the tensor cores could not compute.
DEVICE void recompute_whole_tiles(Epilogue& epilogue, const Schedule& schedule) {
  WorkUnit work(schedule);
  do {
    epilogue.locate(schedule.tile(work.tile), threadIdx.x);
    epilogue.recompute(0, work.is_whole_tile() ? ACC_FRAGMENTS : 0);
  } while (work.advance());
}

DEVICE void run_consumer(const LinearArgs& p, const Schedule& schedule, Stage stage) {
  // 1. Set up while the previous kernel still runs. With sliced-K, the second slice starts at the second stage.
  const int k_slice = K_SLICES == 1 ? 0 : warp_uniform(threadIdx.x / SLICE_THREADS);
  stage.advance(k_slice);
  WorkUnit work(schedule);
  WeightDecoder<DECODING> decoder;
  if (IN_FP8) WeightDecoder<TO_FP8>::fill_tables();
  wait_for_barrier_init(schedule);
  pdl_wait();

  // The schedule decides where accumulators go. Only a plain output (epilogue.cuh) can be stored from the main loop.
  //
  //   shared tiles  output     accumulators go
  //   none          plain      straight to the output
  //   none          not plain  through split_k.cuh, as a cluster of one
  //   all, split-K  any        through split_k.cuh
  //   stream-K      any        to stream_k.cuh's workspace. Whole tiles may follow only if the output is plain.
  Epilogue epilogue(p, schedule.fp8);
  const bool through_cluster = schedule.stream_k_tiles == 0 ? !schedule.plain_output : schedule.split_k.value > 1;
  bool overflowed = false;

  // Sends a work unit's accumulators on to their next place. Only those of a whole tile go straight to the output.
  const auto finish_unit = [&](const auto& acc) {
    // In FP8, split-K loads the rows' scales itself, while a whole tile finds them in shared memory.
    if (LATE_EPILOGUE) start_epilogue(epilogue, schedule, work, /*with_row_scales=*/through_cluster);
    if (through_cluster) {
      split_k_send(acc, schedule);
    } else if (!work.is_whole_tile()) {
      stream_k_store_partials(acc, schedule, work.tile);
    } else {
      epilogue.store_tile(acc);
      overflowed |= epilogue.may_need_recompute(acc_fragment(acc, 0));
    }
  };

  // Each wgmma N has its own copy of the loop below, with its own accumulators. Passing those out of the copies would
  // take more registers, so each copy finishes its units itself. Only sliced-K has registers to spare for `merged_acc`.
  float merged_acc[4 * ACC_FRAGMENTS];
  dispatch_wgmma_n(schedule.tile_m, [&](auto wgmma_n) {
    do {
      // 2. Start the epilogue's loads, so that the main loop hides their latency.
      if (!LATE_EPILOGUE) {
        start_epilogue(epilogue, schedule, work, true);
      } else if (!through_cluster && work.is_whole_tile()) {
        Fp8EpilogueScales().start_copies(p, schedule.fp8, schedule.tile(work.tile));
      }

      // 3. Run the main loop over this slice's share of the unit's k-tiles.
      typename decltype(wgmma_n)::Accumulators acc = {};
      promoting_mainloop(decoder, (work.k_tiles + K_SLICES - 1 - k_slice) / K_SLICES, stage, acc);

      // 4. Store the accumulators, or pass them on. The producers are already filling stages for the next unit.
      if constexpr (K_SLICES == 1) {
        finish_unit(acc);
      } else {
        merge_k_slices(acc, k_slice, merged_acc);
      }
    } while (work.advance());
  });
  if constexpr (K_SLICES > 1) finish_unit(merged_acc);

  // 5. Add up and store what the cluster has sent to this CTA, or else redo the rare outputs that overflowed.
  if (through_cluster) {
    split_k_reduce(epilogue, schedule);
  } else if (overflowed) {
    recompute_whole_tiles(epilogue, schedule);
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    fp4kit_gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ LinearArgs p,
                const __grid_constant__ Schedule schedule) {
  pdl_launch_dependents();
  // Without the shuffle in `warp_uniform`, the assembler would compute the ring's address again for every k-tile.
  const Stage first_stage = {warp_uniform(shared_address(shared))};
  const int warp = warp_uniform(threadIdx.x / 32);
  const int producer_warp = warp - CONSUMER_THREADS / 32;

  // The last warpgroup produces, and gives most of its registers to the consumers.
  if (producer_warp < 0) {
    init_barriers(first_stage, warp);
    grow_registers_to<CONSUMER_REGISTERS>();
    run_consumer(p, schedule, first_stage);
  } else {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (producer_warp < SCALE_WARPS) {
      run_scale_producer(p, schedule, first_stage, producer_warp);
    } else {
      run_tma_producer(maps, schedule, first_stage);
    }
  }
}
