// The sizes that all parts of gemv share. gemv.cu defines the words.
#pragma once
#include "common/activations.cuh"
#include "common/scale_window.cuh"

constexpr Kind KIND = mma_kind(X_SOURCE, FORMAT);
constexpr bool WINDOWS = has_row_windows(FORMAT, KIND);
constexpr bool ODD_ROWS = has_odd_rows(FORMAT, CODE_LAYOUT, SCALE_ALIGNMENT);
constexpr int THREADS = 32 * WARPS;
constexpr int OUTPUT_N = GATED ? 8 : 16;  // the output columns of one tile
constexpr int BLOCK_K = 256;
constexpr int K_TILE_VECTORS = BLOCK_K / 8;  // the uint4 that one k-tile of one token takes in 16 bits
