// quantize, by every rule. A task is one chunk of a row. An automatic NVFP4 global scale takes a first pass over x,
// which finds its largest finite magnitude (the amax).
//
// Layout. x may have any strides. The codes are plain, and the scales are written straight into any layout. The caller
// fills that layout's padding.
//
// Bounds. It is bound by the vector units.
#include "chunks.h"
#include "encode.h"
#include "threads.h"

typedef struct {
  Operand x;
  Operand q;
  Extent extent;
  int rule_carry;          // See e8m0_scale_bytes.
  int least_squares;       // This is set for the rule "mse".
  int finds_global_scale;  // If this is set, the global scale is written, and not only read.
} Arguments;

typedef struct {
  const Arguments* arguments;
  _Atomic int32_t* bits;  // These are the bits of the largest finite magnitude so far.
} AmaxSearch;

static void amax_task(const void* context, i64 index, i64 thread) {
  const AmaxSearch* search = context;
  const Operand* x = &search->arguments->x;
  const Chunk chunk = chunk_at(&search->arguments->extent, index);
  const u8* first = element(&x->values, chunk.batch, chunk.row, chunk.first_k);

  // Find each lane's maximum. Infinities and NaN count as zero.
  Ints maxima = {0};
  for (int k = 0; k < chunk.columns; k += STEP) {
    Floats values[8];
    load_step(x, first + k * x->values.column, chunk.columns - k, values);
    UNROLL for (int i = 0; i < 8; i++) {
      const Ints bits = magnitude_bits(values[i]);
      maxima = max_ints(maxima, bits & (bits < INFINITY_BITS));
    }
  }

  // Raise the shared maximum atomically.
  int32_t known = atomic_load(search->bits);
  for (int j = 0; j < LANES; j++) {
    while (maxima[j] > known && !atomic_compare_exchange_weak(search->bits, &known, maxima[j])) {}
  }
}

// The global scale maps the amax to the largest code, 6, times the largest scale, 448. A tensor of zeros gets 1, and
// a ratio that underflows becomes the smallest subnormal. This is a task because tasks never flush subnormals.
static void global_scale_task(const void* context, i64 index, i64 thread) {
  const AmaxSearch* search = context;
  const int32_t bits = atomic_load(search->bits);
  const float ratio = LOAD(float, &bits) / (6 * 448);
  STORE(search->arguments->q.global_scale.data, bits == 0 ? 1 : ratio == 0 ? 0x1p-149f : ratio);
}

static void quantize_task(const void* context, i64 index, i64 thread) {
  const Arguments* args = context;
  const Chunk chunk = chunk_at(&args->extent, index);
  const Kind format = args->q.kind;
  const int shift = block_shift(format);
  const float scale = global_scale(&args->q, chunk.batch, chunk.row);
  const Ints usable_scale = splat_int(scale > 0 && scale < __builtin_inff() ? -1 : 0);
  const u8* first = element(&args->x.values, chunk.batch, chunk.row, chunk.first_k);
  u8* codes = element(&args->q.values, chunk.batch, chunk.row, chunk.first_k / 2);
  int32_t lane_bytes[BLOCK_K / 8];  // Each lane of each step leaves its block's scale byte here.

  for (int k = 0; k < chunk.columns; k += STEP) {
    // Load a step, and put it in step order (see vectors.h).
    Floats values[8];
    load_step(&args->x, first + k * args->x.values.column, chunk.columns - k, values);
    to_step_order(values);

    // Choose the scales. A block is invalid if it is not finite, or if it needs a global scale that is not usable.
    const Ints maxima = block_maxima(format, values);
    const Ints valid = (maxima < INFINITY_BITS) & (usable_scale | (maxima == 0));
    Ints bytes = format == NVFP4 ? e4m3_scale_bytes(maxima, scale) : e8m0_scale_bytes(maxima, args->rule_carry);
    if (args->least_squares) bytes = least_squares_scale_bytes(format, values, bytes, scale);

    // Store the codes. An invalid block gets zero codes and a NaN scale.
    const Words words = encode_step(values, decode_lane_scales(format, bytes) * scale) & (Words)valid;
    if (k + STEP <= chunk.columns) {
      STORE(codes + k / 2, words);
    } else {
      memcpy(codes + k / 2, &words, (chunk.columns - k) / 2);
    }
    STORE(lane_bytes + k / 8, blend(valid, bytes, splat_int(format == NVFP4 ? 0x7F : 0xFF)));
  }

  // Store one scale byte for each block. The operand is copied, so the compiler knows that the stores leave it alone.
  const Operand q = args->q;
  for (int block = 0; block < chunk.columns >> shift; block++) {
    *scale_address(&q, chunk.batch, chunk.row, (chunk.first_k >> shift) + block) = lane_bytes[block << (shift - 3)];
  }
}

void fp4kit_quantize(const Arguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const Threads threads = {parallel_for, thread_count};
  const i64 chunks = chunk_count(&arguments->extent);
  if (arguments->finds_global_scale) {
    _Atomic int32_t bits = 0;
    const AmaxSearch search = {arguments, &bits};
    run_tasks(threads, amax_task, &search, chunks);
    run_tasks(threads, global_scale_task, &search, 1);
  }
  run_tasks(threads, quantize_task, arguments, chunks);
}
