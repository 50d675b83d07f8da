// Finds the references and factors of eight rows of weights with one warp, four lanes to a row.
#pragma once
#include "fold_workspace.cuh"
#include "product.cuh"

constexpr int LANES_PER_ROW = 32 / ROWS_PER_FLAG;

// The least and the largest of some bytes. The hardware compares 16-bit halves, whose upper bytes decide.
struct ByteRange {
  u32 low = ~0u, high = 0;

  DEVICE void add_halves(u32 least, u32 largest) {
    asm("min.u16x2 %0, %0, %1;" : "+r"(low) : "r"(least));
    asm("max.u16x2 %0, %0, %1;" : "+r"(high) : "r"(largest));
  }

  DEVICE void add(u8 byte) { add_halves(byte * 0x01000100u, byte * 0x01000100u); }
  DEVICE void add(u32 bytes) { add_halves(bytes, bytes), add_halves(bytes << 8, bytes << 8); }
  DEVICE void add(const uint4& bytes) { add(bytes.x), add(bytes.y), add(bytes.z), add(bytes.w); }

  DEVICE u32 least() const { return min(low >> 24, low >> 8 & 0xFF); }
  DEVICE u32 largest() const { return max(high >> 24, high >> 8 & 0xFF); }
};

// This lane's share of a row's scales, in pieces of one load each.
template <typename Piece>
DEVICE ByteRange scan_scales(const Operand& w, Layout layout, const u8* row, u32 blocks) {
  constexpr u32 WIDTH = sizeof(Piece), STEP = LANES_PER_ROW * WIDTH, IN_FLIGHT = WIDTH == 16 ? 4 : 8;
  const i64 stride = WIDTH == 1 ? w.scales.column : 1;
  ByteRange range;
#pragma unroll 1
  for (u32 first = threadIdx.x % LANES_PER_ROW * WIDTH; first < blocks; first += IN_FLIGHT * STEP) {
    Piece pieces[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const i64 column = min(first + i * STEP, blocks - WIDTH);  // a repeat changes nothing
      pieces[i] = *reinterpret_cast<const Piece*>(row + scale_column(layout, column) * stride);
    }
    UNROLL for (const Piece& piece : pieces) range.add(piece);
  }
  return range;
}

// Called by a whole warp, for one row.
DEVICE bool has_nonzero_block_below(const Operand& w, int batch, int row, u32 blocks, u32 byte) {
  constexpr int IN_FLIGHT = 3;
  const u8 *scales = scale_row(w, w.scale_layout, batch, row), *row_codes = code_row(w, w.code_layout, batch, row);
  bool found = false;
#pragma unroll 1
  for (u32 first = threadIdx.x % 32; first < blocks; first += 32 * IN_FLIGHT) {
    u32 codes[IN_FLIGHT][4] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const i64 block = first + 32 * i;
      if (block >= blocks || scales[scale_column(w.scale_layout, block) * w.scales.column] >= byte) continue;
      const u8* from = row_codes + code_column(w.code_layout, 16 * block) * w.values.column;
      if (w.vectorized) {
        UNROLL for (int j = 0; j < 4; j++) codes[i][j] = reinterpret_cast<const u32*>(from)[j];
      } else {
        // Unlike `load_codes`, this takes no registers from the common path.
#pragma unroll 1
        for (int j = 0; j < 16; j++) codes[i][0] |= from[j * w.values.column];
      }
    }
    UNROLL for (const auto& block : codes) found |= any_nonzero(block);
  }
  return __any_sync(~0u, found);
}

// `group` is batch * ceil(rows / 8) + row / 8. One aligned load can take `scale_width` bytes of scales.
DEVICE void scan_rows(const LinearArgs& p, const FoldWorkspace& workspace, int projection, u32 group, int scale_width) {
  const Operand& w = p.projections[projection].weights;
  const int lane = threadIdx.x % 32, blocks = p.k / 32, groups = ceil_div(p.n, ROWS_PER_FLAG);
  const int batch = p.batches == 1 ? 0 : group / groups, first_row = (group - batch * groups) * ROWS_PER_FLAG;
  const int own_row = first_row + lane / LANES_PER_ROW, row = min(own_row, p.n - 1);
  const u8* scales = scale_row(w, w.scale_layout, batch, row);
  if (scale_width == 16 && lane % LANES_PER_ROW * 128 < blocks) prefetch_to_l2(scales + lane % LANES_PER_ROW * 128);
  wait_for_previous_kernel();

  const float global_scale = load_global_scale(w, batch, row);
  ByteRange range = scale_width == 16         ? scan_scales<uint4>(w, PLAIN, scales, blocks)
                    : w.scale_layout == AITER ? scan_scales<u8>(w, AITER, scales, blocks)
                    : scale_width == 4        ? scan_scales<u32>(w, w.scale_layout, scales, blocks)
                                              : scan_scales<u8>(w, w.scale_layout, scales, blocks);
  UNROLL for (int other = 1; other < LANES_PER_ROW; other *= 2) {
    range.add_halves(__shfl_xor_sync(~0u, range.low, other), __shfl_xor_sync(~0u, range.high, other));
  }

  const RowFactor factor = row_factor(range.largest(), global_scale);
  const bool leads = lane % LANES_PER_ROW == 0 && own_row < p.n;
  if (leads) {
    const i64 index = i64(batch) * p.n + row;
    workspace.at<float>(workspace.row_factors[projection])[index] = factor.value;
    workspace.at(workspace.references[projection])[index] = range.largest();
  }

  // Deep blocks are rare, and mostly zeros. Only their codes are read.
  u32 wide = __reduce_or_sync(~0u, u32(leads && factor.overflows) << lane / LANES_PER_ROW);
  u32 suspects = __ballot_sync(~0u, leads && range.least() < factor.lowest_safe_byte);
  for (; suspects; suspects &= suspects - 1) {
    const int leader = __ffs(suspects) - 1, line = leader / LANES_PER_ROW;
    const u32 byte = __shfl_sync(~0u, factor.lowest_safe_byte, leader);
    wide |= u32(has_nonzero_block_below(w, batch, first_row + line, blocks, byte)) << line;
  }
  if (lane == 0) workspace.at(workspace.wide_rows[projection])[group] = wide;
}
