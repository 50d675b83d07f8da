// Quantizes a float tensor in one pass. It writes the scales straight into their layout, padding included.
//
// Each thread quantizes one block in each of ROWS consecutive rows. Computing a thread's addresses takes as many
// instructions as encoding 16 values. With enough rows to share that cost, the kernel is bound by memory.
//
// Parameters:
//   KIND           The type of x.
//   FORMAT         NVFP4 or MXFP4.
//   ROWS           1, 2 or 4.
//   LEAST_SQUARES  1 for the rule "mse". Its search is bound by instructions, so it takes only one row.
#include "common/operand.cuh"
#include "common/pdl.cuh"
#include "quantize/encode.cuh"
#include "quantize/global_scale.cuh"
#include "quantize/least_squares.cuh"

constexpr int BLOCK = block_size(FORMAT);
using Block = Floats<KIND, BLOCK>;

// Mirrors structs.Quantization.
struct Quantization {
  Operand x, q;
  Strided partial_maxima;  // If these are given, the kernel computes q's global scale and writes it.
  Extent groups;           // This is the shape of q's padded scales, with ROWS rows counted as one.
  i64 padded_rows;
  i64 rows, blocks;  // These two leave out the padding.
  int partial_count;
  u32 rule_carry;
  u32 padding_byte;
};

template <Kind TO>
DEVICE Quantized<block_size(TO)> quantize_block(const Floats<KIND, block_size(TO)>& block, float global_scale,
                                                u32 rule_carry) {
  float values[block_size(TO)];
  block.widen(values);
  const float amax = block.amax();
  const u32 scale = TO == NVFP4 ? nvfp4_scale(amax, global_scale) : mxfp4_scale(amax, rule_carry);
  if (scale == (TO == NVFP4 ? 0x7F : 0xFF)) return {{}, scale};
  if constexpr (LEAST_SQUARES) {
    return least_squares<TO>(values, amax, scale, global_scale);
  } else if constexpr (TO == NVFP4) {
    return {nvfp4_codes(values, amax, scale, global_scale), scale};
  } else {
    return {mxfp4_codes(values, scale), scale};
  }
}

extern "C" __global__ void __launch_bounds__(256) fp4kit_quantize(const __grid_constant__ Quantization p) {
  // 1. Find this thread's blocks while the previous kernel still runs.
  pdl_launch_dependents();
  const i64 index = thread_in_grid();
  const auto [batch, group, column] = p.groups.position(index);
  const i64 row = ROWS * group;
  const int real_rows = column < p.blocks ? max(min(p.rows - row, i64(ROWS)), 0ll) : 0;
  const int padded_rows = min(p.padded_rows - row, i64(ROWS));
  pdl_wait();

  // 2. Reduce the partial maxima to the global scale. This needs whole warps, so spare threads leave only afterwards.
  const bool automatic = FORMAT == NVFP4 && p.partial_maxima.data;
  float global_scale = 1.f;
  if (automatic) {
    global_scale = automatic_global_scale(reinterpret_cast<const float*>(p.partial_maxima.data), p.partial_count);
    if (index == 0) *reinterpret_cast<float*>(p.q.global_scale.data) = global_scale;
  }
  if (index >= p.groups.size()) return;

  // 3. Start the loads of all rows, so that they are in flight together.
  Operand x = p.x;
  x.values.data = p.x.values.at(batch, row, BLOCK * column);
  const u8* given = p.q.global_scale.at(batch, row);
  Block blocks[ROWS];
  float global_scales[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    if (r >= real_rows) break;
    load_bits<Block::SIZE>(x, 0, 0, 0, blocks[r].bits);
    global_scales[r] = FORMAT == NVFP4 && !automatic ? *reinterpret_cast<const float*>(given) : global_scale;
    x.values.data += x.values.row;
    given += p.q.global_scale.row;
  }

  // 4. Encode and store each row. In every layout, the scales of an aligned group of four rows are evenly spaced.
  const i64 scale_step = scale_row(p.q, p.q.scale_layout, 0, 1) - p.q.scales.data;
  u8* scale = scale_address(p.q, batch, row, column);
  u8* codes = p.q.values.at(batch, row) + BLOCK / 2 * column;
  UNROLL for (int r = 0; r < ROWS; r++) {
    if (r < real_rows) {
      const Quantized<BLOCK> block = quantize_block<FORMAT>(blocks[r], global_scales[r], p.rule_carry);
      *reinterpret_cast<Codes<BLOCK>*>(codes) = block.codes;
      *scale = block.scale;
    } else if (r < padded_rows) {
      *scale = p.padding_byte;
    }
    scale += scale_step;
    codes += p.q.values.row;
  }
}
