// Follows the FP8 product, and recomputes from the original operands those tiles of generic.cuh that have a wide
// token or row (fold_workspace.cuh).
//
// Every block scans all flags, which nearly always ends the kernel, so it is bound by the latency of one load.
// Otherwise the blocks take the tiles in turn.
#include "fold_workspace.cuh"
#include "generic.cuh"

// Mirrors folding.Repair.
struct Repair {
  u32 tiles;
  int gated;
};

// From L2, which is coherent.
DEVICE uint4 load_flags(const u8* address) {
  uint4 v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

DEVICE bool anything_is_wide(const FoldWorkspace& workspace) {
  constexpr int IN_FLIGHT = 4, STEP = 16 * THREADS;
  u32 any = 0;
#pragma unroll 1
  for (i64 first = workspace.wide_tokens + 16 * threadIdx.x; first < workspace.flags_end; first += IN_FLIGHT * STEP) {
    uint4 flags[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * STEP < workspace.flags_end) flags[i] = load_flags(workspace.at(first + i * STEP));
    }
    UNROLL for (const uint4& v : flags) any |= v.x | v.y | v.z | v.w;
  }
  return __syncthreads_or(any != 0);
}

// A thread looks at one token, or at the flag of one line of the weights' panel.
DEVICE bool tile_is_wide(const LinearArgs& p, const FoldWorkspace& workspace, bool gated, Tile tile) {
  const int line = threadIdx.x % TILE, tile_rows = rows_per_tile(gated);
  const int token = tile.first_token + line, row = tile.first_row + line % tile_rows;
  u8 flag = 0;
  if (threadIdx.x / TILE == 0 && token < p.m) {
    flag = workspace.at(workspace.wide_tokens)[i64(tile.batch) * p.m + token];
  } else if (threadIdx.x / TILE == 1 && row < p.n) {
    const i64 group = i64(tile.batch) * ceil_div(p.n, ROWS_PER_FLAG) + row / ROWS_PER_FLAG;
    flag = workspace.at(workspace.wide_rows[line / tile_rows])[group];
  }
  return __syncthreads_or(flag);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fp4kit_repair(const __grid_constant__ LinearArgs p, const __grid_constant__ FoldWorkspace workspace,
                  const Repair repair) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!anything_is_wide(workspace)) return;

  for (u32 index = blockIdx.x; index < repair.tiles; index += gridDim.x) {
    const Tile tile = tile_at(p, repair.gated, index);
    if (tile_is_wide(p, workspace, repair.gated, tile)) multiply_tile(p, repair.gated, tile, !is_fp4(p.x.kind));
  }
}
