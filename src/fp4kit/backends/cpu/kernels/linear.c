// linear and swiglu, for every M that is too small for panels.c.
//
// Layout. A dot product does not depend on the order of K. So the activations are "packed", which means copied to
// float32 in the order in which the weights decode (step order, see vectors.h), and the weights are read as they are
// stored. The packing buffer has a fixed size, so a large x takes several passes. In each pass, the threads first pack
// rows of x, and then compute the output's tiles for those rows.
//
// Bounds. They are those of gemv.h and gemm.h.
#include "threads.h"
#include "tile.h"

typedef struct {
  LinearArgs linear;
  Strided packed;  // The packing buffer is float32 [pack_batches, pack_m, K and some padding].
  i64 pack_batches;
  i64 pack_m;
} Arguments;

// A pass takes `m` rows of x from each of up to `pack_batches` entries of the batch.
typedef struct {
  const Arguments* arguments;
  i64 first_batch;
  i64 first_m, m;
  i64 m_tiles, n_tiles;
  MicroKernel kernel;
  _Atomic bool* is_unsuited;  // Packing sets this if it meets a row that does not suit the micro-kernel.
} Pass;

// This task packs one row of x.
static void pack_task(const void* context, i64 index, i64 thread) {
  const Pass* pass = context;
  const LinearArgs* args = &pass->arguments->linear;
  const i64 batch = index / pass->m;
  const i64 row = index % pass->m;
  float* packed = (float*)element(&pass->arguments->packed, batch, row, 0);
  if (!pack_for(pass->kernel, packed, &args->x, pass->first_batch + batch, pass->first_m + row, args->k)) {
    *pass->is_unsuited = true;
  }
}

// This task computes one tile. `index` counts [batch, M tile, N tile].
static void tile_task(const void* context, i64 index, i64 thread) {
  const Pass* pass = context;
  const LinearArgs* args = &pass->arguments->linear;
  const Strided* packed = &pass->arguments->packed;
  const i64 first_n = index % pass->n_tiles * BLOCK_N;
  const i64 m_tile = index / pass->n_tiles % pass->m_tiles;
  const i64 batch = index / pass->n_tiles / pass->m_tiles;
  // The M tiles share the rows evenly, because a tile pays for decoding its weights however few rows it has.
  const i64 first = pass->m * m_tile / pass->m_tiles;
  const i64 end = pass->m * (m_tile + 1) / pass->m_tiles;
  const Tile tile = {
      .batch = pass->first_batch + batch,
      .first_m = pass->first_m + first,
      .m = end - first,
      .first_n = first_n,
      .n = MIN(args->n - first_n, BLOCK_N),
  };
  const float* x = (const float*)element(packed, batch, first, 0);
  compute_tile(args, tile, x, packed->row / 4, pass->kernel);
}

void fp4kit_linear(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const LinearArgs* args = &arguments->linear;
  for (i64 first_batch = 0; first_batch < args->batches; first_batch += arguments->pack_batches) {
    for (i64 first_m = 0; first_m < args->m; first_m += arguments->pack_m) {
      // Describe the pass.
      const i64 batches = MIN(args->batches - first_batch, arguments->pack_batches);
      const i64 m = MIN(args->m - first_m, arguments->pack_m);
      _Atomic bool is_unsuited;
      const i64 m_tiles = ceil_div(m, BLOCK_M);
      const i64 n_tiles = ceil_div(args->n, BLOCK_N);
      const MicroKernel kernel = quickest_micro_kernel(&args->x, m);
      Pass pass = {arguments, first_batch, first_m, m, m_tiles, n_tiles, kernel, &is_unsuited};

      // Pack its rows of x for the first micro-kernel that they all suit, and then compute its tiles.
      const i64 packers = packing_threads(batches * m * args->k, thread_count);
      for (;; pass.kernel++) {
        is_unsuited = false;
        run_tasks((Threads){parallel_for, packers}, pack_task, &pass, batches * m);
        if (!is_unsuited) break;
      }
      run_tasks((Threads){parallel_for, thread_count}, tile_task, &pass, batches * m_tiles * n_tiles);
    }
  }
}
