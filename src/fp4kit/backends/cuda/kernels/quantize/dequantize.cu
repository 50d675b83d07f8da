// Expands an FP4 tensor to a dense float one. Each thread writes 8 values. It is bound by those stores.
#include "common/operand.cuh"
#include "common/pdl.cuh"

// `extent` is [batches, rows, K / 8].
extern "C" __global__ void __launch_bounds__(256)
    fp4kit_dequantize(const __grid_constant__ Operand q, const Operand out, const Extent extent) {
  // 1. Find this thread's values while the previous kernel still runs.
  pdl_launch_dependents();
  const i64 index = thread_in_grid();
  const auto [batch, row, column] = extent.position(index);
  pdl_wait();
  if (index >= extent.size()) return;

  // 2. Decode and scale them. The assumption drops the branches for float tensors from `load_values`.
  __builtin_assume(is_fp4(q.kind));
  float v[8];
  load_values(q, q.kind, batch, row, 8 * column, v);
  const float global_scale = load_global_scale(q, batch, row);
  UNROLL for (int i = 0; i < 8; i++) v[i] *= global_scale;

  // 3. Store them 16 bytes at a time.
  if (out.kind == FLOAT32) {
    float4* to = reinterpret_cast<float4*>(out.values.data) + 2 * index;
    to[0] = {v[0], v[1], v[2], v[3]};
    to[1] = {v[4], v[5], v[6], v[7]};
  } else {
    const auto pair = [&](int i) { return round_to_pair(out.kind, v[i], v[i + 1]); };
    reinterpret_cast<uint4*>(out.values.data)[index] = {pair(0), pair(2), pair(4), pair(6)};
  }
}
