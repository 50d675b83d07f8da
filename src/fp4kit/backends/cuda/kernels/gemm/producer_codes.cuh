// Copies the codes of odd rows (common/operand.cuh), which TMA cannot fetch. A scale warp does this for each stage that
// it fills, by cp.async. It writes what TMA would: the same swizzle, and zeros past K.
#pragma once
#include "common/linear_args.cuh"
#include "gemm/pipeline.cuh"

// Neighbouring lanes copy 8 bytes each of one row. Rows past N repeat the last one, and their outputs are never stored.
DEVICE void copy_codes(const LinearArgs& p, const Tile& tile, int k_tile, const Stage& stage) {
  constexpr int LANES = CODE_ROW_BYTES / 8;
  constexpr int ROWS = 32 / LANES;
  stage.wait_until_empty();
  u32 lane = threadIdx.x % 32;
  pin(lane);  // Without this, the compiler would hold the offsets in registers that the scales' loads need.
  const u32 byte_in_row = lane % LANES * 8;
  const u32 byte = k_tile * CODE_ROW_BYTES + byte_in_row;
  const u32 row_bytes = u32(p.k) / 2;
  UNROLL for (int projection = 0; projection < PROJECTIONS; projection++) {
    const Matrix codes(p.projections[projection].weights.values, tile.batch);
    const u32 box = stage.address() + CODES_OFFSET + projection * CODE_BOX_BYTES;
#pragma unroll 1
    for (int first = 0; first < OUTPUT_N; first += 16) {
      UNROLL for (int i = 0; i < 16; i += ROWS) {
        const u32 row = i + lane / LANES;  // The swizzle repeats after eight rows.
        const u32 to = box + first * CODE_ROW_BYTES + (code_row_offset(row) ^ byte_in_row);
        const u8* const from = codes.at({min(tile.first_row + first + row, p.n - 1), 0}, min(byte, row_bytes - 8));
        cp_async_8_or_zeros(to, from, byte < row_bytes ? 8 : 0);
      }
    }
  }
  stage.full().arrive_after_copies();
}

// A thread must outlive its copies, which still have to tell the barrier.
DEVICE void finish_code_copies() {
  if (!ODD_ROWS) return;
  cp_async_commit();
  cp_async_wait<0>();
}
