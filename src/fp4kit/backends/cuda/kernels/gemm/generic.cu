// generic: the matmul for whatever the tensor-core kernels do not take, such as weights of any strides and alignment.
// Each CTA computes one tile of generic.cuh. Everything is a run-time argument, so the kernel compiles only once.
#include "common/pdl.cuh"
#include "gemm/generic.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) fp4kit_generic(const __grid_constant__ LinearArgs p, int gated) {
  pdl_launch_dependents();
  pdl_wait();
  multiply_tile(p, gated, tile_at(p, gated, blockIdx.x));
}
