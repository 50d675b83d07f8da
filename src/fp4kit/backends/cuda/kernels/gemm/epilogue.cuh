// gemm's epilogue: applies the global scales, the bias and SwiGLU, and stores the outputs straight from registers.
#pragma once
#include "common/scale_window.cuh"
#include "fp8/epilogue_scales.cuh"
#include "gemm/interleave_x.cuh"
#include "gemm/layout.cuh"

// In wgmma's layout, a thread's accumulators come in "fragments" of four. Fragment j of lane (g, t) is a float4:
//
//                 token 8j + 2t    token 8j + 2t + 1
//     half 0           .x                 .y              (row g of the warp's operand A)
//     half 1           .z                 .w              (row g + 8)
//
// This is the most fragments that a thread finishes. With sliced-K, each slice finishes half of the tokens.
constexpr int ACC_FRAGMENTS = BLOCK_M / 8 / K_SLICES;

template <int COUNT>
DEVICE float4 acc_fragment(const float (&acc)[COUNT], int j) {
  return {acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
}

// Mirrors config.Output. An output is "plain" if a thread can store its two adjacent values with one aligned store, and
// x as the caller gave it has one global scale. (FP8 adds a scale for each token, which plain stores do apply.) This
// has nothing to do with the layout PLAIN. ANY_OUTPUT takes any strides, and a global scale for each token. gemm has no
// PLAIN_FLOAT32, so to it only a 16-bit output is plain.
// SLOT_VALUES has an epilogue of its own, moe/values_epilogue.cuh.
enum Output : int { PLAIN_16_BITS, PLAIN_FLOAT32, ANY_OUTPUT, SLOT_VALUES };

// One consumer thread's epilogue. For each tile, a kernel calls `locate` and `start_loads`: before the main loop where
// the registers allow it, and otherwise after. It then calls either `store_tile`, or `finish_loads` and then a
// `store_*` function for each fragment.
class Epilogue {
 public:
  // With `interleaves_out`, a gated matmul stores its plain outputs in the order of interleave_x.cuh.
  DEVICE Epilogue(const LinearArgs& p, const Fp8Scales& fp8, bool interleaves_out = false)
      : p(p), fp8(fp8), interleaves_out(interleaves_out) {}

  // Finds the outputs of consumer thread `thread`. It loads nothing, so it may run before `pdl_wait`.
  DEVICE void locate(const Tile& tile, u32 thread) {
    batch = tile.batch;
    row = tile.first_row + consumer_smem_row(thread, 0);
    const int token_in_tile = thread / SLICE_THREADS * 8 * ACC_FRAGMENTS + thread % 4 * 2;
    first_token = tile.first_token + token_in_tile;
    tokens_left = row < p.n ? int(tile.tokens) - token_in_tile : 0;
    UNROLL for (int half = 0; half < 2; half++) {
      loaders[half].locate(p, projection_of(half), batch, row_of(half));
      if (IN_FP8) loaders[half].replace_scale(&fp8.row(batch, min(row_of(half), p.n - 1), projection_of(half))->value);
    }
  }

  // Returns a value that depends on all the work of `locate`, for `pdl_wait_after`.
  DEVICE u64 dependency() const { return loaders[0].dependency() ^ loaders[1].dependency() ^ first_token; }

  DEVICE void start_loads(bool with_row_scales = true) {
    UNROLL for (int half = 0; half < 2; half++) {
      loaders[half].start_loads(p, projection_of(half), with_row_scales);
      if constexpr (WINDOWS) window_bases[half] = row_window_base(p, projection_of(half), batch, row_of(half));
    }
    if constexpr (!IN_FP8) x_global_scale = load_global_scale(p.x, batch, 0);
  }

  template <Output FORM = PLAIN_16_BITS>
  DEVICE void finish_loads() {
    UNROLL for (int half = 0; half < 2; half++) rows[half] = loaders[half].get(p, projection_of(half));
    saw_lossy_scale = rows[0].global_scale == LOSSY || rows[1].global_scale == LOSSY;
    const int out_column = interleaves_out ? interleaved_position(row) : row;
    first_output.data = p.out.at(batch, first_token) + (FORM == PLAIN_FLOAT32 ? 4 : 2) * i64(out_column);
    first_output.pitch = p.out.row;
    pin(first_output.pitch);  // Without this, each store's address would take several uniform instructions.
  }

  // Returns the scales of fragment j's two tokens. In FP8, each token has its own (fp8/scales.cuh).
  DEVICE float2 token_scales(int j) {
    if (!IN_FP8) return {x_global_scale, x_global_scale};
    const float* const from = fp8.token(batch, first_token + 8 * j);
    const float2 scales = {8 * j < tokens_left ? from[0] : 0.f, 8 * j + 1 < tokens_left ? from[1] : 0.f};
    if (KIND == E5M2) saw_lossy_scale |= scales.x == LOSSY || scales.y == LOSSY;
    return scales;
  }

  // Stores all of the thread's accumulators. In FP8, the tile's `Fp8EpilogueScales` must have been started.
  template <Output FORM = PLAIN_16_BITS, int COUNT>
  DEVICE void store_tile(const float (&acc)[COUNT]) {
    // 1. Collect the rows' scales and biases.
    finish_loads<FORM>();
    const Fp8EpilogueScales copied;
    if constexpr (IN_FP8) {
      copied.wait();
      saw_lossy_scale = copied.any_is_lossy();
      UNROLL for (int half = 0; half < 2; half++) rows[half].global_scale = copied.row_scale(half);
    }

    // 2. Read all the tokens' scales before the first store, because the compiler cannot move a load above a store.
    float2 scales[COUNT / 4];
    UNROLL for (int j = 0; j < COUNT / 4; j++) scales[j] = IN_FP8 ? copied.token_scales(j) : token_scales(j);

    // 3. Store the fragments. Without the branch, the assembler would overlap so many of them that it spills.
    UNROLL for (int j = 0; j < COUNT / 4; j++) {
      if (j % 8 == 0 && 8 * j >= tokens_left) break;
      if constexpr (FORM == ANY_OUTPUT) {
        store_any(j, acc_fragment(acc, j), scales[j]);
      } else {
        store_plain<FORM>(j, acc_fragment(acc, j), scales[j]);
      }
    }
  }

  // Stores fragment j to a plain output, with one store for each of its two tokens.
  template <Output FORM = PLAIN_16_BITS>
  DEVICE void store_plain(u32 j, const float4& fragment, const float2& scales) const {
    static_assert(!(GATED && FORM == PLAIN_FLOAT32));
    UNROLL for (int e = 0; e < 2; e++) {
      const float2 values = outputs(fragment, e, e ? scales.y : scales.x);
      const u32 pair = round_to_pair(p.out_kind, values.x, values.y);
      u8* const address = const_cast<u8*>(first_output.at({8 * j + e, 0}, 0));
      if (int(8 * j + e) < tokens_left) {
        if constexpr (FORM == PLAIN_FLOAT32) {
          *reinterpret_cast<float2*>(address) = values;
        } else if constexpr (GATED) {
          *reinterpret_cast<u16*>(address) = pair;
        } else {
          *reinterpret_cast<u32*>(address) = pair;
        }
      }
    }
  }

  // Stores fragment j to any output, one value at a time. Only FP8 uses `scales`.
  DEVICE void store_any(int j, const float4& fragment, const float2& scales) const {
    UNROLL for (int e = 0; e < 2; e++) {
      if (8 * j + e >= tokens_left) break;
      const int token = first_token + 8 * j + e;
      const float token_scale = IN_FP8 ? (e ? scales.y : scales.x) : load_global_scale(p.x, batch, token);
      const float2 values = outputs(fragment, e, token_scale);
      UNROLL for (int i = 0; i < OUTPUTS_PER_TOKEN; i++) {
        if (row + i < p.n) store_output(p, batch, token, row + i, i ? values.y : values.x);
      }
    }
  }

  // Says whether some of the thread's stored outputs may be wrong. A row with a scale outside its window
  // (common/scale_window.cuh) makes the accumulators of every token infinite or NaN, so one fragment is enough to look
  // at. In FP8, a scale tells (fp8/scales.cuh).
  DEVICE bool may_need_recompute(const float4& fragment) const {
    return IN_FP8 ? saw_lossy_scale : WINDOWS && tokens_left > 0 && !is_finite(fragment.x + fragment.z);
  }

  // Replaces those stored outputs of fragments `first` to `end` that are wrong. The last two arguments are for an MoE
  // layer in FP8: `x_rows` says which row of x each token is, and down's bfloat16 values are stored times `factor`.
  DEVICE void recompute(int first, int end, const u32* x_rows = nullptr, float factor = 1.f) const {
#pragma unroll 1
    for (int i = first * 2 * OUTPUTS_PER_TOKEN; i < end * 2 * OUTPUTS_PER_TOKEN; i++) {
      const int token = first_token + i / OUTPUTS_PER_TOKEN / 2 * 8 + i / OUTPUTS_PER_TOKEN % 2;
      const int output_row = row + i % OUTPUTS_PER_TOKEN;
      if (token - first_token >= tokens_left || output_row >= p.n) continue;
      if constexpr (!IN_FP8) {
        recompute_output(p, GATED, batch, token, token, output_row);
      } else if (fp8.is_lossy(GATED, batch, token, output_row)) {
        const bool quantizes_x = KIND == E5M2 && p.x.kind != MXFP4;
        const int x_row = x_rows ? x_rows[token] : token;
        const float value = scalar_output(p, p.x.kind, FORMAT, GATED, batch, x_row, output_row, quantizes_x);
        store_output(p, batch, token, interleaves_out ? interleaved_position(output_row) : output_row, value * factor);
      }
    }
  }

 private:
  // A thread's two halves are two adjacent outputs, or the gate and the up value of one.
  static constexpr int OUTPUTS_PER_TOKEN = GATED ? 1 : 2;
  static constexpr bool WINDOWS = has_row_windows(FORMAT, KIND);

  const LinearArgs& p;
  const Fp8Scales& fp8;
  const bool interleaves_out;
  int batch, first_token, row;  // the position of this thread's first accumulator
  int tokens_left;              // the tile's tokens from `first_token` on, or 0 if `row` is past N
  Matrix first_output;
  ScaleAndBiasLoader loaders[2];
  ScaleAndBias rows[2];
  u32 window_bases[2];
  float x_global_scale;
  bool saw_lossy_scale;

  static DEVICE int projection_of(int half) { return GATED ? half : 0; }
  DEVICE int row_of(int half) const { return GATED ? row : row + half; }

  DEVICE float scale_and_add_bias(float acc, int half, float token_scale) const {
    // FP8 needs no care about the range: where its scales are extreme, `recompute` replaces the output.
    if (IN_FP8) return fmaf(acc * rows[half].global_scale, token_scale, rows[half].bias);
    if constexpr (WINDOWS) acc *= row_window_scale(window_bases[half]);
    return apply_scales_and_bias(acc, rows[half], token_scale * residual_scale(FORMAT, KIND));
  }

  // Returns the outputs for the fragment's first (e = 0) or second (e = 1) token.
  DEVICE float2 outputs(const float4& fragment, int e, float token_scale) const {
    const float first = scale_and_add_bias(e ? fragment.y : fragment.x, 0, token_scale);
    const float second = scale_and_add_bias(e ? fragment.w : fragment.z, 1, token_scale);
    return GATED ? float2{swiglu(p, first, second), 0.f} : float2{first, second};
  }
};
