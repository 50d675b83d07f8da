// The product for whatever the tensor-core kernels do not take: float32 tokens, and weights of any strides,
// alignment and K. Everything is a run-time argument, so it compiles once. A block owns one tile of generic.cuh.
#include "generic.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) fp4kit_generic(const __grid_constant__ LinearArgs p, int gated) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  multiply_tile(p, gated, tile_at(p, gated, blockIdx.x), false);
}
