// The grouped GEMM, for all the groups that are too small for panels.c or bf16_gemm.c.
//
// Layout. As in linear.c, the activations are packed into a buffer, in as many passes as they need. Each group is cut
// into M tiles of up to BLOCK_M rows. A pass collects the M tiles of many groups, so the threads are woken once for all
// of them. Each M tile chooses its own micro-kernel. Rows past the last offset give zeros.
//
// Bounds. They are those of gemv.h and gemm.h.
#include "threads.h"
#include "tile.h"

#define MAX_PASS_M_TILES 128

typedef struct {
  LinearArgs linear;
  Strided packed;   // The packing buffer is float32 [1, pack_m, K and some padding].
  Strided offsets;  // These are int32, and say where each group's rows end.
  i64 pack_m;
  i64 panel_min_m;  // Groups with so many rows or more are left to the caller.
} Arguments;

typedef struct {
  i64 group;
  i64 first_m, m;
  i64 packed_row;  // Its rows start here in the packing buffer.
  MicroKernel kernel;
} MTile;

typedef struct {
  const Arguments* arguments;
  MTile* m_tiles;
  i64 m_tile_count;
  i64 m;  // The M tiles have so many rows together.
} Pass;

// These are the rows past the last offset.
typedef struct {
  const LinearArgs* linear;
  i64 first_m;
} Padding;

// This task packs the rows of one M tile, for the first micro-kernel that they all suit.
static void pack_task(const void* context, i64 index, i64 thread) {
  const Pass* pass = context;
  const LinearArgs* args = &pass->arguments->linear;
  MTile* m_tile = &pass->m_tiles[index];
  for (i64 row = 0; row < m_tile->m;) {
    float* packed = (float*)element(&pass->arguments->packed, 0, m_tile->packed_row + row, 0);
    if (!pack_for(m_tile->kernel, packed, &args->x, 0, m_tile->first_m + row++, args->k)) {
      m_tile->kernel++;
      row = 0;
    }
  }
}

// This task computes one tile. `index` counts [M tile, N tile].
static void tile_task(const void* context, i64 index, i64 thread) {
  const Pass* pass = context;
  const LinearArgs* args = &pass->arguments->linear;
  const Strided* packed = &pass->arguments->packed;
  const i64 n_tiles = ceil_div(args->n, BLOCK_N);
  const i64 first_n = index % n_tiles * BLOCK_N;
  const MTile* m_tile = &pass->m_tiles[index / n_tiles];
  const Tile tile = {
      .batch = m_tile->group,
      .first_m = m_tile->first_m,
      .m = m_tile->m,
      .first_n = first_n,
      .n = MIN(args->n - first_n, BLOCK_N),
  };
  compute_tile(args, tile, (const float*)element(packed, 0, m_tile->packed_row, 0), packed->row / 4, m_tile->kernel);
}

// Packs and computes the M tiles that the pass has collected, and leaves it empty.
static void flush_pass(Pass* pass, Threads threads) {
  const LinearArgs* args = &pass->arguments->linear;
  const Threads packers = {threads.parallel_for, packing_threads(pass->m * args->k, threads.count)};
  run_tasks(packers, pack_task, pass, pass->m_tile_count);
  run_tasks(threads, tile_task, pass, pass->m_tile_count * ceil_div(args->n, BLOCK_N));
  pass->m = 0;
  pass->m_tile_count = 0;
}

// Adds the M tiles of a group of `size` rows to the pass, which is flushed whenever the next one would not fit.
static void add_group(Pass* pass, Threads threads, i64 group, i64 start, i64 size) {
  const i64 capacity = pass->arguments->pack_m;
  const i64 m_tiles = ceil_div(size, MIN(capacity, BLOCK_M));
  for (i64 i = 0; i < m_tiles; i++) {
    // The M tiles share the rows evenly, because a tile pays for decoding its weights however few rows it has.
    const i64 first = size * i / m_tiles;
    const i64 m = size * (i + 1) / m_tiles - first;
    if (pass->m_tile_count == MAX_PASS_M_TILES || pass->m + m > capacity) flush_pass(pass, threads);
    pass->m_tiles[pass->m_tile_count++] = (MTile){
        .group = group,
        .first_m = start + first,
        .m = m,
        .packed_row = pass->m,
        .kernel = quickest_micro_kernel(&pass->arguments->linear.x, m),
    };
    pass->m += m;
  }
}

// This task writes zeros to one row past the last offset.
static void zero_task(const void* context, i64 index, i64 thread) {
  const Padding* padding = context;
  const LinearArgs* args = padding->linear;
  for (i64 n = 0; n < args->n; n += LANES) {
    u8* out = element(&args->out, 0, padding->first_m + index, n);
    store_floats(out, args->out.column, args->out_kind, args->n - n, (Floats){0});
  }
}

void fp4kit_grouped(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const LinearArgs* args = &arguments->linear;
  const Threads threads = {parallel_for, thread_count};
  MTile m_tiles[MAX_PASS_M_TILES];
  Pass pass = {.arguments = arguments, .m_tiles = m_tiles, .m_tile_count = 0, .m = 0};
  i64 start = 0;
  for (i64 group = 0; group < args->batches; group++) {
    // The caller has checked the offsets. They are clamped anyway, since another thread could have changed them.
    const i64 end = LOAD(int32_t, element(&arguments->offsets, 0, 0, group));
    const i64 size = MIN(end, args->m) - start;
    if (size <= 0) continue;
    if (size < arguments->panel_min_m) add_group(&pass, threads, group, start, size);
    start += size;
  }
  flush_pass(&pass, threads);
  run_tasks(threads, zero_task, &(Padding){args, start}, args->m - start);
}
