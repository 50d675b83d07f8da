// slot_gemv: one matmul of an MoE layer that has a single token. Down also does the weighted sum.
//
// Such a layer takes only some microseconds, so the kernel is bound as much by its latencies as by reading the weights.
// Each slot (routing.cuh) is a gemv of its own, and nothing is sorted. The tiles, the steps and each warp's ring are
// those of gemv/gemv.cu with resident x, so read that first.
//
// Only slots that have an expert count. A "unit" is 8 rows of each of two matrices, with all of K:
//   - For gate and up, those are the two projections of one slot. Each CTA takes an equal range of all units.
//   - For down, they belong to two slots, whose hidden values are two columns of operand B. A CTA takes the same few
//     rows of every slot, and so has all that their outputs need. 16 rows would divide less evenly among the CTAs.
// Either way, each warp takes an equal range of the CTA's steps.
//
//   | ring, for each warp | slot list, for each warp | partials [unit][16 rows][warp] | down's values | x |
//
// In the LinearArgs, M counts the slots and the batch entries are the experts. Down must be launched right after gate
// and up. That kernel lets it start only after its own `pdl_wait`, so down knows that the routing and its weights are
// final, and fetches them before its own wait. It starts near the end of gate and up, so that those loads keep the
// memory busy between the two kernels.
//
// Parameters: those of gemv/gemv.cu that describe the weights, and X_SOURCE, WARPS, STAGES and STAGE_BYTES.
#define MOE 1
#define M_TILES 1
#include "common/pdl.cuh"
#include "common/warp.cuh"
#include "gemv/mma.cuh"
#include "moe/weighted_sum.cuh"

static_assert(X_SOURCE != EXPAND_FP4 && !WINDOWS && WARPS == 8);

// Mirrors structs.SlotGemvSchedule.
struct Schedule {
  Routing routing;
  Divisor k_tiles;
  Divisor slot_units;  // the units that one slot has a part in: all for gate and up, and for down, those of one CTA
  Divisor ctas;
  int trigger_steps;        // Gate and up let down start when their warps have so many steps left.
  int guessed_steps;        // Gate and up prefetch so many steps of each warp before `pdl_wait`.
  int reads_weights_again;  // whether the weights should stay in L2
};

// A slot that has an expert.
struct Slot {
  u32 index, expert;
};

// A CTA has at most so many units. Each thread finishes one output of gate and up, or two of down.
constexpr int MAX_UNITS = 32;
constexpr int UNIT_SLOTS = GATED ? 1 : 2;
constexpr int THREAD_OUTPUTS = MAX_UNITS * UNIT_SLOTS * 8 / THREADS;

// moe_config.py knows the size of this. It is followed by x, as [slot for down][k-tile][word w][lane t] of uint4.
struct Memory {
  u8 rings[WARPS][Ring::BYTES];
  Slot slots[WARPS][32];
  float partials[MAX_UNITS][16][WARPS];
  float values[MAX_UNITS * 16];  // [place in the list of slots][column]
};
extern __shared__ __align__(128) Memory memory[];

DEVICE uint4* x_buffer() { return reinterpret_cast<uint4*>(memory + 1); }

// The units of this CTA, and the steps of this warp. Every warp works them out for itself, so that none waits.
class Work {
 public:
  u32 chosen;  // a bit for each slot that has an expert
  u32 units;
  u32 unit, k_tile;  // the warp's next step, counted from the CTA's first unit
  int steps;         // 0 or less if the warp has no work

  // `id` is that of the slot that has this lane's number.
  DEVICE Work(const Schedule& schedule, u32 warp, i64 id) : schedule(schedule), slots(memory->slots[warp]) {
    // 1. List the slots that have an expert.
    const u32 lane = threadIdx.x % 32;
    const bool has_expert = lane < schedule.routing.top_k && schedule.routing.is_expert(id);
    chosen = __ballot_sync(ALL_LANES, has_expert);
    if (has_expert) slots[__popc(chosen & (1u << lane) - 1)] = {lane, u32(id)};
    __syncwarp();

    // 2. Find the CTA's range of units.
    units = (__popc(chosen) + UNIT_SLOTS - 1) / UNIT_SLOTS * schedule.slot_units.value;
    if constexpr (GATED) {
      const u32 min_units = units / schedule.ctas;
      const u32 fuller_ctas = units % schedule.ctas;
      first_unit = blockIdx.x * min_units + min(blockIdx.x, fuller_ctas);
      units = min_units + (blockIdx.x < fuller_ctas);
    }

    // 3. Find the warp's range of steps.
    const u32 cta_steps = units * schedule.k_tiles.value;
    const u32 warp_steps = (cta_steps + WARPS - 1) / WARPS;
    unit = warp * warp_steps / schedule.k_tiles;
    k_tile = warp * warp_steps % schedule.k_tiles;
    steps = min(int(warp_steps), int(cta_steps - warp * warp_steps));
  }

  // Returns the place in the list of the slot that has this half of a unit.
  DEVICE u32 place_of(u32 unit, u32 half) const {
    return (first_unit + unit) / schedule.slot_units * UNIT_SLOTS + (GATED ? 0 : half);
  }

  // With an odd number of slots, down's last units take the last slot twice.
  DEVICE Slot slot_of(u32 unit, u32 half) const {
    return slots[GATED ? place_of(unit, half) : min(place_of(unit, half), __popc(chosen) - 1)];
  }

  DEVICE u32 tile_of(u32 unit) const {
    return (first_unit + unit) % schedule.slot_units + (GATED ? 0 : blockIdx.x * schedule.slot_units.value);
  }

  // Moves on by one step, and returns whether that starts another unit.
  DEVICE bool advance() {
    steps--;
    if (++k_tile < schedule.k_tiles.value) return false;
    k_tile = 0;
    unit++;
    return true;
  }

 private:
  const Schedule& schedule;
  Slot* const slots;
  u32 first_unit = 0;
};

// Walks through a warp's steps, ahead of those that it multiplies.
class WeightIterator {
 public:
  StepAddresses<TWO_MATRICES> step;

  DEVICE WeightIterator(const LinearArgs& p, const Work& work) : step(p), work(work) { seek(); }

  DEVICE bool has_step() const { return work.steps > 0; }

  DEVICE void advance() {
    step.move(0, 1);
    if (work.advance()) seek();
  }

 private:
  Work work;

  DEVICE void seek() {
    if (!has_step()) return;
    const u32 experts[2] = {work.slot_of(work.unit, 0).expert, work.slot_of(work.unit, 1).expert};
    step.seek(experts, work.tile_of(work.unit), work.k_tile);
  }
};

// Puts the rows of x whose bits are set in shared memory. A thread converts 32 values at a time, with zeros past K.
DEVICE void load_x(const LinearArgs& p, const Schedule& schedule, u32 rows, u32 wanted_rows) {
  const Matrix x(p.x.values, 0);
#pragma unroll 1
  for (u32 segment = threadIdx.x / 8; segment < rows * schedule.k_tiles.value; segment += THREADS / 8) {
    const u32 row = GATED ? 0 : segment / schedule.k_tiles;
    const u32 part = threadIdx.x % 8;
    const u32 k = (segment - row * schedule.k_tiles.value) * BLOCK_K + 32 * part;
    uint4 values[4] = {};
    UNROLL for (int i = 0; i < 4; i++) {
      const bool exists = (ODD_ROWS ? k + 8 * i : k) < p.k;
      if (exists && wanted_rows >> row & 1) values[i] = reinterpret_cast<const uint4*>(x.at({row, 0}, 2 * k))[i];
    }
    u32 pairs[16];
    UNROLL for (int i = 0; i < 16; i++) pairs[i] = word(values[i / 4], i % 4);
    convert_pairs<X_SOURCE, KIND>(pairs, values);
    uint4* const to = x_buffer() + segment * K_TILE_VECTORS + part % 2 * 16 + part / 2;
    UNROLL for (int i = 0; i < 4; i++) to[4 * i] = values[i];
  }
}

class Warp {
 public:
  DEVICE Warp(const LinearArgs& p, const Schedule& schedule, const Work& work, u32 index, const Ring& ring)
      : schedule(schedule),
        index(index),
        work(work),
        weights(p, work),
        ring(ring),
        policy(schedule.reads_weights_again ? evict_normal_policy() : evict_first_policy()) {
    UNROLL for (int stage = 0; stage < STAGES; stage++) fill_stage();
  }

  // The even columns of operand B are for half 0 and the odd ones for half 1, so every lane has a result of each.
  DEVICE void run() {
    const u32 lane = threadIdx.x % 32;
    while (work.steps > 0) {
      const u32 unit = work.unit;
      const u32 x_row = GATED ? 0 : work.slot_of(unit, lane / 4 % 2).index;
      const uint4* x = x_buffer() + (x_row * schedule.k_tiles.value + work.k_tile) * K_TILE_VECTORS + lane % 4;
      Accumulators acc = {};
#pragma unroll 1
      do {
        if (GATED && work.steps == schedule.trigger_steps) pdl_launch_dependents();
        const LaneWeights step = ring.take_oldest();
        fill_stage();
        multiply_step(step, {}, [&](int, int w) { return x[4 * w]; }, acc);
        x += K_TILE_VECTORS;
      } while (!work.advance() && work.steps > 0);
      if (lane % 4 < 2) memory->partials[unit][lane / 4 + lane % 4 * 8][index] = lane % 4 ? acc[0][3] : acc[0][0];
    }
  }

 private:
  const Schedule& schedule;
  const u32 index;
  Work work;
  WeightIterator weights;
  Ring ring;
  const u64 policy;

  DEVICE void fill_stage() {
    if (weights.has_step()) ring.fill(weights.step, policy);
    ring.advance();
    weights.advance();
  }
};

// One output of one of the CTA's units.
class Output {
 public:
  bool exists;
  u32 slot, place, row;

  // Starts the loads of the row's scales and biases, whose latency the main loop hides.
  DEVICE void start_loads(const LinearArgs& p, const Work& work, u32 number) {
    const u32 unit = number / 8 / UNIT_SLOTS;
    const u32 half = number / 8 % UNIT_SLOTS;
    partials = reinterpret_cast<const float4*>(memory->partials[unit][8 * half + number % 8]);
    row = 8 * work.tile_of(unit) + number % 8;
    exists = unit < work.units && row < p.n;
    if (!exists) return;
    slot = work.slot_of(unit, half).index;
    place = work.place_of(unit, half);
    UNROLL for (int i = 0; i <= GATED; i++) {
      loaders[i].locate(p, i, work.slot_of(unit, half).expert, row);
      loaders[i].start_loads(p, i);
    }
  }

  // Adds up the warps' partials for one projection. The up projection's row lies 8 after the gate's.
  DEVICE float value(const LinearArgs& p, int projection) {
    float4 sums = partials[16 * projection];
    add(sums, partials[16 * projection + 1]);
    const float sum = (sums.x + sums.y) + (sums.z + sums.w);
    return apply_scales_and_bias(sum, loaders[projection].get(p, projection), residual_scale(FORMAT, KIND));
  }

 private:
  const float4* partials;
  ScaleAndBiasLoader loaders[1 + GATED];
};

// Prefetches the first steps to L2 for the ids as they are now. The previous kernel may still change them.
DEVICE void prefetch_for_guessed_ids(const LinearArgs& p, const Schedule& schedule, u32 warp, i64 id) {
  WeightIterator weights(p, Work(schedule, warp, id));
#pragma unroll 1
  for (int i = 0; i < schedule.guessed_steps && weights.has_step(); i++) {
    weights.step.prefetch();
    weights.advance();
  }
  __syncwarp();
}

// Each thread takes one of the CTA's output columns, and lane s holds the weight of slot s.
DEVICE void store_weighted_sums(const LinearArgs& p, const Schedule& schedule, const WeightedSum& sum, u32 chosen,
                                float weight) {
  const u32 columns = 8 * schedule.slot_units.value;
#pragma unroll 1
  for (u32 first = threadIdx.x / 32 * 32; first < columns; first += THREADS) {
    const u32 column = first + threadIdx.x % 32;
    const float* value = memory->values + min(column, columns - 1);
    float total = 0.f;
#pragma unroll 4
    for (u32 slot = 0; slot < schedule.routing.top_k; slot++) {
      const bool has_row = chosen >> slot & 1;
      total = fmaf(has_row ? *value : 0.f, __shfl_sync(ALL_LANES, weight, slot), total);
      value += has_row ? columns : 0;
    }
    const u32 row = blockIdx.x * columns + column;
    if (column < columns && row < p.n) store_float(sum.out_kind, sum.out.at(0, 0, row), total);
  }
}

// A CTA takes half an SM's registers, so that the next kernel can start beside it.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    fp4kit_slot_gemv(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule,
                     const __grid_constant__ WeightedSum sum) {
  // 1. Set up. A warp writes only the partials of its own units, so the others must be zeros.
  const Routing& routing = schedule.routing;
  const u32 warp_index = warp_uniform(threadIdx.x / 32);
  const u32 choice = min(threadIdx.x % 32, routing.top_k - 1);
  const u8* const id_address = routing.ids.data + choice * routing.id_bytes;
  i64 id = routing.load_id(id_address);
  const Ring ring(shared_address(memory->rings[warp_index]));
  UNROLL for (int i = 0; i < sizeof(memory->partials) / sizeof(float4); i += THREADS) {
    reinterpret_cast<float4*>(memory->partials)[i + threadIdx.x] = {};
  }

  // 2. Start all loads. Those of x go first if they can, or they would queue behind the weights.
  if constexpr (GATED) {
    prefetch_for_guessed_ids(p, schedule, warp_index, id);
    pdl_wait();
    id = routing.load_id(id_address);
    load_x(p, schedule, 1, 1);
  }
  const Work work(schedule, warp_index, id);
  Warp warp(p, schedule, work, warp_index, ring);
  if (GATED && work.steps <= schedule.trigger_steps) pdl_launch_dependents();
  Output outputs[THREAD_OUTPUTS];
  UNROLL for (int i = 0; i < THREAD_OUTPUTS; i++) outputs[i].start_loads(p, work, threadIdx.x + i * THREADS);
  float weight = 0.f;
  if constexpr (!GATED) {
    weight = sum.load_weight(routing, 0, choice).weight;
    pdl_wait();
    pdl_launch_dependents();
    load_x(p, schedule, routing.top_k, work.chosen);
  }

  // 3. Run the main loop.
  __syncthreads();
  warp.run();
  __syncthreads();

  // 4. Store the hidden values, or else the weighted sums.
  if constexpr (GATED) {
    Output& own = outputs[0];
    if (own.exists) store_output(p, 0, own.slot, own.row, swiglu(p, own.value(p, 0), own.value(p, GATED)));
  } else {
    const u32 columns = 8 * schedule.slot_units.value;
    UNROLL for (Output& own : outputs) {
      if (own.exists) memory->values[own.place * columns + own.row - blockIdx.x * columns] = own.value(p, 0);
    }
    __syncthreads();
    store_weighted_sums(p, schedule, sum, work.chosen, weight);
  }
}
