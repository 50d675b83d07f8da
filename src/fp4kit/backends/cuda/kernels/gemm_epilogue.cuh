// How gemm.cu turns finished sums into outputs.
#pragma once
#include "gemm_factors.cuh"
#include "window.cuh"

// wgmma's layout: sum 4 * j + 2 * half + e of lane (g, t) belongs to row g + 8 * half and token 8 * j + 2 * t + e.
// An "octet" is a thread's four sums for one j, so its share of 8 tokens.
constexpr int OCTETS = TILE_TOKENS / 8 / K_GROUPS;  // the most that a thread finishes

template <int COUNT>
DEVICE float4 octet(const float (&sums)[COUNT], int j) {
  return {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
}

// Mirrors config.Output. The first two need rows of aligned pairs, and one global scale for all tokens.
enum Output : int { PLAIN_16_BITS, PLAIN_FLOAT32, ANY_OUTPUT };

// One consumer thread's outputs of a tile.
class Epilogue {
 public:
  // If it `permutes`, a gated product's plain outputs go to their `permuted_place`.
  DEVICE Epilogue(const LinearArgs& p, bool permutes = false) : p(p), permutes(permutes) {}

  DEVICE void find(const Tile& tile, u32 thread) {
    batch = tile.batch, row = tile.first_row + own_line(thread, 0);
    const int skipped = thread / GROUP_THREADS * 8 * OCTETS + thread % 4 * 2;
    first_token = tile.first_token + skipped, tokens_left = row < p.n ? int(tile.tokens) - skipped : 0;
    UNROLL for (int half = 0; half < 2; half++) pending[half].find(p, projection_of(half), batch, row_of(half));
  }

  // A value that takes all the work of `find`.
  DEVICE u64 addresses() const { return pending[0].addresses() ^ pending[1].addresses() ^ first_token; }

  // Well before the sums are ready, so that the loads are done by then.
  DEVICE void start_loads(bool with_row_scales = true) {
    UNROLL for (int half = 0; half < 2; half++) {
      pending[half].load(p, projection_of(half), with_row_scales);
      if constexpr (WINDOWS) bottoms[half] = row_window_bottom(p, projection_of(half), batch, row_of(half));
    }
    if constexpr (KIND != FLOAT8) token_global_scale = load_global_scale(p.x, batch, 0);
  }

  // Before the first store.
  template <Output FORM = PLAIN_16_BITS>
  DEVICE void finish_loads() {
    UNROLL for (int half = 0; half < 2; half++) terms[half] = pending[half].get(p, projection_of(half));
    const int column = permutes ? permuted_place(row) : row;
    first_output = p.out.at(batch, first_token) + (FORM == PLAIN_FLOAT32 ? 4 : 2) * i64(column);
  }

  // Those of an octet's two tokens, for `store_plain`. FP8 has a dense factor for each token (fold.cuh).
  DEVICE float2 token_scales(int j) const {
    if (KIND != FLOAT8) return {token_global_scale, token_global_scale};
    const float* const factors = reinterpret_cast<const float*>(p.x.global_scale.at(batch, 0)) + first_token + 8 * j;
    return {8 * j < tokens_left ? factors[0] : 0.f, 8 * j + 1 < tokens_left ? factors[1] : 0.f};
  }

  // Straight from registers, while the producers fill the stages for the next tile. For FP8, the copies of its
  // `TileFactors` must have been started.
  template <Output FORM = PLAIN_16_BITS, int COUNT>
  DEVICE void store_tile(const float (&sums)[COUNT]) {
    finish_loads<FORM>();
    const TileFactors factors;
    if constexpr (KIND == FLOAT8) {
      factors.wait();
      UNROLL for (int half = 0; half < 2; half++) terms[half].global_scale = factors.of_row(half);
    }
    float2 scales[COUNT / 4];  // all loads before any store, which they could not pass
    UNROLL for (int j = 0; j < COUNT / 4; j++) scales[j] = KIND == FLOAT8 ? factors.of_tokens(j) : token_scales(j);
    UNROLL for (int j = 0; j < COUNT / 4; j++) {
      // The branch also keeps the assembler from interleaving so many outputs that it spills.
      if (j % 8 == 0 && 8 * j >= tokens_left) break;
      if constexpr (FORM == ANY_OUTPUT) store_any(j, octet(sums, j));
      else store_plain<FORM>(j, octet(sums, j), scales[j]);
    }
  }

  template <Output FORM = PLAIN_16_BITS>
  DEVICE void store_plain(u32 j, const float4& sums, const float2& scales) const {
    static_assert(!(GATED && FORM == PLAIN_FLOAT32));
    UNROLL for (int e = 0; e < 2; e++) {
      const float2 values = outputs(sums, e, e ? scales.y : scales.x);
      const u32 pair = round_to_pair(p.out_kind, values.x, values.y);
      u8* const address = first_output + u64(8 * j + e) * u32(p.out.row);
      if (int(8 * j + e) < tokens_left) {
        if constexpr (FORM == PLAIN_FLOAT32) *reinterpret_cast<float2*>(address) = values;
        else if constexpr (GATED) *reinterpret_cast<u16*>(address) = pair;
        else *reinterpret_cast<u32*>(address) = pair;
      }
    }
  }

  DEVICE void store_any(int j, const float4& sums) const {
    UNROLL for (int e = 0; e < 2; e++) {
      if (8 * j + e >= tokens_left) break;
      const int token = first_token + 8 * j + e;
      const float2 values = outputs(sums, e, load_global_scale(p.x, batch, token));
      UNROLL for (int i = 0; i < OUTPUTS; i++) {
        if (row + i < p.n) store_output(p, batch, token, row + i, i ? values.y : values.x);
      }
    }
  }

  // A row that has left its window (window.cuh) shows in any real token's sums, so one octet's tell.
  DEVICE bool may_need_repair(const float4& sums) const {
    return WINDOWS && tokens_left > 0 && !is_finite(sums.x + sums.z);
  }

  // After storing octets `first` to `end`.
  DEVICE void repair(int first, int end) const {
#pragma unroll 1
    for (int i = first * 2 * OUTPUTS; i < end * 2 * OUTPUTS; i++) {
      const int token = i / OUTPUTS / 2 * 8 + i / OUTPUTS % 2, own_row = row + i % OUTPUTS;
      if (token < tokens_left && own_row < p.n) {
        repair_output(p, GATED, batch, first_token + token, first_token + token, own_row);
      }
    }
  }

 private:
  static constexpr int OUTPUTS = GATED ? 1 : 2;  // of a thread for each token, from `row` on
  static constexpr bool WINDOWS = has_row_windows(FORMAT, KIND);

  const LinearArgs& p;
  const bool permutes;
  int batch, first_token, row;  // of this thread's first sum
  int tokens_left;              // from there on; none past the last row
  u8* first_output;
  PendingRowTerms pending[2];
  RowTerms terms[2];
  u32 bottoms[2];
  float token_global_scale;

  static DEVICE int projection_of(int half) { return GATED ? half : 0; }
  DEVICE int row_of(int half) const { return GATED ? row : row + half; }

  DEVICE float finish(float sum, int half, float global_scale) const {
    // FP8's factors are moderate, or repair.cu replaces the output.
    if (KIND == FLOAT8) return fmaf(sum * terms[half].global_scale, global_scale, terms[half].bias);
    if constexpr (WINDOWS) sum *= row_window_factor(bottoms[half]);
    return finish_sum(sum, terms[half], global_scale * weight_deficit(FORMAT, KIND));
  }

  DEVICE float2 outputs(const float4& sums, int e, float global_scale) const {
    const float first = finish(e ? sums.y : sums.x, 0, global_scale);
    const float second = finish(e ? sums.w : sums.z, 1, global_scale);
    return GATED ? float2{swiglu(p, first, second), 0.f} : float2{first, second};
  }
};
