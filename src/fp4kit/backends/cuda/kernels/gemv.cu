// The product for few tokens, on mma.sync. Bound by reading the weights.
//
// Layout. A "tile" is the 16 weight rows of one mma; if gated, 8 rows of each projection. A "step" is 256
// columns of a tile, of which lane (g, t) takes 64 consecutive ones, from rows g and g + 8. The cheapest
// decoding yields them in a permuted order, so each block stages all tokens once in shared memory, permuted
// alike. Tokens are the mma's 8-wide side.
//
// Roles. A block owns a run of tiles, about one block to an SM. Its steps are dealt to its warps in equal
// consecutive runs, whatever the shape. Each warp streams its own weights (gemv_ring.cuh), and leaves a partial
// sum in shared memory for each tile that it touches; the block adds them up in a fixed order
// (gemv_epilogue.cuh).
//
// A block takes half an SM, if its tokens allow, so that the next kernel is already resident when this one ends.
//
// Parameters: FORMAT, SOURCE, CODE_LAYOUT, SCALE_LAYOUT, SCALE_WIDTH, GATED, TOKEN_TILES (of 8), WARPS, DEPTH,
// SLOT_BYTES.
#include "gemv_epilogue.cuh"

constexpr Kind KIND = staged_kind(SOURCE);
constexpr int THREADS = 32 * WARPS;

DEVICE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                      \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (KIND == BFLOAT16) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// A staged token is [step][word of a lane's codes][t] of uint4. The pitch puts the next token in other banks.
DEVICE int token_pitch(int steps) { return 32 * steps + 4; }

DEVICE void stage_tokens(const Product& p, int batch, int steps, uint4* staged) {
  const u32 groups = STEP_K / 32 * steps;
  for (u32 index = threadIdx.x; index < p.tokens * PARTS * groups; index += THREADS) {
    const u32 token = index / groups, group = index % groups;
    uint4 values[4] = {};
    if (32 * group < p.k) stage_values<SOURCE>(p.x, batch, token, 32 * group, values);
    uint4* to = staged + token * token_pitch(steps) + group / 8 * 32 + group % 2 * 16 + group % 8 / 2;
    UNROLL for (int w = 0; w < 4; w++) to[4 * w] = permute_like_codes(values[w]);
  }
}

using Sums = float[TOKEN_TILES][4];
using TokenPointers = const uint4* [TOKEN_TILES];

// `scale` takes a tiny pair, its half of the tile, and which 16 of the lane's 64 columns it lies in.
template <typename Scale>
DEVICE void multiply_decoded(const Step& step, const TokenPointers& tokens, Sums& sums, Scale scale) {
  Sums run = {};  // tensor cores truncate as they accumulate, so ordinary additions join the steps
  UNROLL for (int w = 0; w < 8; w++) {
    u32 a[2][4];
    UNROLL for (int half = 0; half < 2; half++) {
      tiny_pairs_permuted<KIND>(word(step.codes[half][w / 4], w % 4), a[half]);
      UNROLL for (int i = 0; i < 4; i++) a[half][i] = scale(a[half][i], half, w / 2);
    }
    UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
      const uint4 b = tokens[tile][4 * w];
      mma(run[tile], a[0][0], a[1][0], a[0][1], a[1][1], b.x, b.y);
      mma(run[tile], a[0][2], a[1][2], a[0][3], a[1][3], b.z, b.w);
    }
  }
  UNROLL for (int i = 0; i < 4 * TOKEN_TILES; i++) sums[i / 4][i % 4] += run[i / 4][i % 4];
}

DEVICE void multiply_step(const Step& step, const TokenPointers& tokens, Sums& sums) {
  const auto e8m0 = [&](int half, int group) { return step.scales[half] >> 8 * group & 0xFF; };
  if constexpr (FORMAT == MXFP4) {
    // Real scales are small, and then one multiplication does.
    if (__all_sync(~0u, max(max(e8m0(0, 0), e8m0(0, 1)), max(e8m0(1, 0), e8m0(1, 1))) <= LARGEST_NARROW_E8M0)) {
      multiply_decoded(step, tokens, sums, [&](u32 tiny, int half, int sixteen) {
        return multiply_by_half<KIND>(tiny, narrow_mxfp4_multiplier(e8m0(half, sixteen / 2)), 0);
      });
      return;
    }
  }
  multiply_decoded(step, tokens, sums, [&](u32 tiny, int half, int sixteen) {
    const int group = sixteen / 2;
    const u32 multipliers = FORMAT == NVFP4 ? nvfp4_multipliers<KIND>(step.scales[half] >> 16 * group)
                                            : mxfp4_multiplier_factors(e8m0(half, group));
    return apply_multipliers<FORMAT, KIND>(tiny, multipliers, sixteen % 2);
  });
}

// Moves a warp's sums to `partial`, which is [staged token][16 rows].
DEVICE void flush_sums(Sums& sums, int staged_tokens, float* partial) {
  UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int token = 8 * tile + threadIdx.x % 4 * 2 + i % 2, row = threadIdx.x % 32 / 4 + i / 2 * 8;
      if (token < staged_tokens) partial[16 * token + row] = sums[tile][i];
      sums[tile][i] = 0.f;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    fp4kit_gemv(const __grid_constant__ Product p, const Schedule schedule) {
  // A brief kernel starts its successors at once and prefetches its first step. Behind a long one, what they
  // prefetch would leave L2 before its use.
  if (schedule.brief) let_next_kernel_start();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Share share(p, schedule);
  const int first_step = warp * share.steps_per_warp;
  int remaining = min(share.steps_per_warp, share.tiles * share.steps - first_step);
  int tile = first_step / share.steps, step = first_step % share.steps;

  extern __shared__ __align__(128) Slot rings[];  // config.configure_gemv sizes these three
  uint4* const staged = reinterpret_cast<uint4*>(rings + WARPS * DEPTH);
  float* const partials = reinterpret_cast<float*>(staged + share.staged_tokens * token_pitch(share.steps));
  Slot* const ring = rings + warp * DEPTH;

  WeightStream stream(p, share.batch, share.first_tile + tile, step);
  if (schedule.brief && remaining > 0) WeightStream(stream).prefetch_next();
  wait_for_previous_kernel();
  let_next_kernel_start();

  stage_tokens(p, share.batch, share.steps, staged);  // first, or these loads would queue behind the weights
  const u64 policy = evict_first_policy();
#pragma unroll 1
  for (int slot = 0; slot < DEPTH; slot++) {
    if (slot < remaining) stream.copy_next(ring[slot], policy);
    commit_copies();
  }
  const int outputs = share.tiles * p.tokens * TILE_OUTPUTS;
  int output_index = THREADS - 1 - threadIdx.x;  // the last threads have had the least staging to do
  Output output = {};
  if (output_index < outputs) output.prepare(p, share, output_index);
  __syncthreads();

  Sums sums = {};
  for (int slot = 0; remaining > 0; slot = slot + 1 == DEPTH ? 0 : slot + 1) {
    wait_for_copies<DEPTH - 1>();
    __syncwarp();
    const Step weights = read_slot(ring[slot]);
    __syncwarp();
    if (remaining > DEPTH) stream.copy_next(ring[slot], policy);
    commit_copies();

    TokenPointers tokens;
    UNROLL for (int i = 0; i < TOKEN_TILES; i++) {
      const int token = min(8 * i + lane / 4, share.staged_tokens - 1);
      tokens[i] = staged + token * token_pitch(share.steps) + 32 * step + lane % 4;
    }
    multiply_step(weights, tokens, sums);
    remaining--, step++;
    if (step == share.steps || remaining == 0) {
      flush_sums(sums, share.staged_tokens, partials + share.partial_offset(tile, warp));
      step = 0, tile++;
    }
  }
  __syncthreads();

  while (output_index < outputs) {
    output.store(p, share, partials);
    output_index += THREADS;
    if (output_index < outputs) output.prepare(p, share, output_index);
  }
}
