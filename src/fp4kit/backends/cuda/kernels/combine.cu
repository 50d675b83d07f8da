// Each token's weighted sum of its slots' rows, in the order of its slots. Bound by latency with few tokens, and
// by reading the rows with many.
//
// Parameters: COLUMNS, of a thread. With 4, N is a multiple of that and the output's rows start on 16 bytes.
#include "slots.cuh"

constexpr u32 THREADS = 128, SLOTS_IN_FLIGHT = 8;

// Mirrors structs.Unpermute.
struct Unpermute {
  Routing slots;
  Strided values, weights, positions, out;
  Kind weight_kind, out_kind;
  u32 columns;
  Divisor token_blocks;
};

struct alignas(4 * COLUMNS) Values {
  float of[COLUMNS];
};

DEVICE void store(const Unpermute& c, u8* address, const Values& v) {
  if (c.out_kind == FLOAT32) {
    *reinterpret_cast<Values*>(address) = v;
  } else if constexpr (COLUMNS == 4) {
    *reinterpret_cast<uint2*>(address) = {round_to_pair(c.out_kind, v.of[0], v.of[1]),
                                          round_to_pair(c.out_kind, v.of[2], v.of[3])};
  } else {
    store_float(c.out_kind, address, v.of[0]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fp4kit_combine(const __grid_constant__ Unpermute c) {
  let_next_kernel_start();
  const u32 token = blockIdx.x / c.token_blocks, lane = threadIdx.x % 32, top_k = c.slots.top_k;
  const u32 column = (blockIdx.x % c.token_blocks * THREADS + threadIdx.x) * COLUMNS;
  const bool inside = column < c.columns;
  wait_for_previous_kernel();

  Values total = {};
#pragma unroll 1
  for (u32 first = 0; first < top_k; first += SLOTS_IN_FLIGHT) {
    // Each lane looks up one slot for its warp.
    const u32 choice = min(first + lane % SLOTS_IN_FLIGHT, top_k - 1), slot = token * top_k + choice;
    const i64 id = c.slots.id_at(c.slots.ids.at(0, token, choice));
    const u8* const weight_address = c.weights.at(0, token, choice);
    float weight = c.weight_kind == FLOAT32 ? __uint_as_float(load_global_4(weight_address))
                                            : widen_pair(c.weight_kind, load_global_2(weight_address)).x;
    int row = c.positions.data ? reinterpret_cast<const int*>(c.positions.data)[slot] : slot;
    const bool empty = id < 0 || first + lane % SLOTS_IN_FLIGHT >= top_k;
    if (empty || !c.slots.is_expert(id)) row = -1, weight = empty ? 0.f : NOT_A_NUMBER;

    Values values[SLOTS_IN_FLIGHT] = {};
    UNROLL for (u32 i = 0; i < SLOTS_IN_FLIGHT; i++) {
      const int own_row = __shfl_sync(~0u, row, i);
      if (own_row >= 0 && inside) values[i] = *reinterpret_cast<const Values*>(c.values.at(0, own_row, column));
    }
    UNROLL for (u32 i = 0; i < SLOTS_IN_FLIGHT; i++) {
      const float own_weight = __shfl_sync(~0u, weight, i);
      UNROLL for (int j = 0; j < COLUMNS; j++) total.of[j] = fmaf(values[i].of[j], own_weight, total.of[j]);
    }
  }
  if (inside) store(c, c.out.at(0, token, column), total);
}
