// grouped_generic: gemm/generic.cu for a grouped GEMM. The host does not know the offsets, so the grid has a CTA for
// every tile that any offsets could give, and the spare CTAs find no tile.
#define MOE 1
#include "common/pdl.cuh"
#include "gemm/generic.cuh"
#include "moe/groups.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    fp4kit_grouped_generic(const __grid_constant__ LinearArgs p, const Strided group_ends, const int gated) {
  pdl_launch_dependents();
  pdl_wait();

  // 1. Walk through all groups, to check their offsets and to find the one that has this CTA's tile.
  const u32* const offsets = reinterpret_cast<const u32*>(group_ends.data);
  const u32 n_tiles = ceil_div(p.n, output_n(gated));
  Tile tile = {-1, 0, 0, int(blockIdx.x % n_tiles) * output_n(gated)};
  bool valid = true;
  u32 m_tile = blockIdx.x / n_tiles;  // counted from the current group's first
  for (u32 group = 0; group < p.batches; group++) {
    const GroupTokens rows(offsets, group);
    const u32 m_tiles = (rows.count() + TILE - 1) / TILE;
    valid &= rows.is_valid(p.m);
    if (m_tile < m_tiles) tile = {int(group), int(rows.first + m_tile * TILE), int(rows.end), tile.first_row};
    m_tile -= m_tiles;  // After the right group this wraps round, and so matches no later one.
  }

  // 2. Write the outputs.
  fill_ungrouped_outputs(p, valid, offsets[p.batches - 1]);
  if (valid && tile.batch >= 0) multiply_tile(p, gated, tile);
}
