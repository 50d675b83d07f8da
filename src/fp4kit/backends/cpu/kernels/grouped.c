// The grouped product, but for groups large enough for panels.
//
// Each group is cut into bands of one tile's tokens. A slab holds the staged bands of many groups, so the threads
// wake once for all of them. A task is one tile of a band's result. gemv.h and gemm.h say what bounds it.
#include "threads.h"
#include "tile.h"

#define SLAB_BANDS 128

typedef struct {
  LinearArgs product;
  Strided staged;  // [1, slab_tokens, K and a spare vector]
  Strided offsets;
  i64 slab_tokens;
  i64 panel_tokens;  // groups of this many or more are left to the caller
} Arguments;

typedef struct {
  i64 group, first_token, tokens, staged_row;
  bool few;  // whether gemv takes it
} Band;

typedef struct {
  const Arguments* arguments;
  Band* bands;
  i64 band_count, tokens;
} Slab;

typedef struct {
  const LinearArgs* product;
  i64 first_token;
} Ungrouped;

static void stage_band(const void* context, i64 index) {
  const Slab* slab = context;
  const LinearArgs* p = &slab->arguments->product;
  Band* band = &slab->bands[index];
  for (i64 token = 0; token < band->tokens; token++) {
    float* staged = (float*)element(&slab->arguments->staged, 0, band->staged_row + token, 0);
    expand_row(staged, &p->x, 0, band->first_token + token, 0, p->k);
    band->few = band->few && suits_gemv(staged, p->k);
  }
}

static void multiply_tile(const void* context, i64 index) {
  const Slab* slab = context;
  const LinearArgs* p = &slab->arguments->product;
  const Strided* staged = &slab->arguments->staged;
  const i64 row_tiles = ceil_div(p->n, TILE_ROWS), first_row = index % row_tiles * TILE_ROWS;
  const Band* band = &slab->bands[index / row_tiles];
  const Tile tile = {band->group, band->first_token, band->tokens, first_row, MIN(p->n - first_row, TILE_ROWS)};
  compute_tile(p, tile, (const float*)element(staged, 0, band->staged_row, 0), staged->row / 4, band->few);
}

// Leaves it empty.
static void multiply_slab(Slab* slab, Threads threads) {
  const LinearArgs* p = &slab->arguments->product;
  const Threads stagers = {threads.parallel_for, staging_threads(slab->tokens * p->k, threads.count)};
  run_tasks(stagers, stage_band, slab, slab->band_count);
  run_tasks(threads, multiply_tile, slab, slab->band_count * ceil_div(p->n, TILE_ROWS));
  slab->band_count = slab->tokens = 0;
}

static void add_group(Slab* slab, Threads threads, i64 group, i64 start, i64 size) {
  const i64 room = slab->arguments->slab_tokens, bands = ceil_div(size, MIN(room, TILE_TOKENS));
  for (i64 band = 0; band < bands; band++) {
    // Dealt evenly, as each tile pays for decoding.
    const i64 first = size * band / bands, tokens = size * (band + 1) / bands - first;
    if (slab->band_count == SLAB_BANDS || slab->tokens + tokens > room) multiply_slab(slab, threads);
    slab->bands[slab->band_count++] = (Band){group, start + first, tokens, slab->tokens, tokens <= GEMV_TOKENS};
    slab->tokens += tokens;
  }
}

static void clear_token(const void* context, i64 index) {
  const Ungrouped* rest = context;
  const LinearArgs* p = rest->product;
  for (i64 row = 0; row < p->n; row += LANES) {
    u8* out = element(&p->out, 0, rest->first_token + index, row);
    store_floats(out, p->out.column, p->out_kind, p->n - row, (Floats){0});
  }
}

void fp4kit_grouped(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const LinearArgs* p = &arguments->product;
  const Threads threads = {parallel_for, thread_count};
  Band bands[SLAB_BANDS];
  Slab slab = {arguments, bands, 0, 0};
  i64 start = 0;
  for (i64 group = 0; group < p->batches; group++) {
    // The caller has checked the offsets, but another thread could have changed them since.
    const i64 end = LOAD(int32_t, element(&arguments->offsets, 0, 0, group)), size = MIN(end, p->m) - start;
    if (size <= 0) continue;
    if (size < arguments->panel_tokens) add_group(&slab, threads, group, start, size);
    start += size;
  }
  multiply_slab(&slab, threads);
  run_tasks(threads, clear_token, &(Ungrouped){p, start}, p->m - start);
}
