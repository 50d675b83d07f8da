// Hopper's asynchronous machinery: shared-memory barriers, TMA and clusters. Shared memory is addressed by
// 32-bit offsets, as the instructions take them.
#pragma once
#include "common.cuh"

struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  // At the same barrier of block `rank` of the cluster.
  DEVICE void arrive_in_block(u32 rank) const {
    asm volatile("{ .reg .u32 to; mapa.shared::cluster.u32 to, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [to]; }"
                 ::"r"(address), "r"(rank) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Returns once the phase of that parity is complete. The long time limit lets the warp sleep: polling would
  // take issue slots from the warps that decode.
  DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;"
        "  @!done bra retry; }"
        ::"r"(address), "r"(parity) : "memory");
  }
  // The same, for data that other blocks have sent.
  DEVICE void wait_for_cluster(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; retry: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
        "  @!done bra retry; }"
        ::"r"(address), "r"(parity) : "memory");
  }
};

// To TMA and to the cluster.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// A three-dimensional TMA descriptor. Elements outside the tensor arrive as zeros, but slowly.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
  DEVICE void prefetch_box(int column, int row, int batch) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 ::"l"(this), "r"(column), "r"(row), "r"(batch));
  }
  DEVICE void load_box(u32 to, Barrier arrival, int column, int row, int batch) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
        ::"r"(to), "l"(this), "r"(arrival.address), "r"(column), "r"(row), "r"(batch) : "memory");
  }
  DEVICE void load_box(u32 to, Barrier arrival, int column, int row, int batch, u64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;"
        ::"r"(to), "l"(this), "r"(arrival.address), "r"(column), "r"(row), "r"(batch), "l"(policy) : "memory");
  }
  // To the same place and barrier in both blocks of a cluster of two, for one read of L2.
  DEVICE void load_box_for_pair(u32 to, Barrier arrival, int column, int row, int batch) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;"
        ::"r"(to), "l"(this), "r"(arrival.address), "r"(column), "r"(row), "r"(batch), "h"(u16(0b11)) : "memory");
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

// Among the block's first THREADS threads.
template <int THREADS>
DEVICE void sync_first_threads() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Unlike __syncthreads, warps may reach it from different places in the code.
DEVICE void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Among the threads of the cluster that have not exited. It does not wait for earlier stores.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Stores to the same place in block `rank` of the cluster, and counts the bytes on that block's `arrival`.
DEVICE void send_to_block(u32 rank, const float4* to, const float4& v, Barrier arrival) {
  asm volatile(
      "{ .reg .u32 to, arrival; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 arrival, %2, %0;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [arrival]; }"
      ::"r"(rank), "r"(shared_address(to)), "r"(arrival.address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

// True in one lane of the warp. Unlike a test of the lane's index, it tells the assembler so.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Moves registers between the warpgroups of a block.
template <int COUNT>
DEVICE void shrink_registers_to() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers_to() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
