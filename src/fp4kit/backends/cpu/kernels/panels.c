// The passes before and after torch's matmul, which does the GEMM for large M. panels.py drives them.
//
// Layout. `fp4kit_pack` writes a "panel": a block of rows and columns of x or of the weights, as dense float32. The
// columns are in step order (see vectors.h). Both operands have the same order, so the matmul's result is unchanged.
// `fp4kit_epilogue` turns that result into outputs. In both, a task is one row.
//
// Bounds. The matmul between the two bounds the GEMM.
#include "decode.h"
#include "epilogue.h"
#include "threads.h"

typedef struct {
  Operand source;
  Strided panel;
  i64 batch;
  i64 first_row, rows;
  i64 first_k, columns;
} PackArguments;

typedef struct {
  LinearArgs linear;
  Strided acc;  // The matmul's results are float32 [projection, m, n].
  Tile tile;
} EpilogueArguments;

static void pack_task(const void* context, i64 row, i64 thread) {
  const PackArguments* args = context;
  pack_row((float*)element(&args->panel, 0, row, 0), &args->source, args->batch, args->first_row + row, args->first_k,
           args->columns);
}

static void epilogue_task(const void* context, i64 row, i64 thread) {
  const EpilogueArguments* args = context;
  const float* acc[2] = {0};
  for (int i = 0; i < projection_count(&args->linear); i++) acc[i] = (const float*)element(&args->acc, i, row, 0);
  Tile one_row = args->tile;
  one_row.first_m += row;
  one_row.m = 1;
  epilogue(&args->linear, one_row, acc, 0);
}

void fp4kit_pack(const PackArguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, pack_task, arguments, arguments->rows);
}

void fp4kit_epilogue(const EpilogueArguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, epilogue_task, arguments, arguments->tile.m);
}
