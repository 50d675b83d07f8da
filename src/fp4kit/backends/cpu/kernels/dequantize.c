// dequantize, which reads any layout and writes contiguous rows of floats. A task is one chunk of a row.
//
// Bounds. It is bound by writing the result.
#include "chunks.h"
#include "threads.h"

typedef struct {
  Operand q;
  Operand result;
  Extent extent;
} Arguments;

static void dequantize_task(const void* context, i64 index, i64 thread) {
  const Arguments* args = context;
  const Chunk chunk = chunk_at(&args->extent, index);
  const float scale = global_scale(&args->q, chunk.batch, chunk.row);
  const Kind kind = args->result.kind;
  const int size = float_size(kind);
  u8* out = element(&args->result.values, chunk.batch, chunk.row, chunk.first_k);

  // Decode the chunk, in step order (see vectors.h).
  _Alignas(Floats) float decoded[BLOCK_K + LANES];
  pack_row(decoded, &args->q, chunk.batch, chunk.row, chunk.first_k, chunk.columns);

  // For each step, apply the global scale, restore the natural order, and store.
  for (int k = 0; k < chunk.columns; k += STEP) {
    Floats values[8];
    const int lanes = MIN(chunk.columns - k, STEP) / 8;
    UNROLL for (int i = 0; i < 8; i++) values[i] = LOAD(Floats, decoded + k + i * lanes) * scale;
    from_step_order(values);
    UNROLL for (int i = 0; i < 8; i++) {
      const int column = k + i * LANES;
      store_floats(out + column * size, size, kind, chunk.columns - column, values[i]);
    }
  }
}

void fp4kit_dequantize(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, dequantize_task, arguments, chunk_count(&arguments->extent));
}
