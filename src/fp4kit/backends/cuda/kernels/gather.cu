// Sorts the slots by expert, stably, and copies each one's token to its place. Those without an expert come last.
//
// `rank_slots` sorts each "chunk" of slots on its own, by counting. `gather` then adds up, for each slot, what the
// other chunks put before it. Both are bound by latency with few tokens, and the second by its stores with many.
#include "slots.cuh"

constexpr u32 CHUNK = 256, GATHER_THREADS = 128;

// One of a token's tensors: its values, its scales or its global scale. The target is dense.
struct Part {
  Strided source, target;
  i64 bytes;
};

// Mirrors structs.Gathering.
struct Gathering {
  Slots slots;
  Part parts[3];
  Strided offsets, positions, workspace;

  DEVICE u32 chunks() const { return ceil_div(slots.count(), CHUNK); }
  DEVICE u32 key_at(const u8* id_address) const { return min(u64(slots.id_at(id_address)), u64(slots.experts)); }
  // Each slot's place in its chunk.
  DEVICE u32* ranks() const { return reinterpret_cast<u32*>(workspace.data); }
  // For each chunk, how many of its slots have a smaller key. Keys up to `experts + 1` have such a row.
  DEVICE u32* counts_below(u32 key) const { return ranks() + slots.count() + u64(key) * chunks(); }
};

extern "C" __global__ void __launch_bounds__(CHUNK) fp4kit_rank_slots(const __grid_constant__ Gathering g) {
  let_next_kernel_start();
  __shared__ __align__(16) u32 entries[CHUNK];  // a key, and below it the slot's index
  const u32 slot = blockIdx.x * CHUNK + threadIdx.x, size = min(g.slots.count() - blockIdx.x * CHUNK, CHUNK);
  const u8* const id_address = g.slots.address(slot);
  wait_for_previous_kernel_after(id_address);

  const u32 own = threadIdx.x < size ? g.key_at(id_address) * CHUNK + threadIdx.x : ~0u;
  entries[threadIdx.x] = own;
  __syncthreads();
  const auto count_below = [&](u32 bound) {
    u32 count = 0;
#pragma unroll 4
    for (u32 i = 0; 4 * i < size; i++) {
      const uint4 four = reinterpret_cast<const uint4*>(entries)[i];
      count += (four.x < bound) + (four.y < bound) + (four.z < bound) + (four.w < bound);
    }
    return count;
  };
  if (threadIdx.x < size) g.ranks()[slot] = count_below(own);
  // From the other end, where few slots leave warps idle.
  for (u32 key = CHUNK - 1 - threadIdx.x; key < g.slots.experts + 2; key += CHUNK) {
    g.counts_below(key)[blockIdx.x] = count_below(key * CHUNK);
  }
}

template <typename Unit>
DEVICE void copy_row(const u8* from, u8* to, u32 bytes) {
  constexpr u32 IN_FLIGHT = 4;
  const u32 units = bytes / sizeof(Unit);
#pragma unroll 1
  for (u32 first = threadIdx.x; first < units; first += IN_FLIGHT * GATHER_THREADS) {
    Unit held[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
      held[i] = reinterpret_cast<const Unit*>(from)[min(first + i * GATHER_THREADS, units - 1)];
    }
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
      if (first + i * GATHER_THREADS < units) reinterpret_cast<Unit*>(to)[first + i * GATHER_THREADS] = held[i];
    }
  }
}

// Of what `count` gives for each chunk. Called by a whole warp.
template <typename Count>
DEVICE u32 sum_over_chunks(const Gathering& g, Count count) {
  u32 sum = 0;
#pragma unroll 4
  for (u32 chunk = threadIdx.x % 32; chunk < g.chunks(); chunk += 32) sum += count(chunk);
  return __reduce_add_sync(~0u, sum);
}

// A block takes a slot. In those after the last, each warp finds an expert's offset.
extern "C" __global__ void __launch_bounds__(GATHER_THREADS) fp4kit_gather(const __grid_constant__ Gathering g) {
  let_next_kernel_start();
  const u32 slot = blockIdx.x, token = slot / g.slots.top_k;
  const u8* const id_address = g.slots.address(slot);
  wait_for_previous_kernel_after(id_address, token);

  if (slot >= g.slots.count()) {
    const u32 expert = (slot - g.slots.count()) * (GATHER_THREADS / 32) + threadIdx.x / 32;
    if (expert >= g.slots.experts) return;
    const u32 end = sum_over_chunks(g, [&](u32 chunk) { return g.counts_below(expert + 1)[chunk]; });
    if (threadIdx.x % 32 == 0) reinterpret_cast<u32*>(g.offsets.data)[expert] = end;
    return;
  }
  const u32 key = g.key_at(id_address), rank = g.ranks()[slot], own_chunk = slot / CHUNK;
  const u32 position = rank + sum_over_chunks(g, [&](u32 chunk) {
    return chunk == own_chunk ? 0 : g.counts_below(key + (chunk < own_chunk))[chunk];
  });
  if (threadIdx.x == 0) reinterpret_cast<u32*>(g.positions.data)[slot] = position;
#pragma unroll 1
  for (const Part& part : g.parts) {
    const u8* const from = part.source.at(0, token);
    u8* const to = part.target.data + position * part.bytes;
    if ((reinterpret_cast<u64>(from) | part.bytes) % 16 == 0) copy_row<uint4>(from, to, part.bytes);
    else copy_row<u8>(from, to, part.bytes);
  }
}
