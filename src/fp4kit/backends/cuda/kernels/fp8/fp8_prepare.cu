// fp8_prepare: the first of the three kernels of an MXFP4 matmul on FP8 tensor cores. It is bound by memory.
//
//   fp8_prepare  -->  gemm with DECODING = TO_FP8  -->  fp8_fallback
//
// Its CTAs have two roles, and both write to one workspace (workspace.cuh):
//   - The first CTAs scan the weights' scales, eight rows to a warp (scan_weights.cuh). The weights stay as they are,
//     because gemm converts them in registers.
//   - Each of the other CTAs converts one token to FP8, and quantizes it first if it is a float (convert_x.cuh).
//
// Parameters:
//   KIND               The type of x: MXFP4 or a float.
//   BLOCKS_PER_THREAD  How many blocks of a token a thread holds in its registers in each pass.
//   ALIGNED            Whether x has plain layouts and contiguous rows, whose values start on 16 bytes.
//   ONE_PASS           Whether the CTA's registers hold a whole token.
#include "fp8/convert_x.cuh"
#include "fp8/scan_weights.cuh"

// Mirrors structs.Fp8Schedule.
struct Schedule {
  u32 row_groups;    // the groups of eight rows in all batch entries of one projection
  u32 scan_ends[2];  // for each projection, the end of the CTAs that scan it
  int scale_alignments[2];
  int passes;  // how many a CTA needs over its token
};

static_assert(sizeof(WarpBuffer) == 1168, "fp8_launches.py sizes the shared memory");

// Few registers let several CTAs share an SM, so that some are loading while others compute.
constexpr int REGISTERS = KIND == FLOAT32 ? (ALIGNED ? 64 : 128) : ALIGNED && ONE_PASS && KIND != FLOAT16 ? 48 : 64;

extern "C" __global__ void __maxnreg__(REGISTERS)
    fp4kit_fp8_prepare(const __grid_constant__ LinearArgs p, const __grid_constant__ Fp8Workspace workspace,
                       const __grid_constant__ Schedule schedule) {
  pdl_launch_dependents();
  if (blockIdx.x >= schedule.scan_ends[1]) {
    return convert_token(p, workspace, blockIdx.x - schedule.scan_ends[1], ONE_PASS ? 1 : schedule.passes);
  }
  const int projection = blockIdx.x >= schedule.scan_ends[0];
  const u32 row_group = (blockIdx.x - projection * schedule.scan_ends[0]) * (blockDim.x / 32) + threadIdx.x / 32;
  if (row_group >= schedule.row_groups) return;
  scan_rows(p, workspace, projection, row_group, schedule.scale_alignments[projection]);

  // The first warp also pads the flags with zeros to a multiple of 16 bytes.
  if (blockIdx.x == 0 && threadIdx.x < (-workspace.flags_end & 15)) workspace.at(workspace.flags_end)[threadIdx.x] = 0;
}
