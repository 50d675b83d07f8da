// Finds each weight row's base and row scale (scales.cuh). A row has 1, 2 or 4 lanes, and a CTA takes one projection.
#pragma once
#include "common/pdl.cuh"
#include "fp8/tables.cuh"

// Mirrors structs.Fp8Scan.
struct Fp8Scan {
  Divisor lanes;       // for one row
  Divisor batch_rows;  // in one batch entry
  u32 rows;            // in all batch entries of one projection
  u32 projection_ctas, ctas;
  int alignments[2];  // for each projection, the bytes of scales that one aligned load can take
};

// Tracks the least and the largest of some bytes. The hardware compares 16-bit halves, so each byte takes its turn as
// the upper byte of a half, which decides the comparison.
struct ByteRange {
  u32 low = ~0u;
  u32 high = 0;

  DEVICE void add_halves(u32 least, u32 largest) {
    asm("min.u16x2 %0, %0, %1;" : "+r"(low) : "r"(least));
    asm("max.u16x2 %0, %0, %1;" : "+r"(high) : "r"(largest));
  }

  // Each of these first clears the bits that `mask` lacks, which are the signs of NVFP4's scales.
  DEVICE void add(u32 bytes, u32 mask) {
    bytes &= mask;
    add_halves(bytes, bytes);
    add_halves(bytes << 8, bytes << 8);
  }

  DEVICE void add(u8 byte, u32 mask) { add(byte * 0x01010101u, mask); }
  DEVICE void add(u16 bytes, u32 mask) { add(bytes * 0x00010001u, mask); }

  DEVICE void add(const uint4& bytes, u32 mask) {
    UNROLL for (int i = 0; i < 4; i++) add(word(bytes, i), mask);
  }

  DEVICE u32 least() const { return min(low >> 24, low >> 8 & 0xFF); }
  DEVICE u32 largest() const { return max(high >> 24, high >> 8 & 0xFF); }
};

// Returns the range of this lane's share of a row's scales. `Piece` is the type of one load.
template <typename Piece>
DEVICE ByteRange scan_scales(const Operand& w, Layout layout, const u8* row, u32 blocks, const Divisor& lanes) {
  constexpr u32 WIDTH = sizeof(Piece);
  constexpr u32 IN_FLIGHT = WIDTH == 16 ? 4 : 8;
  const u32 step = lanes.value * WIDTH;
  ByteRange range;
#pragma unroll 1
  for (u32 first = threadIdx.x % lanes * WIDTH; first < blocks; first += IN_FLIGHT * step) {
    Piece pieces[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      // Past the row's end this reads the last piece again, which cannot change the range.
      const u32 column = min(first + i * step, blocks - WIDTH);
      pieces[i] = *reinterpret_cast<const Piece*>(row + scale_column(layout, column));
    }
    UNROLL for (const Piece& piece : pieces) range.add(piece, w.kind == NVFP4 ? 0x7F7F7F7Fu : ~0u);
  }
  return range;
}

// Returns whether any block of an MXFP4 row has both a scale below `byte` and a nonzero code. The whole warp must call.
DEVICE bool has_nonzero_block_below(const Operand& w, u32 batch, u32 row, u32 blocks, u32 byte) {
  u32 codes = 0;
#pragma unroll 2
  for (u32 block = threadIdx.x % 32; block < blocks; block += 32) {
    if (*scale_address(w, batch, row, block) >= byte) continue;
    const u8* const from = code_row(w, w.code_layout, batch, row) + code_column(w.code_layout, 16 * block);
    const uint4 words = *reinterpret_cast<const uint4*>(from);
    codes |= words.x | words.y | words.z | words.w;
  }
  return __any_sync(ALL_LANES, codes & 0x77777777u);
}

// reference/fp8.py defines this. A row of zeros is treated like one with the smallest scale.
DEVICE RowScale nvfp4_row_scale(u32 largest_byte, float global_scale) {
  const float largest = scale_value(NVFP4, max(largest_byte, 1));
  const int exponent = int(__float_as_uint(largest) >> 23) - 127 - 5;
  const float scale = isnan(largest) ? largest : __uint_as_float(exponent + 127 << 23) * global_scale;
  return {checked_scale(scale, 1.f, underflows(scale, global_scale)), u32(15 - exponent) << 2 & 0xFF};
}

// The tensor-core kernels' conditions hold: rows are contiguous, and MXFP4's rows of codes start on 16 bytes.
DEVICE void scan_rows(const LinearArgs& p, const Fp8Scan& scan, const Fp8Scales& scales) {
  // 1. Find this lane's row and prefetch its scales, while the previous kernel still runs. Spare lanes take the last.
  const int projection = blockIdx.x >= scan.projection_ctas;
  const Operand& w = p.projections[projection].weights;
  const u32 cta = blockIdx.x - projection * scan.projection_ctas;
  const u32 unclamped = cta * (blockDim.x / scan.lanes) + threadIdx.x / scan.lanes;
  const u32 batch = min(unclamped, scan.rows - 1) / scan.batch_rows;
  const u32 row = min(unclamped, scan.rows - 1) % scan.batch_rows;
  const u32 lane_in_row = threadIdx.x % scan.lanes;
  const u32 blocks = w.kind == NVFP4 ? p.k / 16 : p.k / 32;
  const int alignment = scan.alignments[projection];
  const u8* const bytes = scale_row(w, w.scale_layout, batch, row);
  if (w.scale_layout == PLAIN && 128 * lane_in_row < blocks) prefetch_to_l2(bytes + 128 * lane_in_row);
  pdl_wait();

  // 2. Find the range of the row's scale bytes, with the widest loads that their layout allows.
  const float global_scale = load_global_scale(w, batch, row);
  ByteRange range = alignment == 16  ? scan_scales<uint4>(w, PLAIN, bytes, blocks, scan.lanes)
                    : alignment == 4 ? scan_scales<u32>(w, w.scale_layout, bytes, blocks, scan.lanes)
                    : alignment == 2 ? scan_scales<u16>(w, w.scale_layout, bytes, blocks, scan.lanes)
                                     : scan_scales<u8>(w, w.scale_layout, bytes, blocks, scan.lanes);
  for (u32 other = 1; other < scan.lanes.value; other *= 2) {
    range.add_halves(__shfl_xor_sync(ALL_LANES, range.low, other), __shfl_xor_sync(ALL_LANES, range.high, other));
  }
  const bool stores = lane_in_row == 0 && unclamped < scan.rows;
  if (w.kind == NVFP4) {
    if (stores) *scales.row(batch, row, projection) = nvfp4_row_scale(range.largest(), global_scale);
    return;
  }

  // 3. MXFP4 blocks whose scale is too small are rare, and are mostly zeros, which lose nothing. So the warp reads the
  // codes of just those blocks to find out.
  const u32 safe_byte = lowest_safe_byte(range.largest(), global_scale);
  bool loses_values = false;
  u32 suspects = __ballot_sync(ALL_LANES, stores && range.least() < safe_byte);
  for (; suspects; suspects &= suspects - 1) {
    const int lane = __ffs(suspects) - 1;
    const auto of_lane = [&](u32 value) { return __shfl_sync(ALL_LANES, value, lane); };
    const bool found = has_nonzero_block_below(w, of_lane(batch), of_lane(row), blocks, of_lane(safe_byte));
    loses_values |= found && threadIdx.x % 32 == lane;
  }
  const float scale = checked_scale(scale_value(MXFP4, range.largest()) * global_scale, MXFP4_TO_FP8, loses_values);
  if (stores) *scales.row(batch, row, projection) = {scale, range.largest()};
}
