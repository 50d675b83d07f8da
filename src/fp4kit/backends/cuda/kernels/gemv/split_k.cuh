// gemv's split-K on chips without clusters. Each CTA stores its sums in a global workspace, and a second kernel,
// gemv_reduce, adds them up in the order of their ranks. Each of its threads takes one output. It is bound by latency.
#pragma once
#include "common/pdl.cuh"
#include "gemv/scheduler.cuh"

#if !USES_CLUSTERS
// The workspace is float32 [rank][projection][batch][M][N].
DEVICE float& split_k_partial(const LinearArgs& p, const Schedule& schedule, u32 rank, int projection,
                              Extent::Position at) {
  const i64 matrix = i64(rank * (1 + GATED) + projection) * p.batches + at.batch;
  return reinterpret_cast<float*>(schedule.partials.data)[(matrix * p.m + at.row) * p.n + at.column];
}

extern "C" __global__ void __launch_bounds__(256)
    fp4kit_gemv_reduce(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule) {
  // 1. Find this thread's output.
  pdl_launch_dependents();
  const Extent outputs = {p.batches, p.m, p.n};
  const Extent::Position output = outputs.position(thread_in_grid());
  const auto [batch, token, row] = output;
  pdl_wait();
  if (thread_in_grid() >= outputs.size()) return;

  // 2. Add up each projection's partials, and apply its scales and its bias.
  const float x_scale = load_global_scale(p.x, batch, token) * residual_scale(FORMAT, KIND);
  float totals[1 + GATED] = {};
  float values[1 + GATED];
  UNROLL for (int i = 0; i <= GATED; i++) {
    const ScaleAndBias scale_and_bias = load_scale_and_bias(p, i, batch, row);
#pragma unroll 4
    for (u32 rank = 0; rank < schedule.split_k; rank++) totals[i] += split_k_partial(p, schedule, rank, i, output);
    values[i] = apply_scales_and_bias(totals[i], scale_and_bias, x_scale);
  }

  // 3. Store the output, and compute it again if its row may have left its window (common/scale_window.cuh).
  store_output(p, batch, token, row, GATED ? swiglu(p, values[0], values[GATED]) : values[0]);
  if (WINDOWS && !is_finite(totals[0] + totals[GATED])) recompute_output(p, GATED, batch, token, token, row);
}
#endif
