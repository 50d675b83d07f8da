// The sizes that all parts of mma_gemm share, and the work of one CTA. mma_gemm.cu defines the words.
#pragma once
#include "common/scale_window.cuh"

constexpr bool WINDOWS = has_row_windows(FORMAT, KIND);
constexpr int THREADS = 32 * WARPS_N * K_SLICES;
constexpr int BLOCK_M = 8 * M_TILES;
constexpr int BLOCK_N = 16 * ROW_TILES * WARPS_N;
constexpr int HALF_ROWS = BLOCK_N / 2;
constexpr int OUTPUT_N = GATED ? HALF_ROWS : BLOCK_N;  // the output columns of one tile
constexpr int STEP_K = 64;
constexpr int WARP_STEPS = BLOCK_K / STEP_K / K_SLICES;  // in one k-tile

// A stage is | x [BLOCK_M][X_PITCH] | codes [BLOCK_N][CODE_PITCH] | scales [BLOCK_N][SCALE_PITCH] |.
// cp.async moves at least an aligned word, so a row of scales that starts inside one takes a word more.
constexpr int K_TILE_SCALES = BLOCK_K / block_size(FORMAT);
constexpr bool ALIGNED_SCALES = SCALE_ALIGNMENT >= 4;
constexpr int X_PITCH = 2 * BLOCK_K;
constexpr int CODE_PITCH = BLOCK_K / 2;
constexpr int SCALE_PITCH = K_TILE_SCALES + (ALIGNED_SCALES ? 0 : 4);
constexpr int CODES_START = BLOCK_M * X_PITCH;
constexpr int SCALES_START = CODES_START + BLOCK_N * CODE_PITCH;
constexpr int STAGE_BYTES = SCALES_START + 128 * ceil_div(BLOCK_N * SCALE_PITCH, 128);
constexpr int RING_BYTES = STAGES * STAGE_BYTES;
static_assert(RING_BYTES + BLOCK_N * sizeof(ScaleAndBias) <= SHARED_BYTES, "mma_gemm_config.py sizes the ring");

DEVICE u32 next_stage(u32 stage, u32 ring) {
  return stage + STAGE_BYTES == ring + RING_BYTES ? ring : stage + STAGE_BYTES;
}

// These two return a byte's place in a stage. They swizzle it, so that the lanes that read together hit different
// banks: two tokens read every second 16 bytes, and four rows read 32 bytes each.
DEVICE u32 x_place(u32 token, u32 byte) { return token * X_PITCH + (byte ^ token % 2 * 16); }

DEVICE u32 code_place(u32 row, u32 byte) {
  return CODES_START + row * CODE_PITCH + (byte ^ row * CODE_PITCH / 128 % (CODE_PITCH / 32) * 32);
}

// Mirrors structs.MmaGemmSchedule.
struct Schedule {
  Strided partials;
  // The grid goes through a band's tokens, then through N, the bands and the batch. So the CTAs that run together share
  // their weights and their tokens in L2.
  Divisor band_tiles, n_tiles, bands;
  Divisor row_vectors, tokens;  // N / 4, rounded up, and M
  int split_k, split_columns;
  int stores_vectors;  // whether four outputs are an aligned vector of 8 bytes
};

struct Tile {
  u32 batch, first_token, first_row;
  u32 first_column, end_column;

  DEVICE Tile(const LinearArgs& p, const Schedule& schedule) {
    const u32 n_tile = blockIdx.x / schedule.band_tiles;
    const u32 band = n_tile / schedule.n_tiles;
    batch = band / schedule.bands;
    first_token = (band % schedule.bands * schedule.band_tiles.value + blockIdx.x % schedule.band_tiles) * BLOCK_M;
    first_row = n_tile % schedule.n_tiles * OUTPUT_N;
    first_column = blockIdx.y * schedule.split_columns;
    end_column = min(first_column + schedule.split_columns, p.k);
  }

  static DEVICE int projection(int half) { return GATED ? half : 0; }

  // Returns where a row of a half lies in its matrix. That may be past N.
  DEVICE u32 row(int half, u32 index) const { return first_row + (GATED ? 0 : half * HALF_ROWS) + index; }
};
