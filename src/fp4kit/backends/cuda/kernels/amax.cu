// Finds a float tensor's largest finite magnitude, one partial maximum for each block. Bound by memory.
//
// Parameters: KIND.
#include "encode.cuh"
#include "global_scale.cuh"
#include "operand.cuh"

constexpr int THREADS = 1024;

// `extent` is [batches, rows, K / 16].
extern "C" __global__ void __launch_bounds__(THREADS)
    fp4kit_amax(const __grid_constant__ Operand x, const Strided partial_maxima, const Extent extent) {
  __shared__ float warp_maxima[THREADS / 32];
  let_next_kernel_start();
  wait_for_previous_kernel();

  float amax = 0.f;
  for (i64 index = thread_in_grid(); index < extent.size(); index += gridDim.x * THREADS) {
    const auto [batch, row, column] = extent.position(index);
    float values[16];
    load_values(x, KIND, batch, row, 16 * column, values);
    // Adding zero times itself turns an infinity into NaN, which fmaxf ignores.
    UNROLL for (int i = 0; i < 16; i++) amax = fmaxf(amax, fabsf(fmaf(values[i], 0.f, values[i])));
  }

  amax = warp_maximum(amax);
  if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = amax;
  __syncthreads();
  amax = warp_maximum(warp_maxima[threadIdx.x % 32]);
  if (threadIdx.x == 0) reinterpret_cast<float*>(partial_maxima.data)[blockIdx.x] = amax;
}
