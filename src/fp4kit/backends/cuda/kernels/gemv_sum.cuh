// Without clusters, blocks of gemv.cu that split K leave their sums in global memory, and a second kernel adds
// them in a fixed order. A thread of it takes one output. Bound by latency.
#pragma once
#include "gemv_schedule.cuh"

#if !USES_CLUSTERS
// They are [rank, projection, batch, token, row].
DEVICE float& partial_sum(const LinearArgs& p, const Schedule& schedule, u32 rank, int projection, Extent::Position at) {
  const i64 matrix = i64(rank * (1 + GATED) + projection) * p.batches + at.batch;
  return reinterpret_cast<float*>(schedule.partial_sums.data)[(matrix * p.m + at.row) * p.n + at.column];
}

extern "C" __global__ void __launch_bounds__(256)
    fp4kit_gemv_sum(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule) {
  let_next_kernel_start();
  const Extent outputs = {p.batches, p.m, p.n};
  const Extent::Position output = outputs.position(thread_in_grid());
  const auto [batch, token, row] = output;
  wait_for_previous_kernel();
  if (thread_in_grid() >= outputs.size()) return;

  const float token_scale = load_global_scale(p.x, batch, token) * weight_deficit(FORMAT, KIND);
  float sums[1 + GATED] = {}, values[1 + GATED];
  UNROLL for (int i = 0; i <= GATED; i++) {
    const RowTerms terms = load_row_terms(p, i, batch, row);
#pragma unroll 4
    for (u32 rank = 0; rank < schedule.split; rank++) sums[i] += partial_sum(p, schedule, rank, i, output);
    values[i] = finish_sum(sums[i], terms, token_scale);
  }
  store_output(p, batch, token, row, GATED ? swiglu(p, values[0], values[GATED]) : values[0]);
  if (WINDOWS && !is_finite(sums[0] + sums[GATED])) repair_output(p, GATED, batch, token, token, row);
}
#endif
