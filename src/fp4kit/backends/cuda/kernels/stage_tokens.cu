// The pass over the tokens before gemm.cu's PERMUTED decoding; see stage_tokens.cuh.
//
// Parameters: SOURCE.
#include "stage_tokens.cuh"

extern "C" __global__ void __launch_bounds__(256)
    fp4kit_stage_tokens(const __grid_constant__ Operand x, const Strided out, const Extent extent, const int k) {
  stage_permuted<SOURCE>(x, out.data, extent, k);
}
