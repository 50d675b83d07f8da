// The steps before and after a layer's grouped products. A slot is one token's choice of an expert.
// One thread sorts the slots. Then a task copies one slot's token, or sums one token's results, bound by memory.
#include <math.h>

#include "floats.h"
#include "threads.h"

typedef struct {
  Strided ids;  // [1, tokens, top_k]
  int id_bytes, tokens, top_k, experts;
} Routing;

// Of each token: its values, its scales or its global scale.
typedef struct {
  Strided source, target;
  i64 bytes;
} Part;

typedef struct {
  Routing slots;
  Strided offsets, positions;
  Part parts[3];
} Permute;

typedef struct {
  Routing slots;
  Strided values, weights, positions, out;
  Kind weight_kind, out_kind;
  i64 columns;
} Unpermute;

INLINE i64 slot_id(const Routing* slots, i64 token, i64 choice) {
  const u8* id = element(&slots->ids, 0, token, choice);
  return slots->id_bytes == 8 ? LOAD(i64, id) : LOAD(int32_t, id);
}

// A counting sort. It reads each id once, so not even ids that change meanwhile can lead out of bounds.
static void sort_slots(const Routing* slots, int32_t* offsets, int32_t* positions) {
  const int experts = slots->experts, count = slots->tokens * slots->top_k;
  memset(offsets, 0, experts * sizeof *offsets);
  for (int slot = 0; slot < count; slot++) {
    const i64 id = slot_id(slots, slot / slots->top_k, slot % slots->top_k);
    positions[slot] = id >= 0 && id < experts ? id : -1;
    if (positions[slot] >= 0) offsets[id]++;
  }
  int32_t next = 0;
  for (int expert = 0; expert < experts; expert++) {
    const int32_t size = offsets[expert];
    offsets[expert] = next, next += size;
  }
  // Each start moves on to its group's end.
  for (int slot = 0; slot < count; slot++) positions[slot] = positions[slot] < 0 ? next++ : offsets[positions[slot]]++;
}

static void copy_token(const void* context, i64 slot) {
  const Permute* g = context;
  const i64 token = slot / g->slots.top_k, position = ((const int32_t*)g->positions.data)[slot];
  for (const Part* part = g->parts; part < g->parts + 3; part++) {
    if (!part->bytes) continue;
    memcpy(part->target.data + position * part->bytes, element(&part->source, 0, token, 0), part->bytes);
  }
}

static void combine_token(const void* context, i64 token) {
  const Unpermute* c = context;
  const int32_t* positions = (const int32_t*)c->positions.data;
  for (i64 first = 0; first < c->columns; first += STEP) {
    Floats sums[8] = {0}, values[8];
    for (i64 choice = 0; choice < c->slots.top_k; choice++) {
      const i64 id = slot_id(&c->slots, token, choice), slot = token * c->slots.top_k + choice;
      if (id < 0) continue;
      const float given = load_floats(element(&c->weights, 0, token, choice), 0, c->weight_kind, 1)[0];
      const float weight = id < c->slots.experts ? given : NAN;
      const Operand rows = {.values = c->values, .kind = FLOAT32};
      load_step(&rows, element(&c->values, 0, positions ? positions[slot] : slot, first), c->columns - first, values);
      UNROLL for (int i = 0; i < 8; i++) sums[i] += values[i] * weight;
    }
    for (i64 column = first; column < MIN(first + STEP, c->columns); column += LANES) {
      const Floats own = sums[(column - first) / LANES];
      store_floats(element(&c->out, 0, token, column), c->out.column, c->out_kind, c->columns - column, own);
    }
  }
}

void fp4kit_gather(const Permute* g, ParallelFor parallel_for, i64 thread_count) {
  sort_slots(&g->slots, (int32_t*)g->offsets.data, (int32_t*)g->positions.data);
  run_tasks((Threads){parallel_for, thread_count}, copy_token, g, g->slots.tokens * g->slots.top_k);
}

void fp4kit_combine(const Unpermute* c, ParallelFor parallel_for, i64 thread_count) {
  run_tasks((Threads){parallel_for, thread_count}, combine_token, c, c->slots.tokens);
}
