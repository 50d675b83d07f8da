// generic.cu for a grouped product. The grid has a block for every tile that any offsets could give.
#define EXPERTS 1
#include "generic.cuh"
#include "groups.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    fp4kit_grouped_generic(const __grid_constant__ LinearArgs p, const Strided group_ends, const int gated) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u32* const offsets = reinterpret_cast<const u32*>(group_ends.data);
  const u32 row_tiles = ceil_div(p.n, rows_per_tile(gated));
  Tile tile = {-1, 0, 0, int(blockIdx.x % row_tiles) * rows_per_tile(gated)};
  bool valid = true;
  for (u32 group = 0, token_tile = blockIdx.x / row_tiles; group < p.batches; group++) {
    const Rows rows(offsets, group);
    const u32 tiles = (rows.count() + TILE - 1) / TILE;
    valid &= rows.is_valid(p.m);
    if (token_tile < tiles) tile = {int(group), int(rows.first + token_tile * TILE), int(rows.end), tile.first_row};
    token_tile -= tiles;  // past its own group it wraps round, and is huge
  }
  fill_other_outputs(p, valid, offsets[p.batches - 1]);
  if (valid && tile.batch >= 0) multiply_tile(p, gated, tile, false);
}
