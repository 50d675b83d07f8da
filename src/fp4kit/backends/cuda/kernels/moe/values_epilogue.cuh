// grouped_gemm's epilogue for down's results in bfloat16 (slot_values.cuh).
//
// A small expert's down has a K of one or two k-tiles, so its epilogue runs as often as its main loop. This one knows
// more than gemm/epilogue.cuh does, and so takes far fewer instructions: x has no global scale, the type is fixed,
// and the output's rows are padded to 16 bytes.
//
// A warp has only 32 bytes of each token. So each warpgroup passes its outputs through shared memory, STAGED_TOKENS at
// a time, and stores whole cache lines. It has two buffers, so that one barrier for each pass is enough. The
// largest tile has no room for them, and stores from its registers.
#pragma once
#include "gemm/epilogue.cuh"
#include "moe/grouped_scheduler.cuh"
#include "moe/slot_values.cuh"

class ValuesEpilogue {
 public:
  DEVICE ValuesEpilogue(const LinearArgs& p) : p(p) {}

  // The kernel calls this once, or else for each tile if it has no registers to hold the addresses.
  DEVICE void locate_buffers() {
    to_other_buffer = BUFFER_BYTES;
    // A buffer is [token][8] of uint4. Pairs of uint4 are swizzled by the lane t that has the token.
    const u32 buffer = shared_address(shared) + STAGING_OFFSET + threadIdx.x / 128 * 2 * BUFFER_BYTES;
    const u32 thread = threadIdx.x % 128;
    const u32 t = thread % 4;
    stage_to = materialize(buffer + 2 * t * 128 + (thread / 4 * 4 ^ 32 * t));
    stage_from = materialize(buffer + (16 * thread ^ thread / 16 % 4 * 32));
  }

  DEVICE void start_loads(const Tile& tile) {
    const Projection& down = p.projections[0];
    UNROLL for (int half = 0; half < 2; half++) {
      const RowPlace<u32> row = {min(tile.first_row + consumer_smem_row(threadIdx.x, half), p.n - 1), 0};
      scales[half] = 1.f;
      bias_bits[half] = 0;
      if (!IN_FP8 && down.weights.global_scale.data) {
        scales[half] = __uint_as_float(load_global_4(Matrix(down.weights.global_scale, tile.batch).at(row, 0)));
      }
      if (down.bias.data) {
        const u8* const address = Matrix(down.bias, tile.batch).at(row, 0);
        bias_bits[half] = down.bias_kind == FLOAT32 ? load_global_4(address) : load_global_2(address);
      }
    }
  }

  template <int COUNT>
  DEVICE void store_tile(const Tile& tile, const float (&acc)[COUNT]) {
    // The biases must be too small by the same factor as the accumulators. Without the pins, the compiler could convert
    // them right after their loads, and the warp would stall there.
    const Kind bias_kind = p.projections[0].bias_kind;
    const Fp8EpilogueScales fp8;
    if (IN_FP8) fp8.wait();
    UNROLL for (int half = 0; half < 2; half++) {
      if (IN_FP8) scales[half] = fp8.row_scale(half) / bfloat16_values_scale(FORMAT);
      pin(scales[half]);
      pin(bias_bits[half]);
      biases[half] = bias_kind == FLOAT32 ? __uint_as_float(bias_bits[half]) : widen_pair(bias_kind, bias_bits[half]).x;
      biases[half] /= bfloat16_values_scale(FORMAT);
    }
    if constexpr (STAGED_TOKENS == 0) {
      store_from_registers(tile, acc, fp8);
    } else {
      store_through_shared(tile, acc, fp8);
    }
  }

 private:
  static constexpr int BUFFER_BYTES = 128 * STAGED_TOKENS;
  static constexpr int STAGING_OFFSET = (TileList::END_OFFSET + 127) / 128 * 128;

  const LinearArgs& p;
  u32 stage_to, stage_from;
  int to_other_buffer;
  float scales[2], biases[2];
  u32 bias_bits[2];

  // Returns the thread's two outputs for a token, which is counted from its lane's first.
  template <int COUNT>
  DEVICE u32 outputs(const float (&acc)[COUNT], int token, const Fp8EpilogueScales& fp8) const {
    const int first = token / 8 * 4 + token % 2;
    const auto output = [&](int half) {
      if (!IN_FP8) return fmaf(acc[first + 2 * half], scales[half], biases[half]);
      const float2 pair = fp8.token_scales(token / 8);
      return fmaf(acc[first + 2 * half] * scales[half], token % 2 ? pair.y : pair.x, biases[half]);
    };
    return round_to_pair(BFLOAT16, output(0), output(1));
  }

  template <typename T>
  DEVICE void store_if(bool wanted, u32 token, u32 column, T value) const {
    u8* const address = const_cast<u8*>(Matrix(p.out, 0).at({token, 0}, 2 * column));
    if (wanted) *reinterpret_cast<T*>(address) = value;
  }

  template <int COUNT>
  DEVICE void store_from_registers(const Tile& tile, const float (&acc)[COUNT], const Fp8EpilogueScales& fp8) const {
    const u32 column = tile.first_row + consumer_smem_row(threadIdx.x, 0);
    const u32 lane_token = threadIdx.x % 4 * 2;
    if (column >= p.n) return;
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
      // The tile has the smallest wgmma N that holds its tokens, so only that N's last step can lack some.
      const int token = i / 2 * 8 + i % 2;
      const bool exists = token < 2 * COUNT - WGMMA_N_STEP || lane_token + token < tile.tokens;
      store_if(exists, tile.first_token + lane_token + token, column, outputs(acc, token, fp8));
    }
  }

  template <int COUNT>
  DEVICE void store_through_shared(const Tile& tile, const float (&acc)[COUNT], const Fp8EpilogueScales& fp8) {
    const u32 column = tile.first_row + threadIdx.x / 128 * 64 + threadIdx.x % 8 * 8;
    const u32 thread_token = threadIdx.x % 128 / 8;
    const int tokens_left = column < p.n ? tile.tokens - thread_token : 0;
    UNROLL for (int first = 0; first < 2 * COUNT; first += STAGED_TOKENS) {
      // 1. Write one pass of the outputs to shared memory.
      UNROLL for (int i = 0; i < STAGED_TOKENS / 4 && first + 4 * i < 2 * COUNT; i++) {
        const int token = i / 2 * 8 + i % 2;
        store_shared_4(stage_to + 128 * token, outputs(acc, first + token, fp8));
      }
      sync_warpgroup();

      // 2. Store it, with eight threads for each token.
      UNROLL for (int token = 0; token < STAGED_TOKENS && first + token < 2 * COUNT; token += 16) {
        const uint4 values = load_shared_16(stage_from + 128 * token);
        store_if(first + token < tokens_left, tile.first_token + thread_token + first + token, column, values);
      }
      stage_to += to_other_buffer;
      stage_from += to_other_buffer;
      to_other_buffer = -to_other_buffer;
    }
  }
};
