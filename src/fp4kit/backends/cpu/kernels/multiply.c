// linear and swiglu, for all that panels.c does not take. gemv.h and gemm.h say what bounds them.
//
// A dot product ignores the order of K, so the tokens are staged as float32 in step order, and the weights are read
// as they are. That is done a slab at a time, which bounds the memory. A task is one tile of a slab's result.
#include "threads.h"
#include "tile.h"

typedef struct {
  LinearArgs product;
  Strided staged;  // [slab_batches, slab_tokens, K and a spare vector]
  i64 slab_batches, slab_tokens;
} Arguments;

typedef struct {
  const Arguments* arguments;
  i64 first_batch, first_token, tokens, token_tiles, row_tiles;
  _Atomic bool* extreme;  // whether gemv must leave one of its tokens to gemm
} Slab;

static void stage_token(const void* context, i64 index) {
  const Slab* slab = context;
  const LinearArgs* p = &slab->arguments->product;
  const i64 batch = index / slab->tokens, token = index % slab->tokens;
  float* staged = (float*)element(&slab->arguments->staged, batch, token, 0);
  expand_row(staged, &p->x, slab->first_batch + batch, slab->first_token + token, 0, p->k);
  if (slab->tokens <= GEMV_TOKENS && !suits_gemv(staged, p->k)) *slab->extreme = true;
}

static void multiply_tile(const void* context, i64 index) {
  const Slab* slab = context;
  const LinearArgs* p = &slab->arguments->product;
  const Strided* staged = &slab->arguments->staged;
  const i64 first_row = index % slab->row_tiles * TILE_ROWS, token_tile = index / slab->row_tiles % slab->token_tiles;
  const i64 batch = index / slab->row_tiles / slab->token_tiles;
  // Dealt evenly, as each tile pays for decoding.
  const i64 first = slab->tokens * token_tile / slab->token_tiles;
  const i64 end = slab->tokens * (token_tile + 1) / slab->token_tiles;
  const Tile tile = {
      slab->first_batch + batch, slab->first_token + first, end - first, first_row, MIN(p->n - first_row, TILE_ROWS),
  };
  const float* x = (const float*)element(staged, batch, first, 0);
  const bool few = slab->tokens <= GEMV_TOKENS && !*slab->extreme;
  compute_tile(p, tile, x, staged->row / 4, few);
}

void fp4kit_multiply(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const LinearArgs* p = &arguments->product;
  for (i64 batch = 0; batch < p->batches; batch += arguments->slab_batches) {
    for (i64 token = 0; token < p->m; token += arguments->slab_tokens) {
      const i64 batches = MIN(p->batches - batch, arguments->slab_batches);
      const i64 tokens = MIN(p->m - token, arguments->slab_tokens);
      _Atomic bool extreme = false;
      const i64 token_tiles = ceil_div(tokens, TILE_TOKENS), row_tiles = ceil_div(p->n, TILE_ROWS);
      const Slab slab = {arguments, batch, token, tokens, token_tiles, row_tiles, &extreme};
      const i64 stagers = staging_threads(batches * tokens * p->k, thread_count);
      run_tasks((Threads){parallel_for, stagers}, stage_token, &slab, batches * tokens);
      run_tasks((Threads){parallel_for, thread_count}, multiply_tile, &slab, batches * token_tiles * row_tiles);
    }
  }
}
