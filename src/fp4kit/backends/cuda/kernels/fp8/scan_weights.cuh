// Finds the max scales and row scales (convert.cuh) of eight weight rows, and which of them are lossy (workspace.cuh).
// One warp does this, with four lanes to a row.
#pragma once
#include "common/linear_args.cuh"
#include "common/pdl.cuh"
#include "fp8/workspace.cuh"

constexpr int LANES_PER_ROW = 32 / ROWS_PER_FLAG;

// Tracks the least and the largest of some bytes. The hardware compares 16-bit halves, so each byte takes its turn as
// the upper byte of a half, which decides the comparison.
struct ByteRange {
  u32 low = ~0u;
  u32 high = 0;

  DEVICE void add_halves(u32 least, u32 largest) {
    asm("min.u16x2 %0, %0, %1;" : "+r"(low) : "r"(least));
    asm("max.u16x2 %0, %0, %1;" : "+r"(high) : "r"(largest));
  }

  DEVICE void add(u8 byte) { add_halves(byte * 0x01000100u, byte * 0x01000100u); }

  DEVICE void add(u32 bytes) {
    add_halves(bytes, bytes);
    add_halves(bytes << 8, bytes << 8);
  }

  DEVICE void add(const uint4& bytes) {
    add(bytes.x);
    add(bytes.y);
    add(bytes.z);
    add(bytes.w);
  }

  DEVICE u32 least() const { return min(low >> 24, low >> 8 & 0xFF); }
  DEVICE u32 largest() const { return max(high >> 24, high >> 8 & 0xFF); }
};

// Returns the range of this lane's quarter of a row's scales. `Piece` is the type of one load.
template <typename Piece>
DEVICE ByteRange scan_scales(const Operand& w, Layout layout, const u8* row, u32 blocks) {
  constexpr u32 WIDTH = sizeof(Piece);
  constexpr u32 STEP = LANES_PER_ROW * WIDTH;
  constexpr u32 IN_FLIGHT = WIDTH == 16 ? 4 : 8;
  const i64 stride = WIDTH == 1 ? w.scales.column : 1;
  ByteRange range;
#pragma unroll 1
  for (u32 first = threadIdx.x % LANES_PER_ROW * WIDTH; first < blocks; first += IN_FLIGHT * STEP) {
    Piece pieces[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      // Past the row's end this reads the last piece again, which cannot change the range.
      const i64 column = min(first + i * STEP, blocks - WIDTH);
      pieces[i] = *reinterpret_cast<const Piece*>(row + scale_column(layout, column) * stride);
    }
    UNROLL for (const Piece& piece : pieces) range.add(piece);
  }
  return range;
}

// Returns whether any block of the row has both a scale below `byte` and a nonzero code. The whole warp must call it.
DEVICE bool has_nonzero_block_below(const Operand& w, int batch, int row, u32 blocks, u32 byte) {
  constexpr int IN_FLIGHT = 3;
  const u8* scales = scale_row(w, w.scale_layout, batch, row);
  const u8* row_codes = code_row(w, w.code_layout, batch, row);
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
        // `load_codes` would be unrolled here, and would take registers from the common path.
#pragma unroll 1
        for (int j = 0; j < 16; j++) codes[i][0] |= from[j * w.values.column];
      }
    }
    UNROLL for (const auto& block : codes) found |= any_nonzero(block);
  }
  return __any_sync(ALL_LANES, found);
}

// `group` is batch * ceil(N / 8) + row / 8. One aligned load can take `alignment` bytes of scales.
DEVICE void scan_rows(const LinearArgs& p, const Fp8Workspace& workspace, int projection, u32 group, int alignment) {
  // 1. Find this lane's row and prefetch its scales, while the previous kernel still runs.
  const Operand& w = p.projections[projection].weights;
  const int lane = threadIdx.x % 32;
  const int blocks = p.k / 32;
  const int groups = ceil_div(p.n, ROWS_PER_FLAG);
  const int batch = p.batches == 1 ? 0 : group / groups;
  const int first_row = (group - batch * groups) * ROWS_PER_FLAG;
  const int unclamped_row = first_row + lane / LANES_PER_ROW;
  const int row = min(unclamped_row, p.n - 1);
  const u8* scales = scale_row(w, w.scale_layout, batch, row);
  if (alignment == 16 && lane % LANES_PER_ROW * 128 < blocks) prefetch_to_l2(scales + lane % LANES_PER_ROW * 128);
  pdl_wait();

  // 2. Find the range of each row's scale bytes, with the widest loads that their layout allows.
  const float global_scale = load_global_scale(w, batch, row);
  ByteRange range = alignment == 16         ? scan_scales<uint4>(w, PLAIN, scales, blocks)
                    : w.scale_layout == AITER ? scan_scales<u8>(w, AITER, scales, blocks)
                    : alignment == 4        ? scan_scales<u32>(w, w.scale_layout, scales, blocks)
                                              : scan_scales<u8>(w, w.scale_layout, scales, blocks);
  UNROLL for (int other = 1; other < LANES_PER_ROW; other *= 2) {
    range.add_halves(__shfl_xor_sync(ALL_LANES, range.low, other), __shfl_xor_sync(ALL_LANES, range.high, other));
  }

  // 3. The first lane of each row stores its row scale and its max scale.
  const RowScale scale = row_scale_of(range.largest(), global_scale);
  const bool is_leader = lane % LANES_PER_ROW == 0 && unclamped_row < p.n;
  if (is_leader) {
    const i64 index = i64(batch) * p.n + row;
    workspace.at<float>(workspace.row_scales[projection])[index] = scale.value;
    workspace.at(workspace.max_scales[projection])[index] = range.largest();
  }

  // 4. Flag the lossy rows. Blocks whose scale is too small are rare, and are mostly zeros, which lose nothing. So the
  // warp reads the codes of just those blocks to find out.
  u32 lossy = __reduce_or_sync(ALL_LANES, u32(is_leader && scale.overflows) << lane / LANES_PER_ROW);
  u32 suspects = __ballot_sync(ALL_LANES, is_leader && range.least() < scale.lowest_safe_byte);
  for (; suspects; suspects &= suspects - 1) {
    const int leader = __ffs(suspects) - 1;
    const int row_in_group = leader / LANES_PER_ROW;
    const u32 byte = __shfl_sync(ALL_LANES, scale.lowest_safe_byte, leader);
    lossy |= u32(has_nonzero_block_below(w, batch, first_row + row_in_group, blocks, byte)) << row_in_group;
  }
  if (lane == 0) workspace.at(workspace.lossy_rows[projection])[group] = lossy;
}
