// Divides a tensor into the tasks of quantize and dequantize. Each task is a chunk: up to BLOCK_K columns of one row.
#pragma once
#include "decode.h"

typedef struct {
  i64 batch;
  i64 row;
  i64 first_k;
  int columns;
} Chunk;

INLINE i64 chunk_count(const Extent* extent) {
  return extent->batches * extent->rows * ceil_div(extent->columns, BLOCK_K);
}

INLINE Chunk chunk_at(const Extent* extent, i64 index) {
  const i64 per_row = ceil_div(extent->columns, BLOCK_K);
  const i64 batch_and_row = index / per_row;
  const i64 first_k = index % per_row * BLOCK_K;
  return (Chunk){
      .batch = batch_and_row / extent->rows,
      .row = batch_and_row % extent->rows,
      .first_k = first_k,
      .columns = MIN(extent->columns - first_k, BLOCK_K),
  };
}
