// quantize, by every rule and straight into any scale layout. A task is a span. Bound by the vector units.
#include "encode.h"
#include "spans.h"
#include "threads.h"

typedef struct {
  Operand x, q;
  Extent extent;
  int rule_carry, least_squares, finds_global_scale;
} Arguments;

typedef struct {
  const Arguments* arguments;
  _Atomic int32_t* bits;  // of the largest finite magnitude so far
} Search;

static void search_span(const void* context, i64 index) {
  const Search* search = context;
  const Operand* x = &search->arguments->x;
  const Span span = span_at(&search->arguments->extent, index);
  const u8* first = element(&x->values, span.batch, span.row, span.k);
  Ints maxima = {0};
  for (int k = 0; k < span.columns; k += STEP) {
    Floats values[8];
    load_step(x, first + k * x->values.column, span.columns - k, values);
    UNROLL for (int i = 0; i < 8; i++) {
      const Ints bits = magnitude_bits(values[i]);
      maxima = larger(maxima, bits & (bits < INFINITY_BITS));
    }
  }
  int32_t known = atomic_load(search->bits);
  for (int j = 0; j < LANES; j++) {
    while (maxima[j] > known && !atomic_compare_exchange_weak(search->bits, &known, maxima[j])) {}
  }
}

// A task, so that it too runs with subnormals.
static void store_global_scale(const void* context, i64 index) {
  const Search* search = context;
  const int32_t bits = atomic_load(search->bits);
  const float ratio = LOAD(float, &bits) / (6 * 448);
  STORE(search->arguments->q.global_scale.data, bits == 0 ? 1 : ratio == 0 ? 0x1p-149f : ratio);
}

static void quantize_span(const void* context, i64 index) {
  const Arguments* a = context;
  const Span span = span_at(&a->extent, index);
  const Kind format = a->q.kind;
  const int shift = block_shift(format);
  const float scale = global_scale(&a->q, span.batch, span.row);
  const Ints usable_scale = splat_int(scale > 0 && scale < __builtin_inff() ? -1 : 0);
  const u8* first = element(&a->x.values, span.batch, span.row, span.k);
  u8* codes = element(&a->q.values, span.batch, span.row, span.k / 2);
  int32_t lane_bytes[PIECE / 8];

  for (int k = 0; k < span.columns; k += STEP) {
    Floats values[8];
    load_step(&a->x, first + k * a->x.values.column, span.columns - k, values);
    to_step_order(values);
    const Ints maxima = block_maxima(format, values);
    const Ints valid = (maxima < INFINITY_BITS) & (usable_scale | (maxima == 0));
    Ints bytes = format == NVFP4 ? e4m3_scale_bytes(maxima, scale) : e8m0_scale_bytes(maxima, a->rule_carry);
    if (a->least_squares) bytes = least_squares_scale_bytes(format, values, bytes, scale);
    const Words words = encode_step(values, chosen_scale_values(format, bytes) * scale) & (Words)valid;
    if (k + STEP <= span.columns) STORE(codes + k / 2, words);
    else memcpy(codes + k / 2, &words, (span.columns - k) / 2);
    STORE(lane_bytes + k / 8, choose(valid, bytes, splat_int(format == NVFP4 ? 0x7F : 0xFF)));
  }
  const Operand q = a->q;  // a copy, which the stores cannot change
  for (int block = 0; block < span.columns >> shift; block++) {
    *scale_address(&q, span.batch, span.row, (span.k >> shift) + block) = lane_bytes[block << (shift - 3)];
  }
}

void fp4kit_quantize(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const Threads threads = {parallel_for, thread_count};
  const i64 spans = span_count(&arguments->extent);
  if (arguments->finds_global_scale) {
    _Atomic int32_t bits = 0;
    const Search search = {arguments, &bits};
    run_tasks(threads, search_span, &search, spans);
    run_tasks(threads, store_global_scale, &search, 1);
  }
  run_tasks(threads, quantize_span, arguments, spans);
}
