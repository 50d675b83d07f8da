// Brings the row scales (convert.cuh) of an FP8 tile's tokens and weight rows to gemm's epilogue.
//
// A consumer has no registers to hold them through the main loop, and loading them after it would leave the tensor
// cores idle. So each warp copies the ones that it needs to shared memory while the main loop runs. Its buffer holds
// the scales of BLOCK_M tokens, and then those of its own 16 weight rows.
#pragma once
#include "common/linear_args.cuh"
#include "gemm/layout.cuh"

class Fp8EpilogueScales {
 public:
  // The host passes the row scales to gemm as the operands' global scales.
  DEVICE void start_copies(const LinearArgs& p, const Tile& tile) const {
    const int lane = threadIdx.x % 32;
    const int half = lane % 2;
    __syncwarp();  // Other lanes may still be reading the previous tile's scales.
    UNROLL for (int i = 0; i < BLOCK_M; i += 32) {
      const u8* const from = p.x.global_scale.at(tile.batch, min(tile.first_token + i + lane, p.m - 1));
      if (i + lane < BLOCK_M) cp_async_4(shared_address(buffer + i + lane), from);
    }
    // The first two lanes of each quad copy the scales of the quad's two rows.
    const int row = min(tile.first_row + consumer_smem_row(threadIdx.x, GATED ? 0 : half), p.n - 1);
    const u8* const from = p.projections[GATED ? half : 0].weights.global_scale.at(tile.batch, row);
    if (lane % 4 < 2) cp_async_4(shared_address(&row_scale(half)), from);
    cp_async_commit();
  }

  DEVICE void wait() const {
    cp_async_wait<0>();
    __syncwarp();
  }

  // These two return the scale of one of this thread's two rows, and those of the two tokens of its fragment j.
  DEVICE float& row_scale(int half) const { return buffer[BLOCK_M + threadIdx.x % 32 / 4 * 2 + half]; }
  DEVICE float2 token_scales(int j) const { return reinterpret_cast<float2*>(buffer)[4 * j + threadIdx.x % 4]; }

 private:
  float* const buffer =
      reinterpret_cast<float*>(shared + EPILOGUE_SCALES_OFFSET) + threadIdx.x / 32 * EPILOGUE_SCALES_PER_WARP;
};
