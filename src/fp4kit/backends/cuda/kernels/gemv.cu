// The product for few tokens, on mma.sync. Bound by reading the weights, and on small layers by the latency of the
// instructions before and after that. So all addresses are found while the previous kernel still runs.
//
// Layout. A "tile" is the 16 weight rows of one mma; if gated, 8 rows of each projection. A "step" is 256
// columns of a tile, of which lane (g, t) takes 64 consecutive ones, from rows g and g + 8. The cheapest
// decoding yields them in a permuted order, so the tokens are permuted alike. They are the mma's 8-wide side.
//
// Roles. There is about one block to an SM. Each warp streams its own weights (gemv_ring.cuh), and leaves a partial
// sum in shared memory for each tile that it touches. The block adds them up (gemv_epilogue.cuh). Several blocks
// may split K: a cluster on Hopper, and elsewhere with a second kernel (gemv_sum.cuh).
//
// There are two ways to deal a block's steps to its warps (gemv_schedule.cuh):
//   - It stages all its tokens in shared memory first (gemv_tokens.cuh), and warps take equal runs along the rows.
//   - With STREAMS_TOKENS, a warp takes every eighth step of all tiles, and fetches just those columns of the tokens
//     (gemv_token_stream.cuh). That needs no room for a whole K, and hides the fetching behind the weights.
//
// A block takes half an SM if its tokens and registers allow, so that the next kernel is resident when this one ends.
//
// Parameters: FORMAT, SOURCE, CODE_LAYOUT, SCALE_LAYOUT, SCALE_WIDTH, GATED, TOKEN_TILES (of 8), STREAMS_TOKENS, WARPS,
// DEPTH, SLOT_BYTES.
#include "gemv_tokens.cuh"
#include "gemv_warp.cuh"

// Half an SM's registers are too few to stream two tiles of tokens, or before Hopper, one tile with windows.
extern "C" __global__ void
    __launch_bounds__(THREADS, STREAMS_TOKENS && (TOKEN_TILES > 1 || (WINDOWS && TARGET < 90)) ? 1 : 2)
    fp4kit_gemv(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule) {
  // A brief kernel starts its successors at once and prefetches its first step. Behind a long one, what they
  // prefetch would leave L2 before its use.
  if (schedule.brief) let_next_kernel_start();
  const u32 index = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Share share(p, schedule);
  const Run run(schedule, share, index);

  extern __shared__ __align__(128) u8 rings[];  // config.configure_gemv sizes these
  uint4* const staged = reinterpret_cast<uint4*>(rings + WARPS * Ring::BYTES);
  const SumsMemory memory(schedule, share, staged + share.tokens * (STREAMS_TOKENS ? WARPS : share.steps) * PIECE);
  Warp warp = {share, memory, index, run, {p, share, run}, {shared_address(rings) + index * Ring::BYTES}};

  if (schedule.brief && run.steps > 0) WeightStream(warp.stream).prefetch_next();
#if STREAMS_TOKENS
  TokenStream tokens(p, share, run, shared_address(staged + index * share.tokens * PIECE));
#else
  const TokenStager tokens(p, schedule, share, staged);
#endif
  Epilogue epilogue(p, schedule, share, memory);
  wait_for_previous_kernel();

  if (!STREAMS_TOKENS || run.steps > 0) tokens.start_copies();  // first, or they would queue behind the weights
  commit_copies();
  let_next_kernel_start();
  warp.start_weights();
  epilogue.start_loads();
  memory.load_line_bottoms(p, share);
#if STREAMS_TOKENS
  if (WINDOWS) __syncthreads();
  warp.multiply_streamed(tokens);
#else
  wait_for_copies<DEPTH>();
  tokens.convert();
  __syncthreads();
  warp.multiply_staged(staged);
#endif
  __syncthreads();
  epilogue.store();
}
