// The two ways in which gemm.cu adds up the blocks' sums for a shared tile, both in a fixed order.
//
// A cluster exchanges them through shared memory. That is the quicker, but a cluster must fit one group of SMs,
// and can only split a tile evenly. Otherwise they go through L2 to a second kernel.
#pragma once
#include "gemm_epilogue.cuh"
#include "gemm_schedule.cuh"

// Once the last stage is done, these two take the stages' place.
constexpr int MAX_CLUSTER = 8;
constexpr int MERGE_BYTES = K_GROUPS == 1 ? 0 : OCTETS * CONSUMER_THREADS * sizeof(float4);
constexpr int INBOX_BYTES = (OCTETS + MAX_CLUSTER - 1) * CONSUMER_THREADS * sizeof(float4);
static_assert(MERGE_BYTES + INBOX_BYTES <= BARRIERS_OFFSET);

DEVICE u32 used_octets(const Schedule& schedule) { return min(OCTETS, (schedule.most_tokens + 7) / 8); }

// Two K groups swap halves of their sums, so that each finishes half of the tile's tokens.
template <int COUNT>
DEVICE void merge_k_groups(const float (&group_sums)[COUNT], int k_group, float (&sums)[4 * OCTETS]) {
  float4* const swapped = reinterpret_cast<float4*>(shared);  // [octet][receiving thread]
  const auto sum = [&](int i) { return i < COUNT ? group_sums[i % COUNT] : 0.f; };
  float others[4 * OCTETS];
  UNROLL for (int i = 0; i < 4 * OCTETS; i++) {
    sums[i] = k_group ? sum(4 * OCTETS + i) : sum(i), others[i] = k_group ? sum(i) : sum(4 * OCTETS + i);
  }
  sync_first_threads<CONSUMER_THREADS>();
  UNROLL for (int j = 0; j < OCTETS; j++) {
    swapped[j * CONSUMER_THREADS + (threadIdx.x + GROUP_THREADS) % CONSUMER_THREADS] = octet(others, j);
  }
  sync_first_threads<CONSUMER_THREADS>();
  UNROLL for (int i = 0; i < 4 * OCTETS; i += 4) {
    const float4 part = swapped[i / 4 * CONSUMER_THREADS + threadIdx.x];
    sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
  }
}

// Each block of the cluster owns a run of the octets. It sends its sums to their owners' shared memory, then adds
// up those that it owns. A thread deals only with its counterparts in other blocks. A lone block comes here for an
// output that is not plain, whose code would be too long unrolled.
//
// Octet j's owner and its place there are the quotient and remainder of j * split by OCTETS.
DEVICE u32 first_owned_octet(const Schedule& schedule, u32 rank) {
  return min((rank * OCTETS + schedule.cluster.value - 1) / schedule.cluster, used_octets(schedule));
}

DEVICE float4* own_inbox() {  // [place + sender][thread]
  return reinterpret_cast<float4*>(shared + MERGE_BYTES) + threadIdx.x;
}

template <int COUNT>
DEVICE void send_in_cluster(const float (&sums)[COUNT], const Schedule& schedule) {
  // Or every octet's place is found before the main loop, and held through it.
  const u32 split = K_GROUPS == 1 ? kept(schedule.cluster.value) : schedule.cluster.value, rank = rank_in_cluster();
  const u32 owned = first_owned_octet(schedule, rank + 1) - first_owned_octet(schedule, rank);
  if (threadIdx.x == 0) reduction_barrier().arrive_expecting(owned * (split - 1) * CONSUMER_THREADS * sizeof(float4));

  sync_cluster();  // the inboxes lie over the stages, which other warps may still be reading
  UNROLL for (u32 j = 0; j < COUNT / 4; j++) {
    float4* const to = own_inbox() + (j * split % OCTETS + rank) * CONSUMER_THREADS;
    if (j * split / OCTETS == rank) *to = octet(sums, j);
    else if (j < used_octets(schedule)) send_to_block(j * split / OCTETS, to, octet(sums, j), reduction_barrier());
  }
}

DEVICE void finish_in_cluster(Epilogue& epilogue, const Schedule& schedule) {
  const u32 split = schedule.cluster.value, rank = rank_in_cluster();
  const u32 first = first_owned_octet(schedule, rank), end = first_owned_octet(schedule, rank + 1);
  const float4* const inbox = own_inbox();
  epilogue.finish_loads();
  if (split > 1) reduction_barrier().wait_for_cluster(0);

  // Several octets at a time, or a warp would mostly wait for its own previous instruction.
  constexpr int AT_ONCE = OCTETS < 4 ? 1 : OCTETS < 8 ? 2 : 4;
  float4 sample = {};
#pragma unroll 1
  for (u32 start = first; start < end; start += AT_ONCE) {
    const auto j = [&](int i) { return min(start + i, end - 1); };  // storing the last one twice does no harm
    float4 totals[AT_ONCE] = {};
#pragma unroll 1
    for (u32 sender = 0; sender < split; sender++) {
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        add(totals[i], inbox[(j(i) * split % OCTETS + sender) * CONSUMER_THREADS]);
      }
    }
    if (schedule.plain_output) {
      UNROLL for (int i = 0; i < AT_ONCE; i++) epilogue.store_plain(j(i), totals[i], epilogue.token_scales(j(i)));
    } else {
      UNROLL for (int i = 0; i < AT_ONCE; i++) epilogue.store_any(j(i), totals[i]);
    }
    if (start == first) sample = totals[0];
  }
  if (epilogue.may_need_repair(sample)) epilogue.repair(first, end);
}

// Partial sums are [block + tile][rank in pair][octet][thread]. No two places coincide, as later blocks never have
// earlier tiles.
DEVICE float4* partial_sums(const Schedule& schedule, u32 block, u32 tile, u32 thread) {
  const u32 first_octet = schedule.own_half(block + tile) * used_octets(schedule);
  return reinterpret_cast<float4*>(schedule.partial_sums.data) + first_octet * CONSUMER_THREADS + thread;
}

template <int COUNT>
DEVICE void leave_partial_sums(const float (&sums)[COUNT], const Schedule& schedule, u32 tile) {
  float4* const to = partial_sums(schedule, schedule.block(), tile, threadIdx.x);
  UNROLL for (int j = 0; j < COUNT / 4; j++) {
    if (8 * j < schedule.most_tokens) to[j * CONSUMER_THREADS] = octet(sums, j);
  }
}

// A block stands in for one warpgroup of one shared tile, and takes a run of its octets. It is bound by the latency
// of L2, and so small that it is already resident when fp4kit_gemm ends.
extern "C" __global__ void __maxnreg__(80) fp4kit_gemm_sum(
    const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule, const u32 octets_per_block) {
  let_next_kernel_start();
  const u32 octets = used_octets(schedule), runs = ceil_div(octets, octets_per_block);
  const u32 block = schedule.block(), thread = block % WARPGROUPS * 128 + threadIdx.x;
  const u32 tile = block / WARPGROUPS / runs, first = block / WARPGROUPS % runs * octets_per_block;
  const u32 end = min(first + octets_per_block, octets), steps = schedule.steps.value;
  const u32 first_block = schedule.block_of_shared_step(tile * steps);
  const u32 senders = schedule.block_of_shared_step((tile + 1) * steps - 1) - first_block + 1;
  const float4* const from = partial_sums(schedule, first_block, tile, thread);
  Epilogue epilogue(p);
  epilogue.find(schedule.tile(tile), thread);
  wait_for_previous_kernel_after(end, senders, from, epilogue.addresses());

  epilogue.start_loads();
  constexpr int AT_ONCE = 2, IN_FLIGHT = 4;
  float4 sample = {};
#pragma unroll 1
  for (u32 start = first; start < end; start += AT_ONCE) {
    float4 totals[AT_ONCE] = {};
#pragma unroll 1
    for (u32 sender = 0; sender < senders; sender += IN_FLIGHT) {
      float4 parts[IN_FLIGHT][AT_ONCE] = {};
      UNROLL for (int s = 0; s < IN_FLIGHT; s++) {
        const float4* const own = from + ((sender + s) * (octets << schedule.paired()) + start) * CONSUMER_THREADS;
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          if (sender + s < senders && start + i < end) parts[s][i] = own[i * CONSUMER_THREADS];
        }
      }
      UNROLL for (int i = 0; i < IN_FLIGHT * AT_ONCE; i++) add(totals[i % AT_ONCE], parts[i / AT_ONCE][i % AT_ONCE]);
    }
    if (start == first) epilogue.finish_loads();
    UNROLL for (int i = 0; i < AT_ONCE && start + i < end; i++) {
      if (schedule.plain_output) epilogue.store_plain(start + i, totals[i], epilogue.token_scales(start + i));
      else epilogue.store_any(start + i, totals[i]);
    }
    if (start == first) sample = totals[0];
  }
  if (epilogue.may_need_repair(sample)) epilogue.repair(first, end);
}
