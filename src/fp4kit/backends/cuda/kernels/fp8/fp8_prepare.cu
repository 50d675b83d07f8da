// fp8_prepare: comes before a matmul on FP8 tensor cores, and finds the scales of scales.cuh. It is bound by memory.
//
// Its CTAs have two roles:
//   - The first CTAs scan the weights' block scales (scan_weights.cuh). The weights stay as they are, because the
//     matmul converts them in registers.
//   - The others convert the tokens (convert_x.cuh).
//
// Parameters:
//   X_KIND   The type of x: MXFP4 or a float.
//   KIND     The type of the converted tokens. For E5M2, a float x is first quantized to MXFP4.
//   ALIGNED  Whether x is a float tensor whose rows are contiguous and start on 16 bytes.
//   VECTORS  How many vectors of 8 values a thread holds.
#include "fp8/convert_x.cuh"
#include "fp8/scan_weights.cuh"

// Few registers let several CTAs share an SM, so that some are loading while others compute.
extern "C" __global__ void __maxnreg__((ALIGNED && KIND == E4M3 ? 24 : 32) + VECTORS * (X_KIND == FLOAT32 ? 16 : 6))
    fp4kit_fp8_prepare(const __grid_constant__ LinearArgs p, const __grid_constant__ Fp8Tokens tokens,
                       const __grid_constant__ Fp8Scales scales, const __grid_constant__ Fp8Scan scan) {
  pdl_launch_dependents();
  if (blockIdx.x < scan.ctas) {
    scan_rows(p, scan, scales);
  } else {
    convert_tokens(p, tokens, scales, blockIdx.x - scan.ctas);
  }
}
