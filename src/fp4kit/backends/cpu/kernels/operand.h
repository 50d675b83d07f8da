// How the kernels address tensors as they are stored: with any strides, any alignment and every vendor's layout.
// The structures mirror those of backends/common/abi.py.
#pragma once
#include "vectors.h"

typedef enum { BFLOAT16, FLOAT16, FLOAT32, NVFP4, MXFP4 } Kind;
typedef enum { PLAIN, CUBLAS, AITER } Layout;

// A tensor as [batch, row, column], with its strides in bytes. `data` is null for a tensor that was not given.
typedef struct {
  u8* data;
  i64 batch, row, column;
} Strided;

// A float tensor, which has only `values`, or an FP4 tensor, whose `values` are its codes. In a swizzled layout, the
// row stride is the length of a padded row.
typedef struct {
  Strided values;
  Strided scales;
  Strided global_scale;
  Kind kind;
  Layout code_layout;
  Layout scale_layout;
  int vectorized;  // Only the GPU kernels read this.
} Operand;

typedef struct {
  i64 batches, rows, columns;
} Extent;

INLINE u8* element(const Strided* tensor, i64 batch, i64 row, i64 column) {
  return tensor->data + batch * tensor->batch + row * tensor->row + column * tensor->column;
}

INLINE bool is_fp4(Kind kind) { return kind >= NVFP4; }

// A block is the 16 or 32 columns that share a scale. This is the base-2 logarithm of its size.
INLINE int block_shift(Kind format) { return format == NVFP4 ? 4 : 5; }

// aiter stores codes in tiles of 16 rows by 16 bytes.
INLINE u8* code_address(const Operand* q, i64 batch, i64 row, i64 byte) {
  if (q->code_layout == PLAIN) return element(&q->values, batch, row, byte);
  return element(&q->values, batch, row & ~15, 0) + 16 * (row & 15) + 256 * (byte >> 4) + (byte & 15);
}

// cuBLAS stores scales in tiles of 128 rows by 4 blocks, and aiter in tiles of 32 rows by 8 blocks.
INLINE u8* scale_address(const Operand* q, i64 batch, i64 row, i64 block) {
  if (q->scale_layout == PLAIN) return element(&q->scales, batch, row, block);
  if (q->scale_layout == CUBLAS) {
    return element(&q->scales, batch, row & ~127, 0) + 16 * (row & 31) + 4 * (row >> 5 & 3) + 512 * (block >> 2) +
           (block & 3);
  }
  return element(&q->scales, batch, row & ~31, 0) + 4 * (row & 15) + (row >> 4 & 1) + 256 * (block >> 3) +
         64 * (block & 3) + 2 * (block >> 2 & 1);
}

INLINE float global_scale(const Operand* q, i64 batch, i64 row) {
  return q->global_scale.data ? LOAD(float, element(&q->global_scale, batch, row, 0)) : 1;
}
