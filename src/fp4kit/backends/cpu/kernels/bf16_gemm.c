// linear and swiglu, dense or grouped, for bfloat16 tokens on CPUs with AMX or AVX-512 BF16.
//
// Layout. The tokens are packed once, and the weights are decoded as they are needed (see bf16_operands.h). Each entry
// of the batch, or each group, is cut into M tiles. As in grouped.c, a pass collects as many of those as the packing
// buffer holds. The threads first pack them, and then compute their tiles of the output.
//
// Bounds. It is bound by decoding the weights at small M, and by the BF16 instructions and L2 at large M.
#include "bf16_tile.h"
#include "threads.h"

#define MAX_PASS_M_TILES 128
#define MIN_TILES_PER_THREAD 4

typedef struct {
  LinearArgs linear;
  Strided offsets;  // A grouped GEMM has these. They are int32, and say where each group's rows end.
  Strided packed;   // The packing buffer is bfloat16 [1, pack_m, K in whole K steps].
  Strided acc;      // The accumulators are float32 [thread, 1, a tile's sums], as compute_bf16_tile needs them.
  i64 pack_m;       // It is a multiple of STRIP_M, and at least block_m.
  i64 block_m;      // It is a multiple of STRIP_M.
  i64 block_n;      // It is BF16_NR times a power of two.
  i64 min_m;        // Groups with fewer rows, and rows past the last offset, are left to grouped.c.
  i64 acc_threads;  // So many threads have accumulators.
} Arguments;

typedef struct {
  i64 batch;
  i64 first_m, m;
  u16* packed;
} MTile;

typedef struct {
  const Arguments* arguments;
  MTile* m_tiles;
  i64 m_tile_count;
  i64 packed_rows;  // The M tiles take so many rows of the packing buffer together.
  i64 block_n;
} Pass;

// This task packs one strip. `index` counts [M tile, strip], as if every M tile had the largest size.
static void pack_task(const void* context, i64 index, i64 thread) {
  const Pass* pass = context;
  const LinearArgs* args = &pass->arguments->linear;
  const i64 max_strips = pass->arguments->block_m / STRIP_M;
  const MTile* m_tile = &pass->m_tiles[index / max_strips];
  const i64 strips = ceil_div(m_tile->m, STRIP_M);
  const i64 strip = index % max_strips;
  if (strip >= strips) return;
  const i64 first_m = m_tile->first_m + strip * STRIP_M;
  const i64 m = MIN(m_tile->m - strip * STRIP_M, STRIP_M);
  for (i64 first_k = 0; first_k < args->k; first_k += BF16_KC) {
    const int columns = MIN(args->k - first_k, BF16_KC);
    u16* to = m_tile->packed + packed_offset(strips, strip, first_k, columns);
    pack_strip(to, &args->x.values, m_tile->batch, first_m, m, first_k, columns);
  }
}

// This task computes one tile. `index` counts [M tile, N tile].
static void tile_task(const void* context, i64 index, i64 thread) {
  const Pass* pass = context;
  const LinearArgs* args = &pass->arguments->linear;
  const i64 n_tiles = ceil_div(args->n, pass->block_n);
  const i64 first_n = index % n_tiles * pass->block_n;
  const MTile* m_tile = &pass->m_tiles[index / n_tiles];
  const Tile tile = {
      .batch = m_tile->batch,
      .first_m = m_tile->first_m,
      .m = m_tile->m,
      .first_n = first_n,
      .n = MIN(args->n - first_n, pass->block_n),
  };
  compute_bf16_tile(args, tile, m_tile->packed, (StripSums*)element(&pass->arguments->acc, thread, 0, 0));
}

// Packs and computes the M tiles that the pass has collected, and leaves it empty.
static void flush_pass(Pass* pass, Threads threads) {
  const Arguments* arguments = pass->arguments;
  const i64 n = arguments->linear.n;

  // Narrow the tiles until every thread has several. That changes no output's order of summation.
  const i64 wanted_tiles = threads.count == 1 ? 1 : MIN_TILES_PER_THREAD * threads.count;
  pass->block_n = arguments->block_n;
  while (pass->block_n > BF16_NR && pass->m_tile_count * ceil_div(n, pass->block_n) < wanted_tiles) pass->block_n /= 2;

  const Threads packers = {threads.parallel_for, MIN(threads.count, pass->packed_rows / STRIP_M)};
  run_tasks(packers, pack_task, pass, pass->m_tile_count * (arguments->block_m / STRIP_M));
  run_tasks(threads, tile_task, pass, pass->m_tile_count * ceil_div(n, pass->block_n));
  pass->packed_rows = 0;
  pass->m_tile_count = 0;
}

// Adds the M tiles of `size` rows to the pass, which is flushed whenever the next one would not fit.
static void add_rows(Pass* pass, Threads threads, i64 batch, i64 start, i64 size) {
  const Arguments* arguments = pass->arguments;
  const i64 strips = ceil_div(size, STRIP_M);
  const i64 m_tiles = ceil_div(size, arguments->block_m);
  for (i64 i = 0; i < m_tiles; i++) {
    // The M tiles share the strips evenly, because a tile pays for decoding its weights however few it has.
    const i64 first = strips * i / m_tiles * STRIP_M;
    const i64 rows = strips * (i + 1) / m_tiles * STRIP_M - first;
    if (pass->m_tile_count == MAX_PASS_M_TILES || pass->packed_rows + rows > arguments->pack_m) {
      flush_pass(pass, threads);
    }
    pass->m_tiles[pass->m_tile_count++] = (MTile){
        .batch = batch,
        .first_m = start + first,
        .m = MIN(size - first, rows),
        .packed = (u16*)element(&arguments->packed, 0, pass->packed_rows, 0),
    };
    pass->packed_rows += rows;
  }
}

void fp4kit_bf16_gemm(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const LinearArgs* args = &arguments->linear;
  const Threads threads = {parallel_for, MIN(thread_count, arguments->acc_threads)};
  MTile m_tiles[MAX_PASS_M_TILES];
  Pass pass = {.arguments = arguments, .m_tiles = m_tiles};
  i64 start = 0;
  for (i64 batch = 0; batch < args->batches; batch++) {
    if (!arguments->offsets.data) {
      add_rows(&pass, threads, batch, 0, args->m);
      continue;
    }
    // The caller has checked the offsets. They are clamped anyway, since another thread could have changed them.
    const i64 end = LOAD(int32_t, element(&arguments->offsets, 0, 0, batch));
    const i64 size = MIN(end, args->m) - start;
    if (size <= 0) continue;
    if (size >= arguments->min_m) add_rows(&pass, threads, batch, start, size);
    start += size;
  }
  flush_pass(&pass, threads);
}
