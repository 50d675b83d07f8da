// How a cluster of gemv.cu adds up its warps' sums, in a fixed order, and stores the outputs.
#pragma once
#include "gemv_schedule.cuh"
#include "gemv_sum.cuh"

// What follows the tokens in shared memory.
struct SumsMemory {
  float4* partials;
  float4* inbox;  // [tile][quad][16 lines] from the cluster's second block
  u32 arrivals;   // the address of its barrier
  u8* line_bottoms;  // [tile][16 lines], for window.cuh

  DEVICE SumsMemory(const Schedule& schedule, const Share& share, void* start) : partials(static_cast<float4*>(start)) {
    inbox = partials + share.partial_offset(share.tiles - 1, WARPS);
    const u32 senders = USES_CLUSTERS ? schedule.split - 1 : 0;
    u8* const end = reinterpret_cast<u8*>(inbox + senders * share.sums_offset(share.tiles));
    arrivals = shared_address(end), line_bottoms = end + 8;
  }

  DEVICE void load_line_bottoms(const LinearArgs& p, const Share& share) const {
    for (u32 line = threadIdx.x; WINDOWS && line < 16 * share.tiles; line += THREADS) {
      const int row = (share.first_tile + line / 16) * TILE_OUTPUTS + line % TILE_OUTPUTS;
      line_bottoms[line] = row_window_bottom(p, line % 16 / TILE_OUTPUTS, share.batch, row);
    }
  }
};

// A thread takes one row, and every `quad_stride`th quad of it; or several rows, if they outnumber the threads.
// All that it needs for the first one is ready before the sums are.
class Epilogue {
 public:
  DEVICE Epilogue(const LinearArgs& p, const Schedule& schedule, const Share& share, const SumsMemory& memory)
      : p(p), schedule(schedule), share(share), memory(memory), quad_stride(max(THREADS / schedule.cluster_rows, 1u)),
        rows(min(share.tiles * TILE_OUTPUTS, p.n - share.first_tile * TILE_OUTPUTS)),
        first_quad(threadIdx.x / schedule.cluster_rows) {
    row = first_quad < min(quad_stride, share.quads()) ? threadIdx.x % schedule.cluster_rows : rows;
    if (row < rows) find_row();
#if USES_CLUSTERS
    if (schedule.split > 1) {
      if (threadIdx.x == 0 && rank_in_cluster() == 0) {
        const Barrier arrivals = {memory.arrivals};
        arrivals.init(1);
        arrivals.arrive_expecting(rows * share.quads() * (1 + GATED) * sizeof(float4));
        publish_barriers();
      }
      sync_cluster();
    }
#endif
  }

  DEVICE void start_loads() {
    if (row >= rows) return;
    UNROLL for (int i = 0; i <= GATED; i++) pending[i].load(p, i);
    if (SOURCE == EXPAND_FP4) common_global_scale = load_global_scale(p.x, share.batch, 0);
  }

  DEVICE void store() {
    while (row < rows) {
#pragma unroll 1
      for (u32 quad = first_quad; quad < share.quads(); quad += quad_stride) {
        float4 totals[1 + GATED];
        if (add_up(quad, totals)) store_quad(quad, totals);
      }
      row += THREADS;
      if (row < rows) find_row(), start_loads();
    }
  }

 private:
  const LinearArgs& p;
  const Schedule& schedule;
  const Share& share;
  const SumsMemory& memory;
  const u32 quad_stride, rows, first_quad;
  u32 row;  // counted from the cluster's first
  u32 first_partial = 0, warps = 0;
  u8* first_output = nullptr;
  PendingRowTerms pending[1 + GATED] = {};
  float common_global_scale = 1.f;

  DEVICE u32 row_in_matrix() const { return share.first_tile * TILE_OUTPUTS + row; }

  DEVICE void find_row() {
    const u32 tile = row / TILE_OUTPUTS, first_warp = STREAMS_TOKENS ? 0 : tile * share.steps / schedule.warp_steps;
    if constexpr (STREAMS_TOKENS) warps = min(WARPS, share.steps);
    else pin(warps = ((tile + 1) * share.steps - 1) / schedule.warp_steps - first_warp + 1);
    pin(first_partial = share.partial_offset(tile, first_warp) + row % TILE_OUTPUTS);
    pin_global(first_output = p.out.at(share.batch, share.first_token, row_in_matrix()));
    UNROLL for (int i = 0; i <= GATED; i++) pending[i].find(p, i, share.batch, row_in_matrix());
  }

  // False if they are only a part of the totals, and have been passed on.
  DEVICE bool add_up(u32 quad, float4 (&totals)[1 + GATED]) const {
    const float4* const first = memory.partials + first_partial + 16 * quad;
    UNROLL for (int i = 0; i <= GATED; i++) totals[i] = first[8 * i];
#pragma unroll 1
    for (u32 w = 1; w < warps; w += 3) {
      UNROLL for (int i = 0; i < 3 * (1 + GATED); i++) {
        if (w + i % 3 < warps) add(totals[i / 3], first[share.sums_offset(w + i % 3) + i / 3 * 8]);
      }
    }
    if (schedule.split == 1) return true;

#if USES_CLUSTERS
    const Barrier arrivals = {memory.arrivals};
    float4* const inbox = memory.inbox + share.sums_offset(row / TILE_OUTPUTS) + 16 * quad + row % TILE_OUTPUTS;
    if (rank_in_cluster() == 1) {
      UNROLL for (int i = 0; i <= GATED; i++) send_to_block(0, inbox + 8 * i, totals[i], arrivals);
      return false;
    }
    arrivals.wait_for_cluster(0);
    UNROLL for (int i = 0; i <= GATED; i++) add(totals[i], inbox[8 * i]);
    return true;
#else
    UNROLL for (int e = 0; e < 4; e++) {
      if (4 * quad + e >= share.tokens) break;
      UNROLL for (int i = 0; i <= GATED; i++) {
        const Extent::Position output = {share.batch, share.first_token + 4 * quad + e, row_in_matrix()};
        partial_sum(p, schedule, rank_in_cluster(), i, output) = word(totals[i], e) * window_factor(i);
      }
    }
    return false;
#endif
  }

  DEVICE float window_factor(int projection) const {
    const u32 line = row / TILE_OUTPUTS * 16 + row % TILE_OUTPUTS + 8 * projection;
    return WINDOWS ? row_window_factor(memory.line_bottoms[line]) : 1.f;
  }

  DEVICE void store_quad(u32 quad, const float4 (&totals)[1 + GATED]) {
    const u32 first_token = share.first_token + 4 * quad, tokens = min(share.tokens - 4 * quad, 4);
    RowTerms terms[1 + GATED];
    UNROLL for (int i = 0; i <= GATED; i++) terms[i] = pending[i].get(p, i);
    u8* output = first_output + 4 * quad * p.out.row;
    UNROLL for (int e = 0; e < 4; e++, output += p.out.row) {
      if (e >= tokens) break;
      const bool own_scale = SOURCE == EXPAND_FP4 && p.x.global_scale.row != 0;
      const float global_scale = own_scale ? load_global_scale(p.x, share.batch, first_token + e) : common_global_scale;
      float values[1 + GATED];
      UNROLL for (int i = 0; i <= GATED; i++) {
        const float sum = word(totals[i], e) * window_factor(i);
        values[i] = finish_sum(sum, terms[i], global_scale * weight_deficit(FORMAT, KIND));
      }
      store_output(p, output, GATED ? swiglu(p, values[0], values[GATED]) : values[0]);
    }
    // A row that has left its window shows in any token.
    const int repairs = WINDOWS && !is_finite(totals[0].x + totals[GATED].x) ? tokens : 0;
#pragma unroll 1
    for (int e = 0; e < repairs; e++) {
      repair_output(p, GATED, share.batch, share.first_source + 4 * quad + e, first_token + e, row_in_matrix());
    }
  }
};
