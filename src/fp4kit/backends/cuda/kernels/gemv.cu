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
#include "gemv_epilogue.cuh"
#include "gemv_multiply.cuh"
#include "gemv_token_stream.cuh"
#include "gemv_tokens.cuh"

// One warp's way through its run.
struct Warp {
  const Share& share;
  const SumsMemory& memory;
  const u32 index;
  Run run;
  WeightStream stream;
  Ring ring;
  u64 policy;

  DEVICE void start_weights() {
    policy = evict_first_policy();
    UNROLL for (int slot = 0; slot < DEPTH; slot++) {
      if (slot < run.steps) ring.fill(stream, policy);
      ring.advance();
    }
  }

  DEVICE void multiply_staged(const uint4* staged) {
    const u32 lane = threadIdx.x % 32;
    for (; run.steps > 0; run.tile++, run.step = 0) {
      const uint4* tokens[TOKEN_TILES][2];  // a lane's first two words in the current pieces
      UNROLL for (int i = 0; i < TOKEN_TILES; i++) {
        const u32 token = min(8 * i + lane / 4, share.tokens - 1);
        const uint4* const piece = staged + (token * share.steps + run.step) * PIECE;
        UNROLL for (int w = 0; w < 2; w++) tokens[i][w] = piece + staged_index(token, lane % 4, w);
      }
      const auto token_word = [&](int tile, int w) { return tokens[tile][(w + w / 4) % 2][w / 2 * 8]; };
      const u32 bottoms[2] = {bottom(run.tile, 0), bottom(run.tile, 1)};

      Sums sums = {};
      const int steps_after_tile = max(run.steps - int(share.steps - run.step), 0);
#pragma unroll 1
      do {
        multiply_step(next_weights(), bottoms, token_word, sums);
        UNROLL for (auto& pointers : tokens) pointers[0] += PIECE, pointers[1] += PIECE;
      } while (--run.steps > steps_after_tile);
      flush_sums(sums, share.quads(), partial(run.tile));
    }
  }

  DEVICE void multiply_streamed(TokenStream& tokens) {
    for (bool first = true; run.steps > 0; first = false) {
      // The tokens' copies were committed with the weights' of `share.tiles` steps ago.
      if (share.tiles < DEPTH) wait_for_copies<0>();
      wait_for_copies<DEPTH - 1>();
      TokenRegisters registers;
      tokens.read(registers);
      if (run.steps > share.tiles) tokens.start_copies();
#pragma unroll 1
      for (u32 tile = 0; tile < share.tiles; tile++, run.steps--) {
        const Step weights = next_weights();
        const u32 bottoms[2] = {bottom(tile, 0), bottom(tile, 1)};
        Sums sums = {};
        if (!first) restore_sums(sums, share.quads(), partial(tile));
        multiply_step(weights, bottoms, [&](int i, int w) { return registers[i][w]; }, sums);
        flush_sums(sums, share.quads(), partial(tile));
      }
    }
  }

  DEVICE Step next_weights() {
    wait_for_copies<DEPTH - 1>();
    __syncwarp();
    const Step weights = ring.read();
    __syncwarp();
    if (run.steps > DEPTH) ring.fill(stream, policy);
    ring.advance();
    return weights;
  }

  DEVICE u32 bottom(u32 tile, int half) const {
    return WINDOWS ? memory.line_bottoms[16 * tile + threadIdx.x % 32 / 4 + 8 * half] : 0;
  }
  DEVICE float4* partial(u32 tile) const { return memory.partials + share.partial_offset(tile, index); }
};

// Half an SM's registers are too few to stream two tiles of tokens, or before Hopper, one tile with windows.
extern "C" __global__ void
    __launch_bounds__(THREADS, STREAMS_TOKENS && (TOKEN_TILES > 1 || (WINDOWS && TARGET < 90)) ? 1 : 2)
    fp4kit_gemv(const __grid_constant__ Product p, const __grid_constant__ Schedule schedule) {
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
  for (u32 line = threadIdx.x; WINDOWS && line < 16 * share.tiles; line += THREADS) {
    const int row = (share.first_tile + line / 16) * TILE_OUTPUTS + line % TILE_OUTPUTS;
    memory.line_bottoms[line] = row_window_bottom(p, line % 16 / TILE_OUTPUTS, share.batch, row);
  }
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
