// The K-interleaved order of activations, and the pass that writes it.
//
// The cheapest decoding gives wgmma each chunk's 64 weight columns in a mixed order (weight_decoder.cuh). A dot product
// ignores the order of K, so it is enough to put the columns of x in the same order:
//
//     column    16 t + 8 w + 4 e + i      Lane t decodes it, from its word w, as element e of pair i.
//     position  16 i + 8 w + 2 t + e      Instruction i of the chunk expects it there.
//
// Rows are padded with zeros to a multiple of 64 columns.
#pragma once
#include "common/activations.cuh"
#include "common/pdl.cuh"

DEVICE int interleaved_position(int column) {
  return (column & ~0x37) | (column & 3) << 4 | (column >> 3 & 6) | (column >> 2 & 1);
}

// Returns a view of x whose element [0, 0, 0] is the given one. The view is valid only for the 8 values from there.
template <XSource FROM>
DEVICE Operand view_from(const Operand& x, i64 batch, i64 token, i64 k) {
  Operand view = x;
  if constexpr (FROM == EXPAND_FP4) {
    view.values.data = code_row(x, x.code_layout, batch, token) + code_column(x.code_layout, k >> 1) * x.values.column;
    view.scales.data = scale_address(x, batch, token, x.kind == NVFP4 ? k >> 4 : k >> 5);
    view.scale_layout = PLAIN;
    view.code_layout = PLAIN;
  } else {
    view.values.data = x.values.at(batch, token, k);
  }
  return view;
}

// This is the whole body of a kernel. `extent` is [batches, M, padded K / 8], with one thread for each position.
template <XSource FROM>
DEVICE void interleave_x(const Operand& x, u8* out, const Extent& extent, int k) {
  pdl_launch_dependents();

  // 1. Compute the addresses. Quantizing needs whole warps, so threads past the end or in the padding stay, and repeat
  // another thread's loads.
  const i64 index = thread_in_grid();
  const auto [batch, token, column] = extent.position(min(index, extent.size() - 1));
  const bool is_padding = 8 * column >= k;
  const Operand source = view_from<FROM>(x, batch, token, is_padding ? 0 : 8 * column);
  u32* const to = reinterpret_cast<u32*>(out) + index / 8 * 32 + index % 2 * 4 + index % 8 / 2;
  pdl_wait_after(source.values.data, source.scales.data, to);

  // 2. Load and convert 8 values.
  uint4 pairs[1];
  load_and_convert<FROM, FROM == COPY_FLOAT16 ? FLOAT16 : BFLOAT16>(source, 0, 0, 0, pairs);

  // 3. Store one pair for each of the chunk's four instructions.
  if (index >= extent.size()) return;
  UNROLL for (int i = 0; i < 4; i++) to[8 * i] = is_padding ? 0 : word(pairs[0], i);
}
