// The two ways in which gemm.cu turns a tile's sums into outputs.
#pragma once
#include "gemm_tile.cuh"

// wgmma's layout: sum 4 * j + 2 * half + e of lane (g, t) belongs to row g + 8 * half and token 8 * j + 2 * t + e.
// An "octet" is a thread's four sums for one j, so its share of 8 tokens.
using Sums = float[TILE_TOKENS / 2];
constexpr int OCTETS = TILE_TOKENS / 8;

DEVICE float4 octet(const Sums& sums, int j) {
  return {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
}

class Epilogue {
 public:
  // Made before the main loop, so that its loads are long done when the sums are.
  DEVICE Epilogue(const Product& p, const Tile& tile, int parts)
      : p(p), batch(tile.batch), first_token(tile.first_token + threadIdx.x % 4 * 2), row(tile.first_row + own_line(0)),
        tokens_left(row < p.rows ? p.tokens * parts - first_token : 0) {
    terms[0] = load_row_terms(p, 0, batch, row);
    terms[1] = GATED ? load_row_terms(p, 1, batch, row) : load_row_terms(p, 0, batch, row + 1);
    token_global_scale = load_global_scale(p.x, batch, 0);
  }

  // Straight from registers, while the producers fill the stages for the next tile. Needs an unsplit K and
  // `Schedule::plain_output`.
  DEVICE void store_directly(const Sums& sums) const {
    UNROLL for (int j = 0; j < OCTETS; j++) {
      // The branch also keeps the assembler from interleaving so many outputs that it spills.
      if (j % 8 == 0 && 8 * j >= tokens_left) break;
      store_plain(j, octet(sums, j));
    }
  }

  // Each block of the cluster owns a run of the octets. It sends its sums to their owners' shared memory, then
  // adds up those that it owns, in a fixed order. A thread deals only with its counterparts in other blocks.
  DEVICE void reduce_and_store(const Sums& sums, const Schedule& schedule, u32 rank) const {
    // Octet j's owner and its place there are the quotient and remainder of j * split by OCTETS.
    const u32 split = schedule.split;
    const u32 first = (rank * OCTETS + split - 1) / split, end = ((rank + 1) * OCTETS + split - 1) / split;
    float4* const inbox = reinterpret_cast<float4*>(shared) + threadIdx.x;  // [place + sender][thread]
    const Barrier arrivals = reduction_barrier();
    if (threadIdx.x == 0) arrivals.arrive_expecting((end - first) * (split - 1) * CONSUMER_THREADS * sizeof(float4));

    sync_cluster();  // the inboxes lie over the stages, which other warps may still be reading
    if (split == 1) {
      UNROLL for (int j = 0; j < OCTETS; j++) inbox[j * CONSUMER_THREADS] = octet(sums, j);
    } else {
      UNROLL for (u32 j = 0; j < OCTETS; j++) {
        float4* to = inbox + (j * split % OCTETS + rank) * CONSUMER_THREADS;
        if (j * split / OCTETS == rank) *to = octet(sums, j);
        else send_to_block(j * split / OCTETS, to, octet(sums, j), arrivals);
      }
      arrivals.wait_for_cluster(0);
    }

    // Several octets at a time, or a warp would mostly wait for its own previous instruction.
    constexpr int AT_ONCE = OCTETS < 4 ? 1 : OCTETS < 16 ? 2 : 4;
#pragma unroll 1
    for (u32 start = first; start < end; start += AT_ONCE) {
      const auto j = [&](int i) { return min(start + i, end - 1); };  // storing the last one twice does no harm
      float4 totals[AT_ONCE] = {};
#pragma unroll 1
      for (u32 sender = 0; sender < split; sender++) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          const float4 part = inbox[(j(i) * split % OCTETS + sender) * CONSUMER_THREADS];
          totals[i] = {totals[i].x + part.x, totals[i].y + part.y, totals[i].z + part.z, totals[i].w + part.w};
        }
      }
      if (schedule.plain_output) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) store_plain(j(i), totals[i]);
      } else {
        UNROLL for (int i = 0; i < AT_ONCE; i++) store_any(j(i), totals[i], schedule.parts);
      }
    }
  }

 private:
  static constexpr int OUTPUTS = GATED ? 1 : 2;  // of a thread for each token, from `row` on

  const Product& p;
  const int batch, first_token, row;  // of this thread's first sum
  const int tokens_left;              // staged ones, from there on; none past the last row
  RowTerms terms[2];
  float token_global_scale;

  DEVICE float2 outputs(const float4& sums, int e, float global_scale) const {
    const float token_scale = global_scale * weight_deficit(FORMAT, KIND);
    const float first = finish_sum(e ? sums.y : sums.x, terms[0], token_scale);
    const float second = finish_sum(e ? sums.w : sums.z, terms[1], token_scale);
    return GATED ? float2{swiglu(first, second), 0.f} : float2{first, second};
  }

  DEVICE void store_plain(int j, const float4& sums) const {
    u8* const first = p.out.at(batch, first_token) + 2 * i64(row) + 8 * j * p.out.row;
    UNROLL for (int e = 0; e < 2; e++) {
      const float2 values = outputs(sums, e, token_global_scale);
      const u32 pair = round_to_pair(p.out_kind, values.x, values.y);
      u8* const address = first + e * p.out.row;
      if (8 * j + e < tokens_left) {
        if constexpr (GATED) *reinterpret_cast<u16*>(address) = pair;
        else *reinterpret_cast<u32*>(address) = pair;
      }
    }
  }

  DEVICE void store_any(int j, float4 sums, int parts) const {
    if (parts == 2) sums.x += sums.y, sums.z += sums.w;
    UNROLL for (int e = 0; e < 2; e++) {
      if (8 * j + e >= tokens_left || e + parts > 2) break;
      const int token = first_token + 8 * j + e >> parts / 2;
      const float2 values = outputs(sums, e, load_global_scale(p.x, batch, token));
      UNROLL for (int i = 0; i < OUTPUTS; i++) {
        if (row + i < p.rows) store_output(p, batch, token, row + i, i ? values.y : values.x);
      }
    }
  }
};
