// Sorts the slots by expert, stably, and copies each one's token to its place. Those without an expert come last.
// Bound by latency with few tokens, and by its stores with many.
//
// A block takes a run of tokens, and reads each of them once. It counts the keys of all slots for itself, which
// costs less than a launch that shares the counts. A slot's "key" is its expert, or one past the last.
//
// Parameters: ID_BYTES. With a choice at run time, each load of an id would wait for the one before.
#include "slots.cuh"

#if ID_BYTES == 8
using Id = u64;  // a negative one is huge
#else
using Id = u32;
#endif

constexpr u32 THREADS = 512, IDS_IN_FLIGHT = 16;

// Mirrors slots.Copy.
enum Copy : int { NOTHING, BYTES, VECTORS, PERMUTED_VECTORS };

// One of a token's tensors: its values, its scales or its global scale. The target is dense.
struct Part {
  Strided source, target;
  Divisor units;  // of a row
  Copy copy;
};

// Mirrors structs.Permute.
struct Permute {
  Routing slots;
  Part parts[3];
  Strided offsets, positions;
  u32 block_tokens, chunk_tokens;

  DEVICE u32 keys() const { return slots.experts + 1; }
  DEVICE Id id_of(u32 slot) const { return reinterpret_cast<const Id*>(slots.ids.data)[slot]; }  // they are dense
  DEVICE u32 key_of(Id id) const { return min(id, Id(slots.experts)); }
};

// By key: how many slots come before the block's, and then how many do not. Later, the first become the next positions.
extern __shared__ u32 counts[];

DEVICE void count_keys(const Permute& g, u32 first_slot) {
#pragma unroll 1
  for (u32 first = threadIdx.x; first < g.slots.count(); first += IDS_IN_FLIGHT * THREADS) {
    Id ids[IDS_IN_FLIGHT] = {};
    UNROLL for (u32 i = 0; i < IDS_IN_FLIGHT; i++) {
      if (first + i * THREADS < g.slots.count()) ids[i] = g.id_of(first + i * THREADS);
    }
    UNROLL for (u32 i = 0; i < IDS_IN_FLIGHT; i++) {
      const u32 slot = first + i * THREADS;
      if (slot < g.slots.count()) atomicAdd(&counts[g.key_of(ids[i]) + (slot < first_slot ? 0 : g.keys())], 1);
    }
  }
}

// Called by one warp, whose lanes each take a run of keys.
DEVICE void find_first_positions(const Permute& g) {
  const u32 run = ceil_div(g.keys(), 32), first = threadIdx.x * run, end = min(first + run, g.keys());
  const auto total = [&](u32 key) { return counts[key] + counts[g.keys() + key]; };
  u32 own = 0;
#pragma unroll 4
  for (u32 key = first; key < end; key++) own += total(key);
  u32 start = sum_through_lane(own) - own;
#pragma unroll 1
  for (u32 key = first; key < end; key++) {
    const u32 next_start = start + total(key);
    counts[key] += start, start = next_start;
    if (blockIdx.x == 0 && key < g.slots.experts) reinterpret_cast<u32*>(g.offsets.data)[key] = start;
  }
}

// As many tokens as have a thread for each slot.
struct Chunk {
  u32 first_token, tokens;
};
__shared__ u32 chunk_keys[THREADS], chunk_positions[THREADS];

DEVICE void place_slots(const Permute& g, Chunk chunk, u32 key) {
  const bool has_slot = threadIdx.x < chunk.tokens * g.slots.top_k;
  chunk_keys[threadIdx.x] = key;
  __syncthreads();
  if (has_slot) {
    u32 position = counts[key];
#pragma unroll 8
    for (u32 earlier = 0; earlier < threadIdx.x; earlier++) position += chunk_keys[earlier] == key;
    chunk_positions[threadIdx.x] = position;
    reinterpret_cast<u32*>(g.positions.data)[chunk.first_token * g.slots.top_k + threadIdx.x] = position;
  }
  __syncthreads();
  if (has_slot) atomicAdd(&counts[key], 1);
}

// `load` takes a source's row, and the index of a unit. The next load passes while a unit is stored.
template <typename Load>
DEVICE void copy_rows(const Permute& g, const Part& part, Chunk chunk, Load load) {
  const u32 top_k = g.slots.top_k, end = chunk.tokens * part.units.value;
  const auto load_at = [&](u32 index) {
    return load(part.source.at(0, chunk.first_token + index / part.units), index % part.units);
  };
  if (threadIdx.x >= end) return;
  auto next = load_at(threadIdx.x);
#pragma unroll 1
  for (u32 index = threadIdx.x; index < end; index += THREADS) {
    const auto value = next;
    if (index + THREADS < end) next = load_at(index + THREADS);
    auto* const column = reinterpret_cast<decltype(next)*>(part.target.data) + index % part.units;
    const u32* const positions = chunk_positions + index / part.units * top_k;
#pragma unroll 4
    for (u32 choice = 0; choice < top_k; choice++) column[u64(positions[choice]) * part.units.value] = value;
  }
}

// Eight 16-bit values, in the order of stage_tokens.cuh.
DEVICE uint4 load_permuted(const u8* row, u32 unit) {
  const u16* const first = reinterpret_cast<const u16*>(row) + unit / 8 * 64 + unit % 2 * 8 + unit % 8 / 2;
  const auto pair = [&](int t) { return first[16 * t] | u32(first[16 * t + 4]) << 16; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

DEVICE void copy_tokens(const Permute& g, Chunk chunk) {
#pragma unroll 1
  for (const Part& part : g.parts) {
    const auto copy = [&](auto load) { copy_rows(g, part, chunk, load); };
    if (part.copy == NOTHING) break;
    if (part.copy == PERMUTED_VECTORS) copy([](const u8* row, u32 unit) { return load_permuted(row, unit); });
    else if (part.copy == BYTES) copy([](const u8* row, u32 unit) { return row[unit]; });
    else copy([](const u8* row, u32 unit) { return reinterpret_cast<const uint4*>(row)[unit]; });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) fp4kit_gather(const __grid_constant__ Permute g) {
  let_next_kernel_start();
  const u32 first_token = blockIdx.x * g.block_tokens, end_token = min(first_token + g.block_tokens, g.slots.tokens);
  const u32 top_k = g.slots.top_k;
  const auto own_id = [&](u32 token) { return g.id_of(min(token * top_k + threadIdx.x, end_token * top_k - 1)); };
  for (u32 at = threadIdx.x; at < 2 * g.keys(); at += THREADS) counts[at] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  Id id = own_id(first_token);
  count_keys(g, first_token * top_k);
  __syncthreads();
  if (threadIdx.x < 32) find_first_positions(g);
#pragma unroll 1
  for (u32 token = first_token;; id = own_id(token)) {
    const Chunk chunk = {token, min(g.chunk_tokens, end_token - token)};
    place_slots(g, chunk, g.key_of(id));
    copy_tokens(g, chunk);
    if ((token += g.chunk_tokens) >= end_token) return;
  }
}
