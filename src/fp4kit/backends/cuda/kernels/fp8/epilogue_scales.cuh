// Brings the scales (scales.cuh) of an FP8 tile's tokens and weight rows to gemm's epilogue.
//
// A consumer has no registers to hold them through the main loop, and loading them after it would leave the tensor
// cores idle. So each warp copies the ones that it needs to shared memory while the main loop runs. Its buffer holds
// the scales of BLOCK_M tokens, and then those of its own 16 weight rows.
#pragma once
#include "fp8/scales.cuh"
#include "gemm/layout.cuh"

class Fp8EpilogueScales {
 public:
  DEVICE void start_copies(const LinearArgs& p, const Fp8Scales& scales, const Tile& tile) const {
    const int lane = thread % 32;
    const int half = lane % 2;
    const int first = (K_SLICES == 1 ? 0 : thread / SLICE_THREADS * (BLOCK_M / K_SLICES)) + lane;
    const float* const from = scales.token(tile.batch, tile.first_token + first);
    __syncwarp();  // Other lanes may still be reading the previous tile's scales.
    UNROLL for (int i = 0; i < BLOCK_M / K_SLICES; i += 32) {
      cp_async_4_if(i < int(tile.tokens) - first, shared_address(buffer + i + lane), from + i);
    }
    // The first two lanes of each quad copy the scales of the quad's two rows.
    const int row = min(tile.first_row + consumer_smem_row(thread, GATED ? 0 : half), p.n - 1);
    const RowScale* const of_row = scales.row(tile.batch, row, GATED ? half : 0);
    if (lane % 4 < 2) cp_async_4(shared_address(&row_scale(half)), &of_row->value);
    cp_async_commit();
  }

  DEVICE void wait() const {
    cp_async_wait<0>();
    __syncwarp();
  }

  // The whole warp must call this, after `wait`. Past the tile's tokens it sees stale scales, which may cost time only.
  DEVICE bool any_is_lossy() const {
    bool lossy = false;
    UNROLL for (int i = KIND == E5M2 ? 0 : BLOCK_M; i < BLOCK_M + 16; i += 32) {
      lossy |= buffer[min(i + thread % 32, BLOCK_M + 15)] == LOSSY;
    }
    return __any_sync(ALL_LANES, lossy);
  }

  // These two return the scale of one of this thread's two rows, and those of the two tokens of its fragment j.
  DEVICE float& row_scale(int half) const { return buffer[BLOCK_M + thread % 32 / 4 * 2 + half]; }
  DEVICE float2 token_scales(int j) const { return reinterpret_cast<float2*>(buffer)[4 * j + thread % 4]; }

 private:
  // The whole warp must construct this. Without `materialize`, the assembler would compute a thread's addresses once
  // for all tiles, and hold them in registers through the main loop.
  const u32 thread = IN_FP8 ? materialize(threadIdx.x) : 0;
  float* const buffer =
      reinterpret_cast<float*>(shared + EPILOGUE_SCALES_OFFSET) + thread / 32 * EPILOGUE_SCALES_PER_WARP;
};
