// Split-K within a cluster: the CTAs that share a tile add up their accumulators through distributed shared memory.
//
// This is quicker than stream_k.cuh, but a cluster must fit into one GPC, and every tile needs equally many CTAs.
//
// The reduction is a reduce-scatter. Each CTA owns a range of the fragments. It sends every fragment to its owner's
// "inbox", and then adds up and stores those that it owns, in the order of the senders' ranks. A thread exchanges data
// only with the same thread of the other CTAs. For fragment j, the quotient of j * split_k by ACC_FRAGMENTS is the
// owner's rank, and the remainder is the first of its split_k entries in the inbox. With 4 fragments and split_k = 2,
// rank 0 owns fragments 0 and 1, and rank 1 owns 2 and 3. Each has its first at entries 0 and 1, and its second at 2
// and 3.
//
// A CTA with an output that is not plain comes here too, as a cluster of one. It then stores in a rolled loop. gemm
// holds the code for both kinds of output, and a second unrolled epilogue for each wgmma N would make it much longer.
// grouped_gemm is compiled for one kind, so it can unroll `store_any`.
#pragma once
#include "gemm/scheduler.cuh"
#include "gemm/sliced_k.cuh"

// The inbox takes the place of the ring, which is free by then, and follows the buffer of sliced-K.
constexpr int MAX_CLUSTER = 8;
constexpr int INBOX_BYTES = (ACC_FRAGMENTS + MAX_CLUSTER - 1) * CONSUMER_THREADS * sizeof(float4);
static_assert(SLICE_EXCHANGE_BYTES + INBOX_BYTES <= BARRIERS_OFFSET);

// Returns this thread's column of the inbox, which is [entry][thread].
DEVICE float4* thread_inbox() { return reinterpret_cast<float4*>(shared + SLICE_EXCHANGE_BYTES) + threadIdx.x; }

// Returns how many of a thread's fragments can hold real tokens.
DEVICE u32 used_fragments(const Schedule& schedule) { return min(ACC_FRAGMENTS, (schedule.tile_m + 7) / 8); }

DEVICE u32 first_owned_fragment(const Schedule& schedule, u32 rank) {
  return min((rank * ACC_FRAGMENTS + schedule.split_k.value - 1) / schedule.split_k, used_fragments(schedule));
}

template <int COUNT>
DEVICE void split_k_send(const float (&acc)[COUNT], const Schedule& schedule) {
  // Without `materialize`, the assembler would compute every fragment's address before the main loop, and hold them all
  // in registers through it. With sliced-K this function runs outside the loop over work units, so nothing is hoisted.
  const u32 split_k = K_SLICES == 1 ? materialize(schedule.split_k.value) : schedule.split_k.value;
  const u32 rank = rank_in_cluster();

  // 1. Tell this CTA's barrier how many bytes the others will send.
  const u32 owned = first_owned_fragment(schedule, rank + 1) - first_owned_fragment(schedule, rank);
  if (threadIdx.x == 0) split_k_barrier().arrive_expect_tx(owned * (split_k - 1) * CONSUMER_THREADS * sizeof(float4));

  // 2. Wait until no warp of the cluster reads its ring any more, because the inboxes overwrite the rings.
  sync_cluster();

  // 3. Send each fragment to its owner.
  UNROLL for (u32 j = 0; j < COUNT / 4; j++) {
    float4* const to = thread_inbox() + (j * split_k % ACC_FRAGMENTS + rank) * CONSUMER_THREADS;
    const u32 owner = j * split_k / ACC_FRAGMENTS;
    if (owner == rank) {
      *to = acc_fragment(acc, j);
    } else if (j < used_fragments(schedule)) {
      store_remote(owner, to, acc_fragment(acc, j), split_k_barrier());
    }
  }
}

DEVICE void split_k_reduce(Epilogue& epilogue, const Schedule& schedule) {
  const u32 split_k = schedule.split_k.value;
  const u32 rank = rank_in_cluster();
  const u32 first = first_owned_fragment(schedule, rank);
  const u32 end = first_owned_fragment(schedule, rank + 1);
  const float4* const inbox = thread_inbox();

  // 1. Wait for the other CTAs' fragments.
  epilogue.finish_loads();
  if (split_k > 1) split_k_barrier().wait_for_cluster(0);

  // The loop takes several fragments at a time. With only one, a warp would mostly wait for its previous instruction.
  constexpr int AT_ONCE = ACC_FRAGMENTS < 4 ? 1 : ACC_FRAGMENTS < 8 ? 2 : 4;
  float4 first_total = {};
#pragma unroll 1
  for (u32 start = first; start < end; start += AT_ONCE) {
    // Past the end this repeats the last fragment. Storing that twice does no harm.
    const auto j = [&](int i) { return min(start + i, end - 1); };

    // 2. Add up the senders' fragments.
    float4 totals[AT_ONCE] = {};
#pragma unroll 1
    for (u32 sender = 0; sender < split_k; sender++) {
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        add(totals[i], inbox[(j(i) * split_k % ACC_FRAGMENTS + sender) * CONSUMER_THREADS]);
      }
    }

    // 3. Store the totals.
    if (schedule.plain_output) {
      UNROLL for (int i = 0; i < AT_ONCE; i++) epilogue.store_plain(j(i), totals[i], epilogue.token_scales(j(i)));
    } else {
      UNROLL for (int i = 0; i < AT_ONCE; i++) epilogue.store_any(j(i), totals[i], epilogue.token_scales(j(i)));
    }
    if (start == first) first_total = totals[0];
  }
  if (epilogue.may_need_recompute(first_total)) epilogue.recompute(first, end);
}
