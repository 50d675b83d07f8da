// Hopper's asynchronous machinery: shared-memory barriers, TMA and clusters. Shared memory is addressed by
// 32-bit offsets, as the instructions take them.
#pragma once
#include "common.cuh"

DEVICE uint4 load_shared_16(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address));
  return v;
}

template <int WORDS>
DEVICE void load_shared(u32 address, u32 (&words)[WORDS]) {
  if constexpr (WORDS == 1) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(address));
  else asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address));
}

struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Returns once the phase of that parity is complete. The long time limit lets the warp sleep: polling would
  // take issue slots from the warps that decode.
  DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000; @!done bra retry; }"
        ::"r"(address), "r"(parity) : "memory");
  }
};

DEVICE void publish_barriers_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A three-dimensional TMA descriptor. Elements outside the tensor arrive as zeros.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
  DEVICE void prefetch_box(int column, int row, int batch) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this), "r"(column), "r"(row), "r"(batch));
  }
  DEVICE void load_box(u32 to, Barrier arrival, int column, int row, int batch) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(to), "l"(this), "r"(arrival.address), "r"(column), "r"(row), "r"(batch) : "memory");
  }
};

// Among the threads of the cluster that have not exited.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same, without waiting for this thread's earlier stores.
DEVICE void sync_cluster_relaxed() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

DEVICE float4 load_from_cluster(u32 address, int rank) {
  float4 v;
  asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(address), "r"(rank));
  return v;
}

template <int THREADS>
DEVICE void sync_threads() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Moves registers between the warpgroups of a block.
template <int COUNT>
DEVICE void shrink_registers_to() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers_to() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
