// dequantize, from any layout. A task is a span. Bound by writing the result.
#include "spans.h"
#include "threads.h"

typedef struct {
  Operand q, result;
  Extent extent;
} Arguments;

static void dequantize_span(const void* context, i64 index) {
  const Arguments* a = context;
  const Span span = span_at(&a->extent, index);
  const float scale = global_scale(&a->q, span.batch, span.row);
  const Kind kind = a->result.kind;
  const int size = float_size(kind);
  u8* first = element(&a->result.values, span.batch, span.row, span.k);
  _Alignas(Floats) float decoded[PIECE + LANES];
  expand_row(decoded, &a->q, span.batch, span.row, span.k, span.columns);
  for (int k = 0; k < span.columns; k += STEP) {
    Floats values[8];
    const int lanes = MIN(span.columns - k, STEP) / 8;
    UNROLL for (int i = 0; i < 8; i++) values[i] = LOAD(Floats, decoded + k + i * lanes) * scale;
    from_step_order(values);
    UNROLL for (int i = 0; i < 8; i++) {
      const int column = k + i * LANES;
      store_floats(first + column * size, size, kind, span.columns - column, values[i]);
    }
  }
}

void fp4kit_dequantize(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, dequantize_span, arguments, span_count(&arguments->extent));
}
