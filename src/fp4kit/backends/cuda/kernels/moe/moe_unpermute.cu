// moe_unpermute: the last step of an MoE layer. For each token, it adds up the float32 rows of the token's slots
// (routing.cuh), each times its routing weight. It adds them in the order of the slots, so every run gives the same
// result.
//
// A CTA takes THREADS * COLUMNS columns of one token. The kernel is bound by latency with few tokens, and by reading
// the rows with many.
//
// Parameters:
//   COLUMNS  The columns of one thread, 1 or 4. With 4, N must be a multiple of 4, and the output's rows must start
//            on 16 bytes.
#include "common/memory.cuh"
#include "common/pdl.cuh"
#include "moe/routing.cuh"

constexpr u32 THREADS = 128;
constexpr u32 SLOTS_IN_FLIGHT = 8;

// Mirrors structs.UnpermuteArgs.
struct UnpermuteArgs {
  Routing routing;
  Strided values, weights;
  Strided positions;  // each slot's row of `values`. If this is absent, the rows are in the order of the slots.
  Strided out;
  Kind weight_kind, out_kind;
  u32 columns;
  Divisor ctas_per_token;
};

struct alignas(4 * COLUMNS) Values {
  float of[COLUMNS];
};

DEVICE void store(const UnpermuteArgs& args, u8* address, const Values& v) {
  if (args.out_kind == FLOAT32) {
    *reinterpret_cast<Values*>(address) = v;
  } else if constexpr (COLUMNS == 4) {
    *reinterpret_cast<uint2*>(address) = {round_to_pair(args.out_kind, v.of[0], v.of[1]),
                                          round_to_pair(args.out_kind, v.of[2], v.of[3])};
  } else {
    store_float(args.out_kind, address, v.of[0]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fp4kit_moe_unpermute(const __grid_constant__ UnpermuteArgs args) {
  pdl_launch_dependents();
  const u32 token = blockIdx.x / args.ctas_per_token;
  const u32 lane = threadIdx.x % 32;
  const u32 top_k = args.routing.top_k;
  const u32 column = (blockIdx.x % args.ctas_per_token * THREADS + threadIdx.x) * COLUMNS;
  const bool has_columns = column < args.columns;  // A thread without any must stay for its warp's shuffles.
  pdl_wait();

  Values total = {};
#pragma unroll 1
  for (u32 first = 0; first < top_k; first += SLOTS_IN_FLIGHT) {
    // 1. Each of the first lanes looks up one slot's weight and row for its warp.
    const u32 choice = min(first + lane % SLOTS_IN_FLIGHT, top_k - 1);
    const u32 slot = token * top_k + choice;
    const i64 id = args.routing.load_id(args.routing.ids.at(0, token, choice));
    const u8* const weight_address = args.weights.at(0, token, choice);
    float weight = args.weight_kind == FLOAT32 ? __uint_as_float(load_global_4(weight_address))
                                               : widen_pair(args.weight_kind, load_global_2(weight_address)).x;
    int row = args.positions.data ? reinterpret_cast<const int*>(args.positions.data)[slot] : slot;

    // 2. A slot without an expert has no row. An empty slot adds nothing, and an id that is too large makes the token
    // NaN.
    const bool empty = id < 0 || first + lane % SLOTS_IN_FLIGHT >= top_k;
    if (empty || !args.routing.is_expert(id)) {
      row = -1;
      weight = empty ? 0.f : NOT_A_NUMBER;
    }

    // 3. Load all the slots' values, and then add them up.
    Values values[SLOTS_IN_FLIGHT] = {};
    UNROLL for (u32 i = 0; i < SLOTS_IN_FLIGHT; i++) {
      const int slot_row = __shfl_sync(ALL_LANES, row, i);
      if (slot_row >= 0 && has_columns) {
        values[i] = *reinterpret_cast<const Values*>(args.values.at(0, slot_row, column));
      }
    }
    UNROLL for (u32 i = 0; i < SLOTS_IN_FLIGHT; i++) {
      const float slot_weight = __shfl_sync(ALL_LANES, weight, i);
      UNROLL for (int j = 0; j < COLUMNS; j++) total.of[j] = fmaf(values[i].of[j], slot_weight, total.of[j]);
    }
  }
  if (has_columns) store(args, args.out.at(0, token, column), total);
}
