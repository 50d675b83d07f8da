// Sorts the slots by expert, stably, and copies each one's token to its place. Those without an expert come last.
// Bound by latency with few tokens, and by its stores with many.
//
// A block takes a run of tokens, and reads each of them once. It counts the keys of all slots for itself, which
// costs less than a launch that shares the counts. A slot's "key" is its expert, or one past the last.
#include "slots.cuh"

constexpr u32 THREADS = 512, PREFETCHED_UNITS = 4;

// Mirrors slots.Copy.
enum Copy : int { NOTHING, BYTES, VECTORS, PERMUTED_VECTORS };

// One of a token's tensors: its values, its scales or its global scale. The target is dense.
struct Part {
  Strided source, target;
  Divisor units;  // of a row
  Copy copy;
};

// Mirrors structs.Gathering.
struct Gathering {
  Slots slots;
  Part parts[3];
  Strided offsets, positions;
  Divisor top_k;
  u32 block_tokens;

  DEVICE u32 keys() const { return slots.experts + 1; }
  DEVICE u32 key_of(u32 slot) const {
    return min(u64(slots.id_at(slots.ids.at(0, slot / top_k, slot % top_k))), u64(slots.experts));
  }
};

// By key: how many slots come before the block's, and then how many do not. Later, the first become the next positions.
extern __shared__ u32 counts[];

template <u32 IN_FLIGHT>
DEVICE void count_keys(const Gathering& g, u32 first_slot) {
#pragma unroll 1
  for (u32 first = threadIdx.x; first < g.slots.count(); first += IN_FLIGHT * THREADS) {
    u32 keys[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) keys[i] = g.key_of(min(first + i * THREADS, g.slots.count() - 1));
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
      const u32 slot = first + i * THREADS;
      if (slot < g.slots.count()) atomicAdd(&counts[keys[i] + (slot < first_slot ? 0 : g.keys())], 1);
    }
  }
}

// Called by one warp, whose lanes each take a run of keys.
DEVICE void find_first_positions(const Gathering& g) {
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

DEVICE void place_slots(const Gathering& g, Chunk chunk, u32 key) {
  const bool has_slot = threadIdx.x < chunk.tokens * g.top_k.value;
  chunk_keys[threadIdx.x] = key;
  __syncthreads();
  if (has_slot) {
    u32 position = counts[key];
#pragma unroll 8
    for (u32 earlier = 0; earlier < threadIdx.x; earlier++) position += chunk_keys[earlier] == key;
    chunk_positions[threadIdx.x] = position;
    reinterpret_cast<u32*>(g.positions.data)[chunk.first_token * g.top_k.value + threadIdx.x] = position;
  }
  __syncthreads();
  if (has_slot) atomicAdd(&counts[key], 1);
}

// `load` takes a source's row, and the index of a unit. Reads wait long behind so many writes, so they run ahead.
template <typename Load>
DEVICE void copy_rows(const Gathering& g, const Part& part, Chunk chunk, Load load) {
  const u32 top_k = g.top_k.value, end = chunk.tokens * part.units.value;
  const auto load_at = [&](u32 index) {
    return load(part.source.at(0, chunk.first_token + index / part.units), index % part.units);
  };
  if (threadIdx.x >= end) return;
  auto next = load_at(threadIdx.x);
  const auto prefetch = [&](u32 index) {
    const u8* const row = part.source.at(0, chunk.first_token + index / part.units);
    if (index < end) prefetch_to_l2(row + index % part.units * sizeof(next));
  };
  UNROLL for (u32 ahead = 1; ahead < PREFETCHED_UNITS; ahead++) prefetch(threadIdx.x + ahead * THREADS);
#pragma unroll 1
  for (u32 index = threadIdx.x; index < end; index += THREADS) {
    const auto value = next;
    if (index + THREADS < end) next = load_at(index + THREADS);
    prefetch(index + PREFETCHED_UNITS * THREADS);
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

DEVICE void copy_tokens(const Gathering& g, Chunk chunk) {
#pragma unroll 1
  for (const Part& part : g.parts) {
    const auto copy = [&](auto load) { copy_rows(g, part, chunk, load); };
    if (part.copy == NOTHING) break;
    if (part.copy == PERMUTED_VECTORS) copy([](const u8* row, u32 unit) { return load_permuted(row, unit); });
    else if (part.copy == BYTES) copy([](const u8* row, u32 unit) { return row[unit]; });
    else copy([](const u8* row, u32 unit) { return reinterpret_cast<const uint4*>(row)[unit]; });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) fp4kit_gather(const __grid_constant__ Gathering g) {
  let_next_kernel_start();
  const u32 first_token = blockIdx.x * g.block_tokens, end_token = min(first_token + g.block_tokens, g.slots.tokens);
  const u32 top_k = g.top_k.value, chunk_tokens = THREADS / g.top_k;
  const auto own_key = [&](u32 token) { return g.key_of(min(token * top_k + threadIdx.x, end_token * top_k - 1)); };
  for (u32 at = threadIdx.x; at < 2 * g.keys(); at += THREADS) counts[at] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  u32 key = own_key(first_token);
  if (g.slots.count() <= 4 * THREADS) count_keys<4>(g, first_token * top_k);
  else count_keys<16>(g, first_token * top_k);
  __syncthreads();
  if (threadIdx.x < 32) find_first_positions(g);
#pragma unroll 1
  for (u32 token = first_token;; key = own_key(token)) {
    const Chunk chunk = {token, min(chunk_tokens, end_token - token)};
    place_slots(g, chunk, key);
    copy_tokens(g, chunk);
    if ((token += chunk_tokens) >= end_token) return;
  }
}
