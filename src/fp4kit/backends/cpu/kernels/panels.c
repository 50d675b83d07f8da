// The passes before and after torch's matmul, for many tokens. Both its operands are expanded in step order.
// A task is one row. The matmul between them bounds the product.
#include "product.h"
#include "threads.h"

typedef struct {
  Operand source;
  Strided panel;
  i64 batch, first_row, rows, k, columns;
} Expansion;

typedef struct {
  LinearArgs product;
  Strided sums;  // [projection, token, row]
  Tile tile;
} Finishing;

static void expand_one(const void* context, i64 row) {
  const Expansion* e = context;
  expand_row((float*)element(&e->panel, 0, row, 0), &e->source, e->batch, e->first_row + row, e->k, e->columns);
}

static void finish_one(const void* context, i64 token) {
  const Finishing* f = context;
  const float* sums[2] = {0};
  for (int i = 0; i < projection_count(&f->product); i++) sums[i] = (const float*)element(&f->sums, i, token, 0);
  Tile line = f->tile;
  line.first_token += token, line.tokens = 1;
  finish_tile(&f->product, line, sums, 0);
}

void fp4kit_expand(const Expansion* expansion, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, expand_one, expansion, expansion->rows);
}

void fp4kit_finish(const Finishing* finishing, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, finish_one, finishing, finishing->tile.tokens);
}
