// Quantizes a float tensor in one pass, writing scales straight into their layout, padding included.
// A thread owns one block. Bound by memory.
//
// Parameters: KIND (of x), FORMAT.
#include "encode.cuh"
#include "global_scale.cuh"
#include "operand.cuh"

struct Quantization {
  Operand x, q;
  Strided partial_maxima;  // if given, q's global scale is computed from them and written, instead of read
  Extent padded;           // of q's scales
  i64 rows, blocks;        // without the padding
  int partial_count;
  u32 rule_carry, padding_byte;
};

template <Kind TO>
DEVICE auto quantize_block(const float (&values)[block_size(TO)], float global_scale, u32 rule_carry) {
  if constexpr (TO == NVFP4) return quantize_nvfp4(values, global_scale);
  else return quantize_mxfp4(values, rule_carry);
}

extern "C" __global__ void __launch_bounds__(256) fp4kit_quantize(const __grid_constant__ Quantization p) {
  let_next_kernel_start();
  const i64 index = thread_in_grid();
  const auto [batch, row, column] = p.padded.position(index);
  wait_for_previous_kernel();

  const bool automatic = FORMAT == NVFP4 && p.partial_maxima.data;
  float global_scale = 1.f;
  if (automatic) {
    global_scale = automatic_global_scale(reinterpret_cast<const float*>(p.partial_maxima.data), p.partial_count);
    if (index == 0) *reinterpret_cast<float*>(p.q.global_scale.data) = global_scale;
  }
  if (index >= p.padded.size()) return;

  u32 scale = p.padding_byte;
  if (row < p.rows && column < p.blocks) {
    constexpr int SIZE = block_size(FORMAT);
    if (FORMAT == NVFP4 && !automatic) global_scale = load_global_scale(p.q, batch, row);
    float values[SIZE];
    load_values(p.x, KIND, batch, row, SIZE * column, values);
    const Quantized<SIZE> block = quantize_block<FORMAT>(values, global_scale, p.rule_carry);
    reinterpret_cast<Codes<SIZE>*>(p.q.values.at(batch, row))[column] = block.codes;
    scale = block.scale;
  }
  *scale_address(p.q, batch, row, column) = scale;
}
