// Addresses tensors as they are stored: with any strides, at any alignment, and in every vendor's layout.
// The structures mirror those of abi.py.
#pragma once
#include "common/decode.cuh"

// A tensor seen as [batch, row, column], with strides in bytes. `data` is null for a tensor that was not given.
struct Strided {
  u8* data;
  i64 batch, row, column;

  DEVICE u8* at(i64 b, i64 r, i64 c = 0) const { return data + b * batch + r * row + c * column; }
};

// An FP4 tensor, or a float tensor, which has only `values`. In a swizzled layout, the row stride is the length of a
// padded row.
struct Operand {
  Strided values, scales, global_scale;
  Kind kind;
  Layout code_layout, scale_layout;
  int vectorized;  // whether rows of `values` are contiguous and start on 16 bytes (floats) or 4 bytes (codes)
};

// Besides the row-major layout, PLAIN, there are two vendors' swizzles. Each cuts a padded matrix into tiles, stores
// the tiles row-major, and reorders the index within a tile, written here from its slowest part to its fastest:
//
//   CUBLAS scales  NVIDIA's cuBLAS and CUTLASS  128 rows x 4 scales  [row % 32][row / 32][scale]
//   AITER scales   AMD's aiter library           32 rows x 8 scales  [scale % 4][row % 16][scale / 4][row / 16]
//   AITER codes    AMD's aiter library           16 rows x 16 bytes  [row][byte]
//
// In every layout, an entry's offset is a function of its row plus a function of its column. A swizzled layout mixes
// the rows of a group of 16, 32 or 128, and each group starts where its first row would start in the plain layout.
template <typename Index>
struct RowPlace {
  Index group_start;  // the first row of the group
  Index offset;       // the bytes from there to this row's first entry
};

template <typename Index>
DEVICE RowPlace<Index> code_row_place(Layout layout, Index row) {
  if (layout == PLAIN) return {row, 0};
  return {row & ~15, 16 * (row & 15)};
}

template <typename Index>
DEVICE RowPlace<Index> scale_row_place(Layout layout, Index row) {
  if (layout == PLAIN) return {row, 0};
  if (layout == CUBLAS) return {row & ~127, 16 * (row & 31) + 4 * (row >> 5 & 3)};
  return {row & ~31, 4 * (row & 15) + (row >> 4 & 1)};
}

// These two return the part of an offset that depends on the column.
template <typename Index>
DEVICE Index code_column(Layout layout, Index byte) {
  return layout == PLAIN ? byte : 256 * (byte >> 4) + (byte & 15);
}

template <typename Index>
DEVICE Index scale_column(Layout layout, Index block) {
  if (layout == PLAIN) return block;
  if (layout == CUBLAS) return 512 * (block >> 2) + (block & 3);
  return 256 * (block >> 3) + 64 * (block & 3) + 2 * (block >> 2 & 1);
}

// "Odd rows" have an odd number of NVFP4 blocks, so their codes start on only 8 bytes and their scales on any byte.
// Every kernel that takes NVFP4 scales at any byte therefore takes such codes too. variants.py repeats this rule.
__device__ constexpr bool has_odd_rows(Kind format, Layout code_layout, int scale_alignment) {
  return format == NVFP4 && code_layout == PLAIN && scale_alignment == 1;
}

DEVICE u8* code_row(const Operand& q, Layout layout, i64 batch, i64 row) {
  const auto place = code_row_place(layout, row);
  return q.values.at(batch, place.group_start) + place.offset;
}

DEVICE u8* scale_row(const Operand& q, Layout layout, i64 batch, i64 row) {
  const auto place = scale_row_place(layout, row);
  return q.scales.at(batch, place.group_start) + place.offset;
}

DEVICE u8* scale_address(const Operand& q, i64 batch, i64 row, i64 block) {
  return scale_row(q, q.scale_layout, batch, row) + scale_column(q.scale_layout, block) * q.scales.column;
}

// One batch entry of a tensor whose rows are contiguous and less than 2^32 bytes apart. Inner loops use it, because it
// needs far less 64-bit arithmetic than `Strided`.
struct Matrix {
  const u8* data;
  u32 pitch;

  Matrix() = default;
  DEVICE Matrix(const Strided& tensor, u32 batch) : data(tensor.at(batch, 0)), pitch(tensor.row) {}

  DEVICE const u8* at(RowPlace<u32> row, u32 column) const {
    // The multiply-add is written in 32-bit halves. Given a 64-bit one, the assembler adds the base again for each row.
    const u8* address;
    asm("{ .reg .u32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.u32 low, %1, %2, low;"
        "  madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
        : "=l"(address) : "r"(row.group_start), "r"(pitch), "l"(data + (column + row.offset)));
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

// Loads the block scale of element k.
DEVICE float load_scale(const Operand& q, i64 batch, i64 row, i64 k) {
  return scale_value(q.kind, *scale_address(q, batch, row, q.kind == NVFP4 ? k >> 4 : k >> 5));
}

DEVICE float load_global_scale(const Operand& q, i64 batch, i64 row) {
  return q.global_scale.data ? *reinterpret_cast<const float*>(q.global_scale.at(batch, row)) : 1.f;
}

// Loads the codes of elements k to k + 8 * WORDS, which must not cross a multiple of 32.
template <int WORDS>
DEVICE void load_codes(const Operand& q, i64 batch, i64 row, i64 k, u32 (&codes)[WORDS]) {
  const u8* from = code_row(q, q.code_layout, batch, row) + code_column(q.code_layout, k >> 1) * q.values.column;
  if (q.vectorized) {
    UNROLL for (int w = 0; w < WORDS; w++) codes[w] = reinterpret_cast<const u32*>(from)[w];
  } else {
    UNROLL for (int w = 0; w < WORDS; w++) {
      codes[w] = 0;
      UNROLL for (int i = 0; i < 4; i++) {
        codes[w] |= u32(*from) << (8 * i);
        from += q.values.column;
      }
    }
  }
}

// Loads the bits of a float tensor's elements, from k on. Each element has SIZE bytes.
template <int SIZE, int WORDS>
DEVICE void load_bits(const Operand& x, i64 batch, i64 row, i64 k, u32 (&bits)[WORDS]) {
  const u8* from = x.values.at(batch, row, k);
  if (x.vectorized) {
    UNROLL for (int w = 0; w < WORDS; w++) bits[w] = word(reinterpret_cast<const uint4*>(from)[w / 4], w % 4);
  } else {
    const i64 stride = x.values.column;
    UNROLL for (int w = 0; w < WORDS; w++) {
      if constexpr (SIZE == 4) {
        bits[w] = *reinterpret_cast<const u32*>(from);
      } else {
        bits[w] = *reinterpret_cast<const u16*>(from) | u32(*reinterpret_cast<const u16*>(from + stride)) << 16;
      }
      from += 4 / SIZE * stride;
    }
  }
}

// Loads elements k to k + COUNT as float32, without the global scale. For FP4 they must lie within one block.
// `kind` equals x.kind, and is a separate argument so that a caller can pass a constant.
template <int COUNT>
DEVICE void load_values(const Operand& x, Kind kind, i64 batch, i64 row, i64 k, float (&values)[COUNT]) {
  if (is_fp4(kind)) {
    u32 codes[COUNT / 8];
    load_codes(x, batch, row, k, codes);
    const float scale = load_scale(x, batch, row, k);
    UNROLL for (int i = 0; i < COUNT; i++) values[i] = __fmul_rn(code_value(codes[i / 8], i % 8), scale);
  } else if (kind == FLOAT32) {
    u32 bits[COUNT];
    load_bits<4>(x, batch, row, k, bits);
    UNROLL for (int i = 0; i < COUNT; i++) values[i] = __uint_as_float(bits[i]);
  } else {
    u32 pairs[COUNT / 2];
    load_bits<2>(x, batch, row, k, pairs);
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
      const float2 pair = widen_pair(kind, pairs[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

DEVICE void store_float(const Kind& kind, u8* address, float value) {
  if (kind == FLOAT32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<u16*>(address) = round_to_pair(kind, value, 0.f);
  }
}

// The index space of an elementwise kernel. Each thread takes one position, and columns vary fastest.
struct Extent {
  i64 batches, rows, columns;

  struct Position {
    i64 batch, row, column;
  };

  DEVICE i64 size() const { return batches * rows * columns; }

  DEVICE Position position(u64 index) const {
    const u64 flat_row = index / u64(columns);
    const u64 batch = batches == 1 ? 0 : flat_row / u64(rows);
    return {i64(batch), i64(flat_row - batch * rows), i64(index - flat_row * columns)};
  }
};

DEVICE i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
