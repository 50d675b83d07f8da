// Writes tokens to a dense 16-bit buffer, in the order of gemm.cu's PERMUTED decoding. At few tokens it is bound
// by the latency of one thread's instructions, so a thread takes only 8 values, and finds them before its wait.
//
// Layout. Rows are padded with zeros to a multiple of 64 columns. Within each 64, column 16 t + 8 w + 4 e + i goes
// to place 16 i + 8 w + 2 t + e.
#pragma once
#include "tokens.cuh"

// A view whose element [0, 0, 0] is the given one. It is good for 8 values from there.
template <TokenSource FROM>
DEVICE Operand from_element(const Operand& x, i64 batch, i64 token, i64 k) {
  Operand view = x;
  if constexpr (FROM == EXPAND_FP4) {
    view.values.data = code_row(x, x.code_layout, batch, token) + code_column(x.code_layout, k >> 1) * x.values.column;
    view.scales.data = scale_address(x, batch, token, x.kind == NVFP4 ? k >> 4 : k >> 5);
    view.code_layout = view.scale_layout = PLAIN;
  } else {
    view.values.data = x.values.at(batch, token, k);
  }
  return view;
}

// The whole of a kernel. `extent` is [batches, tokens, padded K / 8].
template <TokenSource FROM>
DEVICE void stage_permuted(const Operand& x, u8* out, const Extent& extent, int k) {
  let_next_kernel_start();
  const i64 index = thread_in_grid();
  // Quantizing needs whole warps, so threads past the end or in the padding repeat another's loads.
  const auto [batch, token, column] = extent.position(min(index, extent.size() - 1));
  const bool padding = 8 * column >= k;
  const Operand own = from_element<FROM>(x, batch, token, padding ? 0 : 8 * column);
  u32* const to = reinterpret_cast<u32*>(out) + index / 8 * 32 + index % 2 * 4 + index % 8 / 2;
  wait_for_previous_kernel_after(own.values.data, own.scales.data, to);

  uint4 values[1];
  stage_values<FROM, FROM == COPY_FLOAT16 ? FLOAT16 : BFLOAT16>(own, 0, 0, 0, values);
  if (index >= extent.size()) return;
  UNROLL for (int i = 0; i < 4; i++) to[8 * i] = padding ? 0 : word(values[0], i);
}
