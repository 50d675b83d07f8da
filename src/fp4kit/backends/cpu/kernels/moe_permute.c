// The kernels before and after the grouped GEMMs of an MoE layer. A "slot" is one of a token's top-k choices.
//
// In permute, one thread sorts the slots by expert, and then each task copies one slot's token to its sorted position.
// In unpermute, each task adds up one token's rows of the results, with the router's weights.
//
// Bounds. Both are bound by memory.
#include <math.h>

#include "floats.h"
#include "threads.h"

typedef struct {
  Strided ids;  // The expert ids are [1, tokens, top_k], and int32 or int64.
  int id_bytes;
  int tokens, top_k, experts;
} Routing;

// One of the tensors of x, which has `bytes` contiguous bytes for each token, or 0 if it is absent. `target` is dense.
typedef struct {
  Strided source;
  Strided target;
  i64 bytes;
} CopiedRows;

typedef struct {
  Routing routing;
  Strided offsets;       // For each expert, this gets the end of its sorted rows.
  Strided positions;     // For each slot, this gets its sorted row.
  CopiedRows copied[3];  // These are the values, the scales and the global scale.
} PermuteArguments;

typedef struct {
  Routing routing;
  Strided values;     // The experts' results are float32 [slots, n].
  Strided weights;    // The router's weights are [tokens, top_k].
  Strided positions;  // This is null if `values` are in the order of the slots.
  Strided out;
  Kind weight_kind;
  Kind out_kind;
  i64 n;
} UnpermuteArguments;

INLINE i64 expert_id(const Routing* routing, i64 token, i64 choice) {
  const u8* id = element(&routing->ids, 0, token, choice);
  return routing->id_bytes == 8 ? LOAD(i64, id) : LOAD(int32_t, id);
}

// This is a stable counting sort. It reads each id only once, so it stays in bounds even if the ids change meanwhile.
static void sort_slots(const Routing* routing, int32_t* offsets, int32_t* positions) {
  const int experts = routing->experts;
  const int slots = routing->tokens * routing->top_k;

  // Count each expert's slots. For now, `positions` holds each slot's expert, or -1 if it has none.
  memset(offsets, 0, experts * sizeof *offsets);
  for (int slot = 0; slot < slots; slot++) {
    const i64 id = expert_id(routing, slot / routing->top_k, slot % routing->top_k);
    positions[slot] = id >= 0 && id < experts ? id : -1;
    if (positions[slot] >= 0) offsets[id]++;
  }

  // Turn the counts into the experts' first rows.
  int32_t next = 0;
  for (int expert = 0; expert < experts; expert++) {
    const int32_t size = offsets[expert];
    offsets[expert] = next;
    next += size;
  }

  // Hand out the rows, which moves each offset to its expert's end. Slots without an expert come last.
  for (int slot = 0; slot < slots; slot++) positions[slot] = positions[slot] < 0 ? next++ : offsets[positions[slot]]++;
}

static void permute_task(const void* context, i64 slot, i64 thread) {
  const PermuteArguments* args = context;
  const i64 token = slot / args->routing.top_k;
  const i64 position = ((const int32_t*)args->positions.data)[slot];
  for (const CopiedRows* rows = args->copied; rows < args->copied + 3; rows++) {
    if (!rows->bytes) continue;
    memcpy(rows->target.data + position * rows->bytes, element(&rows->source, 0, token, 0), rows->bytes);
  }
}

static void unpermute_task(const void* context, i64 token, i64 thread) {
  const UnpermuteArguments* args = context;
  const int32_t* positions = (const int32_t*)args->positions.data;
  for (i64 first_n = 0; first_n < args->n; first_n += STEP) {
    // Add the token's weighted rows, in the order of its slots.
    Floats acc[8] = {0};
    Floats values[8];
    for (i64 choice = 0; choice < args->routing.top_k; choice++) {
      const i64 id = expert_id(&args->routing, token, choice);
      const i64 slot = token * args->routing.top_k + choice;
      // A negative id adds nothing, and an id past the last expert adds NaN.
      if (id < 0) continue;
      const float given = load_floats(element(&args->weights, 0, token, choice), 0, args->weight_kind, 1)[0];
      const float weight = id < args->routing.experts ? given : NAN;
      const Operand rows = {.values = args->values, .kind = FLOAT32};
      load_step(&rows, element(&args->values, 0, positions ? positions[slot] : slot, first_n), args->n - first_n,
                values);
      UNROLL for (int i = 0; i < 8; i++) acc[i] += values[i] * weight;
    }

    // Round and store.
    for (i64 n = first_n; n < MIN(first_n + STEP, args->n); n += LANES) {
      const Floats sums = acc[(n - first_n) / LANES];
      store_floats(element(&args->out, 0, token, n), args->out.column, args->out_kind, args->n - n, sums);
    }
  }
}

void fp4kit_moe_permute(const PermuteArguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  const Routing* routing = &arguments->routing;
  sort_slots(routing, (int32_t*)arguments->offsets.data, (int32_t*)arguments->positions.data);
  run_tasks((Threads){parallel_for, thread_count}, permute_task, arguments, routing->tokens * routing->top_k);
}

void fp4kit_moe_unpermute(const UnpermuteArguments* arguments, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, unpermute_task, arguments, arguments->routing.tokens);
}
