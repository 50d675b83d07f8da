// mma_gemm's split-K. Each CTA stores its sums in a global workspace, and a second kernel, mma_gemm_reduce, adds
// them up in the order of their ranks. Each of its threads takes four outputs.
#pragma once
#include "common/pdl.cuh"
#include "mma_gemm/epilogue.cuh"

// The workspace is float32 [rank][projection][batch][M][N], with N rounded up to a multiple of 4.
DEVICE float4& split_k_partial(const LinearArgs& p, const Schedule& schedule, u32 rank, int projection,
                               Extent::Position at) {
  const i64 matrix = i64(rank * (1 + GATED) + projection) * p.batches + at.batch;
  const i64 index = (matrix * p.m + at.row) * schedule.row_vectors.value + at.column / 4;
  return reinterpret_cast<float4*>(schedule.partials.data)[index];
}

extern "C" __global__ void __launch_bounds__(256, 2)
    fp4kit_mma_gemm_reduce(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule) {
  const u32 index = thread_in_grid();
  const u32 token = index / schedule.row_vectors;
  const Extent::Position at = {token / schedule.tokens, token % schedule.tokens, index % schedule.row_vectors * 4};
  pdl_wait();
  if (at.batch >= p.batches) return;

  OutputRows rows;
  rows.load(p, at.batch, at.column);
  Sums sums = {};
#pragma unroll 4
  for (u32 rank = 0; rank < schedule.split_k; rank++) {
    UNROLL for (int i = 0; i <= GATED; i++) add(sums[i], split_k_partial(p, schedule, rank, i, at));
  }
  rows.store(p, schedule, at, sums);
}
