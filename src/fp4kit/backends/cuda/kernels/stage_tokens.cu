// Writes tokens that TMA cannot read as they are to a dense 16-bit buffer, for gemm.cu. At few tokens it is bound
// by the latency of one thread's instructions, so a thread takes only 8 values.
//
// Parameters: SOURCE.
#include "tokens.cuh"

// `extent` is [batches, staged tokens, K / 8].
extern "C" __global__ void __launch_bounds__(256)
    fp4kit_stage_tokens(const __grid_constant__ Operand x, const Strided out, const Extent extent) {
  let_next_kernel_start();
  const i64 index = thread_in_grid();
  // Threads past the end repeat the last one's work, as quantizing needs whole warps.
  const auto [batch, staged, column] = extent.position(min(index, extent.size() - 1));
  wait_for_previous_kernel();
  uint4 values[1];
  stage_values<SOURCE>(x, batch, staged, 8 * column, values);
  if (index < extent.size()) reinterpret_cast<uint4*>(out.data)[index] = values[0];
}
