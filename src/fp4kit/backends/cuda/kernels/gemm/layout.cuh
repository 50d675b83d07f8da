// The sizes of a CTA and its tile, and where each thing lies in shared memory. gemm.cu has the drawing.
#pragma once
#include "common/operand.cuh"

// Only grouped_gemm has this parameter, which adds a warpgroup (moe/producer_gather.cuh).
#ifndef GATHERS_X
#define GATHERS_X 0
#endif

constexpr bool IN_FP8 = is_fp8(KIND);

// Threads and registers.
constexpr int CONSUMER_THREADS = 128 * CONSUMER_WARPGROUPS;
constexpr int GATHER_THREADS = GATHERS_X ? 128 : 0;
constexpr int GATHER_REGISTERS = GATHERS_X ? 40 : 0;
constexpr int THREADS = CONSUMER_THREADS + 128 + GATHER_THREADS;
constexpr int SLICE_THREADS = CONSUMER_THREADS / K_SLICES;  // the consumers that read one stage (sliced_k.cuh)
constexpr int SCALE_WARPS = 3;
// FP8's largest tiles need every register, and their short k-tiles have few scales.
constexpr int PRODUCER_REGISTERS = IN_FP8 && BLOCK_K == 128 ? 40 : 56;
constexpr int CONSUMER_REGISTERS =
    (THREADS / 128 * REGISTERS - PRODUCER_REGISTERS - GATHER_REGISTERS) / CONSUMER_WARPGROUPS / 8 * 8;

// A stage holds BLOCK_N weight rows, and an "smem row" is an index into those. In a gated matmul, the first half of
// them are the gate's, and the second half are the same rows of the up projection. So a tile has OUTPUT_N output
// columns.
constexpr int PROJECTIONS = GATED ? 2 : 1;
constexpr int BLOCK_N = 64 * CONSUMER_WARPGROUPS / K_SLICES;
constexpr int OUTPUT_N = BLOCK_N / PROJECTIONS;

// A k-tile consists of chunks, each of which a consumer decodes at once.
constexpr int CHUNK_K = IN_FP8 ? BLOCK_K / 2 : 64;
constexpr int CHUNKS = BLOCK_K / CHUNK_K;
constexpr int CHUNK_WGMMAS = CHUNK_K / (IN_FP8 ? 32 : 16);
static_assert(CHUNKS >= 2, "a stage is released during the next one's first chunk, which must not also be its last");

// TMA fetches x in boxes, each with 128 bytes of every token.
constexpr int X_BOX_K = IN_FP8 ? 128 : 64;
constexpr int X_BOXES = BLOCK_K / X_BOX_K;

// TMA fetches the codes in one box for each projection. It cannot fetch odd rows, so the scale warps copy those.
constexpr bool ODD_ROWS = has_odd_rows(FORMAT, CODE_LAYOUT, SCALE_ALIGNMENT);
constexpr int CODE_BOXES = ODD_ROWS ? 0 : PROJECTIONS;
constexpr int CODE_BOX_BYTES = OUTPUT_N * BLOCK_K / 2;

// Offsets within a stage. The boxes of x come first.
constexpr int X_BOX_BYTES = BLOCK_M * 128;
constexpr int CODE_ROW_BYTES = BLOCK_K / 2;
constexpr int CODES_OFFSET = X_BOXES * X_BOX_BYTES;
constexpr int MULTIPLIERS_OFFSET = CODES_OFFSET + BLOCK_N * CODE_ROW_BYTES;
constexpr int STAGE_BYTES = MULTIPLIERS_OFFSET + BLOCK_N * BLOCK_K / 8;
static_assert(BLOCK_K == 128 || BLOCK_K == 256, "a row of codes must be as long as a TMA swizzle");
static_assert(STAGE_BYTES % 1024 == 0, "swizzles repeat every 1024 bytes");

// Offsets of what follows the ring: 32 bytes of barriers for each stage and one barrier for split-K (pipeline.cuh), a
// byte for each scale warp and smem row (producer_scales.cuh), each consumer warp's fp8/epilogue_scales.cuh, and the
// tables of fp8/tables.cuh.
constexpr int BARRIERS_OFFSET = STAGES * STAGE_BYTES;
constexpr int ROW_BASES_OFFSET = BARRIERS_OFFSET + 32 * STAGES + 8;
constexpr int EPILOGUE_SCALES_OFFSET = ROW_BASES_OFFSET + SCALE_WARPS * BLOCK_N;
constexpr int EPILOGUE_SCALES_PER_WARP = IN_FP8 ? BLOCK_M + 16 : 0;
constexpr int TABLES_OFFSET = EPILOGUE_SCALES_OFFSET + CONSUMER_THREADS / 32 * EPILOGUE_SCALES_PER_WARP * sizeof(float);
static_assert(TABLES_OFFSET + (IN_FP8 ? 4096 : 0) == SHARED_BYTES, "gemm_config.py sizes the shared memory");

extern __shared__ __align__(1024) u8 shared[];

// A tile of the output. It has OUTPUT_N columns, and at most BLOCK_M tokens.
struct Tile {
  u32 batch, first_token, tokens, first_row;
};

// Codes and multipliers are addressed in units of 32 columns, and `k32` counts those within the k-tile. A row's 16
// bytes of codes for one unit lie at `code_row_offset(smem_row) ^ code_k32_bits(k32)`.
DEVICE u32 code_row_offset(int smem_row) {
  if (CODE_LAYOUT == AITER) return smem_row / 16 * 16 * CODE_ROW_BYTES + smem_row % 16 * 16;
  const u32 offset = smem_row * CODE_ROW_BYTES;
  return offset ^ (offset >> 3 & CODE_ROW_BYTES - 16);  // TMA's swizzle
}

__device__ constexpr u32 code_k32_bits(int k32) { return k32 * (CODE_LAYOUT == AITER ? 256 : 16); }

// A row has one word of multipliers for each unit. They are stored as [k32 / 4][smem row][k32 % 4].
DEVICE u32 multiplier_offset(int smem_row, int k32) { return (k32 / 4 * BLOCK_N + smem_row) * 16 + k32 % 4 * 4; }

// Lane (g, t) supplies rows g and g + 8 of its warp's part of operand A, which we call its two "halves". This returns
// the smem row that it reads for each. Any assignment would do, as long as the epilogue uses the same one. This one
// gives a thread two adjacent outputs, which it stores as a pair, or else the gate and the up value of one gated
// output.
DEVICE int consumer_smem_row(u32 thread, int half) {
  const int quad = thread % SLICE_THREADS / 4;
  return GATED ? quad + half * OUTPUT_N : 2 * quad + half;
}
