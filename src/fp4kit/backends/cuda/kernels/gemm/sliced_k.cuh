// Sliced-K: the CTA's two consumer warpgroups work on the same 64 weight rows, and take the stages in turn.
//
// That halves BLOCK_N without taking any warps away, so that a layer with a small N still has tiles for most SMs. Such
// a CTA has only one work unit, so the ring is free once its main loop ends, and the slices exchange accumulators
// there.
#pragma once
#include "common/hopper.cuh"
#include "gemm/epilogue.cuh"

constexpr int SLICE_EXCHANGE_BYTES = K_SLICES == 1 ? 0 : ACC_FRAGMENTS * CONSUMER_THREADS * sizeof(float4);

// Adds up the two slices. Slice 0 gets the totals of the tile's first BLOCK_M / 2 tokens, and slice 1 those of the
// rest.
template <int COUNT>
DEVICE void merge_k_slices(const float (&acc)[COUNT], int k_slice, float (&merged)[4 * ACC_FRAGMENTS]) {
  float4* const exchange = reinterpret_cast<float4*>(shared);  // [fragment][receiving thread]

  // 1. Separate the half that this slice keeps from the half that it sends. Tokens past the wgmma N count as zeros.
  const auto padded = [&](int i) { return i < COUNT ? acc[i % COUNT] : 0.f; };
  float outgoing[4 * ACC_FRAGMENTS];
  UNROLL for (int i = 0; i < 4 * ACC_FRAGMENTS; i++) {
    merged[i] = k_slice ? padded(4 * ACC_FRAGMENTS + i) : padded(i);
    outgoing[i] = k_slice ? padded(i) : padded(4 * ACC_FRAGMENTS + i);
  }

  // 2. Once both slices have finished with the ring, write to the same thread of the other slice.
  sync_first_threads<CONSUMER_THREADS>();
  UNROLL for (int j = 0; j < ACC_FRAGMENTS; j++) {
    exchange[j * CONSUMER_THREADS + (threadIdx.x + SLICE_THREADS) % CONSUMER_THREADS] = acc_fragment(outgoing, j);
  }

  // 3. Add what the other slice wrote.
  sync_first_threads<CONSUMER_THREADS>();
  UNROLL for (int i = 0; i < 4 * ACC_FRAGMENTS; i += 4) {
    const float4 incoming = exchange[i / 4 * CONSUMER_THREADS + threadIdx.x];
    merged[i] += incoming.x;
    merged[i + 1] += incoming.y;
    merged[i + 2] += incoming.z;
    merged[i + 3] += incoming.w;
  }
}
