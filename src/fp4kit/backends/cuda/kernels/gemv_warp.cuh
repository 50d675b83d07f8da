// The main loop of gemv.cu: one warp's way through its run.
#pragma once
#include "gemv_epilogue.cuh"
#include "gemv_multiply.cuh"
#include "gemv_token_stream.cuh"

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
