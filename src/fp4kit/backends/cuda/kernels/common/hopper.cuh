// Hopper's asynchronous machinery: mbarriers, TMA, clusters and warp specialization.
#pragma once
#include "common/memory.cuh"

// An mbarrier in shared memory. A phase completes when all its arrivals and all its expected bytes have come.
struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Arrives at the barrier that has this address in CTA `rank` of the cluster.
  DEVICE void arrive_remote(u32 rank) const {
    asm volatile("{ .reg .u32 to; mapa.shared::cluster.u32 to, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [to]; }"
                 ::"r"(address), "r"(rank) : "memory");
  }

  // Arrives, and makes the phase also wait for so many bytes from TMA or from `store_remote`.
  DEVICE void arrive_expect_tx(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives once this thread's earlier cp.async have landed, and does not wait for that. The form without `noinc`
  // would need no place in the barrier's count, but compute-sanitizer's synccheck takes it for an overflow.
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Returns once the phase of that parity is complete. The long time limit lets the warp sleep, whereas polling would
  // take issue cycles from the warps that decode.
  DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;"
        "  @!done bra retry; }"
        ::"r"(address), "r"(parity) : "memory");
  }

  // Waits only briefly, and says whether the phase of that parity is complete. If it is, this counts as a `wait`.
  // `test_wait` would do too, but compute-sanitizer's synccheck does not count that as one.
  DEVICE bool try_wait(u32 parity) const {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address), "r"(parity) : "memory");
    return done;
  }

  // Waits like `wait`, and also makes visible what other CTAs of the cluster have stored.
  DEVICE void wait_for_cluster(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; retry: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
        "  @!done bra retry; }"
        ::"r"(address), "r"(parity) : "memory");
  }
};

// Makes newly initialized barriers visible to TMA and to the other CTAs of the cluster.
DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// A three-dimensional TMA descriptor. Each load copies one "box", whose size is part of the descriptor, and counts its
// bytes on the barrier `full`. Elements outside the tensor arrive as zeros, but slowly.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  DEVICE void prefetch_to_l2(int column, int row, int batch) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 ::"l"(this), "r"(column), "r"(row), "r"(batch));
  }

  DEVICE void load(u32 to, Barrier full, int column, int row, int batch) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
        ::"r"(to), "l"(this), "r"(full.address), "r"(column), "r"(row), "r"(batch) : "memory");
  }

  DEVICE void load(u32 to, Barrier full, int column, int row, int batch, u64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;"
        ::"r"(to), "l"(this), "r"(full.address), "r"(column), "r"(row), "r"(batch), "l"(policy) : "memory");
  }

  // Reads the box from L2 once, and delivers it to the same address and barrier in both CTAs of a cluster of two.
  DEVICE void load_multicast(u32 to, Barrier full, int column, int row, int batch) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;"
        ::"r"(to), "l"(this), "r"(full.address), "r"(column), "r"(row), "r"(batch), "h"(u16(0b11)) : "memory");
  }
};

DEVICE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE u32 cluster_in_grid() {
  u32 index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// Synchronizes the CTA's first COUNT threads on a named barrier.
template <int COUNT>
DEVICE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// Synchronizes one of the CTA's first four warpgroups, on a named barrier of its own.
DEVICE void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(2 + threadIdx.x / 128) : "memory"); }

// Synchronizes like `sync_warpgroup`, and returns whether any of its threads passed true.
DEVICE bool any_in_warpgroup(bool value) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(2 + threadIdx.x / 128), "r"(u32(value)) : "memory");
  return any;
}

// Synchronizes the whole CTA. Unlike with __syncthreads, its warps may come from different places in the code.
DEVICE void sync_all_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Synchronizes those threads of the cluster that have not exited. It does not wait for their earlier stores.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Stores to distributed shared memory, at the address that `to` has in CTA `rank` of the cluster. The bytes count on
// that CTA's barrier `full`.
DEVICE void store_remote(u32 rank, const float4* to, const float4& v, Barrier full) {
  asm volatile(
      "{ .reg .u32 to, full; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 full, %2, %0;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [full]; }"
      ::"r"(rank), "r"(shared_address(to)), "r"(full.address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

// Returns true in one lane of the warp. Unlike a test of the lane's index, it tells the assembler that only one runs.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// These two move registers between the warpgroups of a CTA. COUNT is the new number for each thread.
template <int COUNT>
DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
