// fp8_fallback: follows an FP8 gemm, and replaces the outputs that FP8 could not compute exactly. Each tile of
// gemm/generic.cuh that has a lossy token or row (workspace.cuh) is computed again in float32, from the original
// operands.
//
// The device decides this, so the host never waits. Nearly always nothing is lossy, and the kernel is bound by the
// latency of one load.
#include "common/pdl.cuh"
#include "fp8/workspace.cuh"
#include "gemm/generic.cuh"

// Mirrors structs.Fp8Fallback.
struct Fp8Fallback {
  u32 tiles;
  int gated;
};

// This load bypasses L1 and reads from L2, which is coherent with the earlier kernels.
DEVICE uint4 load_flags(const u8* address) {
  uint4 v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

DEVICE bool anything_is_lossy(const Fp8Workspace& workspace) {
  constexpr int IN_FLIGHT = 4;
  constexpr int STEP = 16 * THREADS;
  u32 any = 0;
#pragma unroll 1
  for (i64 first = workspace.lossy_tokens + 16 * threadIdx.x; first < workspace.flags_end; first += IN_FLIGHT * STEP) {
    uint4 flags[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * STEP < workspace.flags_end) flags[i] = load_flags(workspace.at(first + i * STEP));
    }
    UNROLL for (const uint4& v : flags) any |= v.x | v.y | v.z | v.w;
  }
  return __syncthreads_or(any != 0);
}

// The CTA's first TILE threads each look at one token, and the next TILE threads at the flags of one weight row.
DEVICE bool tile_is_lossy(const LinearArgs& p, const Fp8Workspace& workspace, bool gated, Tile tile) {
  const int panel_row = threadIdx.x % TILE;
  const int tile_n = output_n(gated);
  const int token = tile.first_token + panel_row;
  const int row = tile.first_row + panel_row % tile_n;
  u8 flag = 0;
  if (threadIdx.x / TILE == 0 && token < p.m) {
    flag = workspace.at(workspace.lossy_tokens)[i64(tile.batch) * p.m + token];
  } else if (threadIdx.x / TILE == 1 && row < p.n) {
    const i64 group = i64(tile.batch) * ceil_div(p.n, ROWS_PER_FLAG) + row / ROWS_PER_FLAG;
    flag = workspace.at(workspace.lossy_rows[panel_row / tile_n])[group];
  }
  return __syncthreads_or(flag);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fp4kit_fp8_fallback(const __grid_constant__ LinearArgs p, const __grid_constant__ Fp8Workspace workspace,
                        const Fp8Fallback args) {
  pdl_launch_dependents();
  pdl_wait();

  // 1. Every CTA scans all the flags.
  if (!anything_is_lossy(workspace)) return;

  // 2. The CTAs take the tiles in turn, and skip those that are exact.
  for (u32 index = blockIdx.x; index < args.tiles; index += gridDim.x) {
    const Tile tile = tile_at(p, args.gated, index);
    if (tile_is_lossy(p, workspace, args.gated, tile)) multiply_tile(p, args.gated, tile, !is_fp4(p.x.kind));
  }
}
