// Stream-K's reduction. A CTA that has only a part of a tile's K stores its accumulators in a workspace, where they
// stay in L2. A second kernel, gemm_reduce, adds them up in the order of the workers and runs the epilogue. No CTA
// waits for another one, and there are no atomics, so the result is the same in every run.
#pragma once
#include "common/pdl.cuh"
#include "gemm/split_k.cuh"

// The workspace is [worker + tile][rank in pair][fragment][thread]. The sum in the first index is different for every
// work unit, because a later worker never has an earlier tile.
DEVICE float4* partials_of(const Schedule& schedule, u32 worker, u32 tile, u32 thread) {
  const u32 first_fragment = schedule.index_for_cta(worker + tile) * used_fragments(schedule);
  return reinterpret_cast<float4*>(schedule.partials.data) + first_fragment * CONSUMER_THREADS + thread;
}

template <int COUNT>
DEVICE void stream_k_store_partials(const float (&acc)[COUNT], const Schedule& schedule, u32 tile) {
  float4* const to = partials_of(schedule, schedule.worker(), tile, threadIdx.x);
  UNROLL for (int j = 0; j < COUNT / 4; j++) {
    if (8 * j < schedule.tile_m) to[j * CONSUMER_THREADS] = acc_fragment(acc, j);
  }
}

// Each CTA of 128 threads stands in for one consumer warpgroup of one stream-K tile, and takes a range of its
// fragments. The kernel is bound by L2's latency. It needs so few registers that it is already resident when gemm ends.
// An FP8 tile leaves it no room anyway.
extern "C" __global__ void __maxnreg__(IN_FP8 ? 96 : 80) fp4kit_gemm_reduce(
    const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule, const u32 fragments_per_cta) {
  pdl_launch_dependents();

  // 1. Find this CTA's part while gemm still runs. The grid is [tile][range of fragments][warpgroup][rank in pair].
  const u32 fragments = used_fragments(schedule);
  const u32 ranges = ceil_div(fragments, fragments_per_cta);
  const u32 index = schedule.worker();
  const u32 thread = index % CONSUMER_WARPGROUPS * 128 + threadIdx.x;
  const u32 tile = index / CONSUMER_WARPGROUPS / ranges;
  const u32 first = index / CONSUMER_WARPGROUPS % ranges * fragments_per_cta;
  const u32 end = min(first + fragments_per_cta, fragments);

  // 2. Find the workers that had a part of the tile.
  const u32 k_tiles = schedule.k_tiles.value;
  const u32 first_worker = schedule.worker_of(tile * k_tiles);
  const u32 senders = schedule.worker_of((tile + 1) * k_tiles - 1) - first_worker + 1;
  const float4* const partials = partials_of(schedule, first_worker, tile, thread);
  Epilogue epilogue(p, schedule.fp8);
  epilogue.locate(schedule.tile(tile), thread);
  pdl_wait_after(end, senders, partials, epilogue.dependency());

  epilogue.start_loads();
  constexpr int AT_ONCE = 2;    // fragments
  constexpr int IN_FLIGHT = 4;  // senders
  float4 first_total = {};
#pragma unroll 1
  for (u32 start = first; start < end; start += AT_ONCE) {
    // 3. Add up the senders' fragments, with several loads in flight.
    float4 totals[AT_ONCE] = {};
#pragma unroll 1
    for (u32 sender = 0; sender < senders; sender += IN_FLIGHT) {
      float4 parts[IN_FLIGHT][AT_ONCE] = {};
      UNROLL for (int s = 0; s < IN_FLIGHT; s++) {
        const float4* const from =
            partials + ((sender + s) * (fragments << schedule.multicasts()) + start) * CONSUMER_THREADS;
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          if (sender + s < senders && start + i < end) parts[s][i] = from[i * CONSUMER_THREADS];
        }
      }
      UNROLL for (int i = 0; i < IN_FLIGHT * AT_ONCE; i++) add(totals[i % AT_ONCE], parts[i / AT_ONCE][i % AT_ONCE]);
    }

    // 4. Store the totals. The epilogue's own loads have had the time of step 3 to arrive.
    if (start == first) epilogue.finish_loads();
    UNROLL for (int i = 0; i < AT_ONCE && start + i < end; i++) {
      if (schedule.plain_output) {
        epilogue.store_plain(start + i, totals[i], epilogue.token_scales(start + i));
      } else {
        epilogue.store_any(start + i, totals[i], epilogue.token_scales(start + i));
      }
    }
    if (start == first) first_total = totals[0];
  }
  if (epilogue.may_need_recompute(first_total)) epilogue.recompute(first, end);
}
