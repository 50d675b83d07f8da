// Finds a float tensor's largest finite magnitude. Each CTA writes one partial maximum, and quantize.cu reduces those.
// It is bound by memory.
//
// Parameters:
//   KIND  The type of x.
#include "common/operand.cuh"
#include "common/pdl.cuh"
#include "quantize/global_scale.cuh"

constexpr int THREADS = 1024;

// `extent` is [batches, rows, K / 16].
extern "C" __global__ void __launch_bounds__(THREADS)
    fp4kit_amax(const __grid_constant__ Operand x, const Strided partial_maxima, const Extent extent) {
  __shared__ float warp_maxima[THREADS / 32];
  pdl_launch_dependents();
  pdl_wait();

  // 1. Each thread strides through the tensor, 16 values at a time.
  float amax = 0.f;
  for (i64 index = thread_in_grid(); index < extent.size(); index += gridDim.x * THREADS) {
    const auto [batch, row, column] = extent.position(index);
    float values[16];
    load_values(x, KIND, batch, row, 16 * column, values);
    // Adding zero times itself turns an infinity into NaN, which fmaxf ignores.
    UNROLL for (int i = 0; i < 16; i++) amax = fmaxf(amax, fabsf(fmaf(values[i], 0.f, values[i])));
  }

  // 2. Reduce within each warp, and then across the warps.
  amax = warp_maximum(amax);
  if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = amax;
  __syncthreads();
  amax = warp_maximum(warp_maxima[threadIdx.x % 32]);
  if (threadIdx.x == 0) reinterpret_cast<float*>(partial_maxima.data)[blockIdx.x] = amax;
}
