// Prepares an MXFP4 product for FP8 tensor cores (fold.cuh), into one workspace (fold_workspace.cuh).
//
// The first blocks scan the weights' scales, eight rows to a warp; the weights themselves stay as they are. Each of
// the other blocks folds one token, and quantizes it first if it is a float. Bound by memory.
//
// Parameters: KIND (of x: MXFP4 or a float), HELD, ONE_PASS, and ALIGNED: x is in plain layouts, with contiguous rows
// whose values start on 16 bytes.
#include "fold_tokens.cuh"
#include "fold_weights.cuh"

// Mirrors folding.Schedule.
struct Schedule {
  u32 groups;          // of eight rows, in all batches of one projection
  u32 scan_blocks[2];  // the end of each projection's blocks
  int scale_widths[2];
  int passes;  // of a block over its token
};

static_assert(sizeof(WarpExchange) == 1168, "mirrored in folding.py");

// Some blocks must be loading while others compute.
constexpr int REGISTERS = KIND == FLOAT32 ? (ALIGNED ? 64 : 128) : ALIGNED && ONE_PASS && KIND != FLOAT16 ? 48 : 64;

extern "C" __global__ void __maxnreg__(REGISTERS)
    fp4kit_fold(const __grid_constant__ LinearArgs p, const __grid_constant__ FoldWorkspace workspace,
                const __grid_constant__ Schedule schedule) {
  let_next_kernel_start();
  if (blockIdx.x >= schedule.scan_blocks[1]) {
    return fold_token(p, workspace, blockIdx.x - schedule.scan_blocks[1], ONE_PASS ? 1 : schedule.passes);
  }
  const int projection = blockIdx.x >= schedule.scan_blocks[0];
  const u32 group = (blockIdx.x - projection * schedule.scan_blocks[0]) * (blockDim.x / 32) + threadIdx.x / 32;
  if (group >= schedule.groups) return;
  scan_rows(p, workspace, projection, group, schedule.scale_widths[projection]);
  if (blockIdx.x == 0 && threadIdx.x < (-workspace.flags_end & 15)) workspace.at(workspace.flags_end)[threadIdx.x] = 0;
}
