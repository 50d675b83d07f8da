// mma_gemm's main loop. A warp decodes the next fragments while it multiplies the last ones, also across the barrier
// between two k-tiles, so that it always has an mma to issue.
#pragma once
#include "common/mma_sync.cuh"
#include "mma_gemm/decoder.cuh"
#include "mma_gemm/epilogue.cuh"
#include "mma_gemm/loader.cuh"

class Warp {
 public:
  Accumulators acc = {};

  DEVICE Warp(const LinearArgs& p, const Tile& tile, u32 ring) : tile(tile), ring(ring) {
    UNROLL for (int half = 0; half < 2; half++) {
      // The lane's rows in a half lie multiples of 8 apart, so their scales start at the same byte of a word.
      const Matrix scales(p.projections[tile.projection(half)].weights.scales, tile.batch);
      const u32 byte = ALIGNED_SCALES ? 0 : reinterpret_cast<u64>(scales.at({tile.row(half, lane_row(0)), 0}, 0)) % 4;
      scale_places[half] = SCALES_START + (half * HALF_ROWS + lane_row(0)) * SCALE_PITCH + byte;
      UNROLL for (int j = 0; WINDOWS && j < ROW_TILES; j++) {
        const u32 row = tile.row(half, lane_row(j));
        window_bases[j] |= row_window_base(p, tile.projection(half), tile.batch, row) << 8 * half;
      }
    }
  }

  // Adds the CTA's columns to `acc`, and leaves the ring idle.
  DEVICE void mainloop(Loader& loader) {
    const u32 g = threadIdx.x % 32 / 4;
    const u32 t = threadIdx.x % 4;
    // The first mma of the loop belong to the k-tile before, so they start with zeros.
    Fragments a = {};
    uint4 x[M_TILES] = {};

    u32 stage = ring;
#pragma unroll 1
    for (u32 column = tile.first_column; column < tile.end_column; column += BLOCK_K) {
      // After this, the k-tile has arrived, and no warp still reads the one before it.
      cp_async_wait<STAGES - 2>();
      __syncthreads();
      // With two stages, the next k-tile has only the time of this one to arrive. So its copies start at once.
      if (STAGES == 2) loader.copy_k_tile();

      UNROLL for (int step = 0; step < WARP_STEPS; step++) {
        // 1. Read the step's weights. Past K, the last scale stands in for bytes that might be NaN.
        const u32 first = (k_slice() * WARP_STEPS + step) * STEP_K + 16 * t;
        const u32 block = min(first, tile.end_column - 1 - column) / block_size(FORMAT);
        uint2 codes[ROW_TILES][2];
        BlockScales scales[ROW_TILES];
        UNROLL for (int j = 0; j < ROW_TILES; j++) {
          u32 bytes[2];
          UNROLL for (int half = 0; half < 2; half++) {
            const u32 row_offset = half * HALF_ROWS + 8 * j;
            codes[j][half] = load_shared_8(stage + code_place(lane_row(0), first / 2) + row_offset * CODE_PITCH);
            bytes[half] = load_shared_1(stage + scale_places[half] + block + 8 * j * SCALE_PITCH);
          }
          scales[j].set(bytes, window_bases[j]);
        }

        // 2. Take each word of codes through all row tiles. A word's x replaces the last one's after its last use.
        UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) {
          const int w = i / ROW_TILES;
          const int j = i % ROW_TILES;
          const auto word_of = [&](int half) { return w == 0 ? codes[j][half].x : codes[j][half].y; };
          const Fragments next = scales[j].apply(decode_rows(word_of(0), word_of(1)));
          multiply(a, x, acc[(j + ROW_TILES - 1) % ROW_TILES]);
          UNROLL for (int m = 0; j == 0 && m < M_TILES; m++) {
            x[m] = load_shared_16(stage + x_place(g, 2 * first + 16 * w) + 8 * m * X_PITCH);
          }
          a = next;

          // 3. With more stages, refill that of the k-tile before, a part at a time.
          if (STAGES > 2 && step == 0) {
            if (i < 2) loader.copy_weights(i);
            if (i == 2) loader.copy_x_and_advance();
          }
        }
      }
      stage = next_stage(stage, ring);
    }
    multiply(a, x, acc[ROW_TILES - 1]);

    UNROLL for (int i = 0; WINDOWS && i < ROW_TILES * M_TILES * 4; i++) {
      const int j = i / 4 / M_TILES;
      acc[j][i / 4 % M_TILES][i % 4] *= row_window_scale(window_bases[j] >> i % 4 / 2 * 8 & 0xFF);
    }
    cp_async_wait<0>();
    __syncthreads();
  }

 private:
  const Tile& tile;
  const u32 ring;
  u32 scale_places[2];  // of the lane's first row in each half
  u32 window_bases[ROW_TILES] = {};

  static DEVICE void multiply(const Fragments& a, const uint4 (&x)[M_TILES], float (&acc)[M_TILES][4]) {
    UNROLL for (int i = 0; i < 2; i++) {
      const u32(&pairs)[4] = a.pairs[i];
      UNROLL for (int m = 0; m < M_TILES; m++) {
        mma<KIND>(acc[m], pairs[0], pairs[1], pairs[2], pairs[3], word(x[m], 2 * i), word(x[m], 2 * i + 1));
      }
    }
  }
};
