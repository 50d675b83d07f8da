// Writes tokens that TMA cannot read as they are to a dense 16-bit buffer, for gemm.cu.
// A thread stages 32 values. Bound by memory, or at few tokens by the launch.
//
// Parameters: SOURCE.
#include "tokens.cuh"

// `extent` is [batches, staged tokens, K / 32].
extern "C" __global__ void __launch_bounds__(128)
    fp4kit_stage_tokens(const __grid_constant__ Operand x, const Strided out, const Extent extent) {
  let_next_kernel_start();
  const i64 index = thread_in_grid();
  const auto [batch, staged, group] = extent.position(index);
  wait_for_previous_kernel();
  if (index >= extent.size()) return;
  uint4 values[4];
  stage_32_values<SOURCE>(x, batch, staged, 32 * group, values);
  UNROLL for (int i = 0; i < 4; i++) reinterpret_cast<uint4*>(out.data)[4 * index + i] = values[i];
}
