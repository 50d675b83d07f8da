// interleave_x: prepares x for gemm's INTERLEAVED decoding, as a dense 16-bit matrix that is reordered along K.
// FP4 activations are expanded in the same pass, and float ones are quantized first if that was asked for.
//
// With few tokens the kernel is bound by the latency of one thread's instructions. So a thread takes only 8 values, and
// computes their addresses before it waits for the previous kernel. It uses no shared memory.
//
// Parameters:
//   X_SOURCE  How x becomes 16-bit values (common/activations.cuh).
#include "gemm/interleave_x.cuh"

extern "C" __global__ void __launch_bounds__(256)
    fp4kit_interleave_x(const __grid_constant__ Operand x, const Strided out, const Extent extent, const int k) {
  interleave_x<X_SOURCE>(x, out.data, extent, k);
}
