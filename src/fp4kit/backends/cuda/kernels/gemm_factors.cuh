// The factors of an FP8 tile's tokens and rows (fold.cuh), on their way to gemm.cu's epilogue.
//
// A consumer has no registers to hold them through a tile, and loading them after it leaves the tensor cores idle. So
// each warp copies its own to shared memory meanwhile.
#pragma once
#include "gemm_tile.cuh"

class TileFactors {
 public:
  DEVICE void start_copies(const LinearArgs& p, const Tile& tile) const {
    const int lane = threadIdx.x % 32, half = lane % 2;
    __syncwarp();  // other lanes may still be reading the last tile's
    UNROLL for (int i = 0; i < TILE_TOKENS; i += 32) {
      const u8* const from = p.x.global_scale.at(tile.batch, min(tile.first_token + i + lane, p.m - 1));
      if (i + lane < TILE_TOKENS) copy_4_async(shared_address(factors + i + lane), from);
    }
    const int row = min(tile.first_row + own_line(threadIdx.x, GATED ? 0 : half), p.n - 1);
    const u8* const from = p.projections[GATED ? half : 0].weights.global_scale.at(tile.batch, row);
    if (lane % 4 < 2) copy_4_async(shared_address(&of_row(half)), from);
    commit_copies();
  }

  DEVICE void wait() const {
    wait_for_copies<0>();
    __syncwarp();
  }

  // For this thread's sums: of one of its two rows, and of its two tokens in octet j.
  DEVICE float& of_row(int half) const { return factors[TILE_TOKENS + threadIdx.x % 32 / 4 * 2 + half]; }
  DEVICE float2 of_tokens(int j) const { return reinterpret_cast<float2*>(factors)[4 * j + threadIdx.x % 4]; }

 private:
  float* const factors = reinterpret_cast<float*>(shared + FACTORS_OFFSET) + threadIdx.x / 32 * WARP_FACTORS;
};
