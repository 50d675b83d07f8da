// mma_gemm: out[M, N] = x[M, K] w[N, K]^T for 16-bit tokens and FP4 weights, on mma.sync and cp.async. It is the GEMM
// of every NVIDIA chip from Ampere on that lacks wgmma.
//
// The kernel is bound by issuing instructions, since the warps that multiply also decode. So each decoded weight meets
// up to 128 tokens, and no two warps of a CTA decode the same one.
//
// As in gemv, the weights are operand A of an m16n8k16 mma, and 8 tokens are its operand B. common/types.cuh defines
// the words that all kernels share, and these are mma_gemm's own:
//   tile      The BLOCK_N weight rows and BLOCK_M tokens of a CTA.
//   half      The first or the last BLOCK_N / 2 rows of a tile. In a gated matmul, they are of gate and of up.
//   row tile  The 16 weight rows of one mma. 8 come from each half.
//   m-tile    The 8 tokens of one mma.
//   k-tile    The BLOCK_K columns of one stage.
//   step      64 columns of a k-tile. Lane (g, t) takes columns 16 t to 16 t + 15, which share a scale. A dot product
//             ignores the order of K, so the lane only has to read the same columns of x.
//
// The warps are WARPS_N side by side along N, times K_SLICES that share each k-tile's steps. All of them copy:
//
//   x, codes, scales --cp.async--> ring of stages --> registers --decode--> mma --> add up the slices --> out
//
//   | stage 0 | ... | stage STAGES-1 | each row's global scale and bias |      The epilogue reuses the stages.
//
// Several CTAs may split K as well, and a second kernel then adds them up (split_k.cuh). There are no registers for
// promoting the accumulators, so mma_gemm_config.py limits the columns that one warp takes.
//
// Parameters (variants.py sets them):
//   FORMAT, GATED, CODE_LAYOUT, SCALE_LAYOUT, SCALE_ALIGNMENT   These describe the weights, as in gemm/gemm.cu.
//   KIND                 The type of x.
//   ROW_TILES, M_TILES   What one warp multiplies.
//   WARPS_N, K_SLICES    The warps of a CTA.
//   BLOCK_K, STAGES      The size of the ring.
//   CTAS_PER_SM          So many CTAs must fit an SM's registers.
//   SHARED_BYTES         What the launch gives a CTA.
#include "common/pdl.cuh"
#include "mma_gemm/mainloop.cuh"
#include "mma_gemm/split_k.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    fp4kit_mma_gemm(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(128) u8 shared[];
  ScaleAndBias* const scales_and_biases = reinterpret_cast<ScaleAndBias*>(shared + RING_BYTES);
  const Tile tile(p, schedule);
  Loader loader(p, tile, shared_address(shared));
  // Neither kernel lets the next one start early. Its CTAs would gather on the SMs that have room first, and it could
  // take twice as long.
  pdl_wait();
  if (tile.first_token >= p.m) return;

  // 1. Start to fill the ring, and meanwhile load the global scales and the biases.
  loader.fill_ring();
  if (schedule.split_k == 1) stage_scales_and_biases(p, tile, scales_and_biases);

  // 2. Multiply.
  Warp warp(p, tile, shared_address(shared));
  warp.mainloop(loader);

  // 3. Add up the slices, and store the outputs or leave them for the second kernel.
  const u32 row_in_tile = threadIdx.x % OUTPUT_VECTORS * 4;
  const u32 row = tile.first_row + row_in_tile;
  OutputRows rows;
  if (schedule.split_k == 1) rows.read(scales_and_biases + row_in_tile);
  add_slices(warp.acc, reinterpret_cast<float*>(shared), p.m - tile.first_token, [&](u32 token, const Sums& sums) {
    const Extent::Position at = {tile.batch, tile.first_token + token, row};
    if (row >= p.n) return;
    if (schedule.split_k == 1) return rows.store(p, schedule, at, sums);
    UNROLL for (int i = 0; i <= GATED; i++) split_k_partial(p, schedule, blockIdx.y, i, at) = sums[i];
  });
}
