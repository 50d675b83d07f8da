// The ring of stages between gemm's producers and its consumers, and the mbarriers that guard it.
//
//   producers: wait_until_empty(), fill the stage, arrive on full()
//   consumers: wait_until_full(), read the stage, release()
#pragma once
#include "common/hopper.cuh"
#include "gemm/layout.cuh"

// A barrier has only two phases, so a warp that skips stages must never fall a whole turn of the ring behind.
static_assert(K_SLICES <= 2 && STAGES % K_SLICES == 0, "a slice must see every phase of its stages' barriers");
static_assert(STAGES >= SCALE_WARPS * K_SLICES, "a scale warp would mistake an earlier phase of a barrier for its own");

// A position in the ring. Each role keeps its own, and all of them pass through the same sequence of k-tiles.
struct Stage {
  u32 base;  // the shared address of stage 0
  int index = 0;
  u32 parity = 0;  // flips with each turn of the ring

  DEVICE void advance(int count = 1) {
    index += count;
    if (index >= STAGES) {
      index -= STAGES;
      parity ^= 1;
    }
  }

  DEVICE u32 address() const { return base + index * STAGE_BYTES; }

  DEVICE Barrier full() const { return {base + BARRIERS_OFFSET + 32 * index}; }
  DEVICE Barrier empty() const { return {full().address + 8}; }
  // This word says whether any multiplier of the stage has an excess (common/scale_window.cuh).
  DEVICE u32 excess_flag() const { return full().address + 16; }
  // With multicast, the other CTA arrives here when its copy of this stage is empty (producer_tma.cuh).
  DEVICE Barrier peer_empty() const { return {full().address + 24}; }

  DEVICE bool is_full() const { return full().try_wait(parity); }
  DEVICE void wait_until_full() const { full().wait(parity); }
  // On the first turn this returns at once, because a new barrier counts the phase before its first as complete.
  DEVICE void wait_until_empty() const { empty().wait(parity ^ 1); }
  // Every thread that read the stage calls this. One arrival for each warp would do, but compute-sanitizer's racecheck
  // does not accept it.
  DEVICE void release() const { empty().arrive(); }
};

DEVICE Barrier split_k_barrier() { return {shared_address(shared) + BARRIERS_OFFSET + 32 * STAGES}; }

// A warp initializes barriers only one at a time, so the consumer warps take one stage each. The whole CTA must
// synchronize before it uses any of them.
DEVICE void init_barriers(Stage stage, int warp) {
  static_assert(STAGES <= CONSUMER_THREADS / 32);
  if (warp < STAGES && elect_one()) {
    stage.advance(warp);
    // The TMA thread arrives, and so do one scale warp and any threads that gather. With odd rows, the scale warp
    // arrives a second time for its copies of the codes.
    stage.full().init(1 + (ODD_ROWS ? 64 : 32) + GATHER_THREADS);
    stage.empty().init(SLICE_THREADS);
    if (MAY_MULTICAST) stage.peer_empty().init(1);
    if (warp == 0) split_k_barrier().init(1);
    fence_barrier_init();
  }
  __syncwarp();
}
