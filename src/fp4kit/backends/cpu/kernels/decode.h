// Reads and decodes FP4 rows, one "chunk" of up to BLOCK_K columns at a time.
//
// `fetch_chunk` hides the layouts from the kernels. It decodes the chunk's scales to floats, and points to its codes.
// Contiguous codes are used where they lie, and any others are first copied together.
#pragma once
#include "floats.h"

// These are tuned on Zen 4.
#define BLOCK_K 4096
#define PREFETCH_ROWS 8

typedef struct {
  const u8* codes;
  _Alignas(Floats) float scales[BLOCK_K / 16 + LANES];  // Zeros follow the last scale, for the rest of its step.
  u8 gathered[BLOCK_K / 2];                             // Scale bytes, and then codes, are copied here if need be.
} Fp4Chunk;

// `bytes` must be sign-extended.
INLINE Floats decode_e4m3(Halves bytes) {
  // Shifted into a float16, a byte reads as its value over 256, except that the exponent's top bit holds a copy of the
  // sign. Adding 0x80 flips that bit only for NaN's magnitude, so the XOR sets it for NaN, and otherwise clears it.
  const Halves bits = bytes << 7;
  return from_float16(bits ^ ((bits + 0x80) & 0x4000)) * 256;
}

INLINE Floats decode_e8m0(Ints bytes) {
  // A byte is a float's exponent, except that 0 means the subnormal 2^-127 and 255 means NaN. The shift makes 255 an
  // infinity, and the multiply-add turns only that into NaN.
  const Floats powers = (Floats)max_ints(bytes << 23, splat_int(1 << 22));
  return multiply_add(powers, (Floats){0}, powers);
}

// Decodes LANES contiguous scale bytes.
INLINE Floats decode_scales(Kind format, const u8* first) {
  const Bytes bytes = LOAD(Bytes, first);
  return format == NVFP4 ? decode_e4m3(widen_signed(bytes)) : decode_e8m0(widen_unsigned(bytes));
}

// Copies `count` code bytes of a row, from byte `first` on.
NOINLINE void gather_codes(u8* to, const Operand* q, i64 batch, i64 row, i64 first, int count) {
  if (q->code_layout == AITER) {
    for (int i = 0; i < count; i += 16) memcpy(to + i, code_address(q, batch, row, first + i), 16);
  } else {
    const u8* from = element(&q->values, batch, row, first);
    const i64 stride = q->values.column;
    for (i64 i = 0; i < count; i++) to[i] = from[i * stride];
  }
}

// Copies `count` scale bytes of a row, from block `first` on. That must be a multiple of 8, where the pattern of every
// layout starts anew. A swizzled layout's padding may be copied too.
NOINLINE void gather_scales(u8* restrict to, const Operand* q, i64 batch, i64 row, i64 first, int count) {
  const u8* from = scale_address(q, batch, row, first);
  if (q->scale_layout == CUBLAS) {
    for (int i = 0; i < count; i += 4) memcpy(to + i, from + 128 * i, 4);
  } else if (q->scale_layout == AITER) {
    for (int i = 0; i < count; i += 8) {
      UNROLL for (int j = 0; j < 8; j++) to[i + j] = from[32 * i + 64 * (j & 3) + 2 * (j >> 2)];
    }
  } else {
    const i64 stride = q->scales.column;
    for (i64 i = 0; i < count; i++) to[i] = from[i * stride];
  }
}

// Prefetches the same column of a later row into L2, which hides the memory's latency. A prefetch past the end of a
// tensor does no harm.
INLINE void prefetch(const u8* address, i64 row_stride) {
  __builtin_prefetch((const void*)((uintptr_t)address + PREFETCH_ROWS * row_stride), 0, 2);
}

// Fills `chunk` with `columns` columns of a row, from `first_k` on, which must be a multiple of 256.
INLINE void fetch_chunk(Fp4Chunk* chunk, const Operand* q, i64 batch, i64 row, i64 first_k, int columns) {
  const Kind format = q->kind;
  const int blocks = columns >> block_shift(format);

  // Find at least one vector of contiguous scale bytes.
  const u8* bytes = chunk->gathered;
  if (q->scale_layout == PLAIN && q->scales.column == 1 && blocks >= LANES) {
    bytes = element(&q->scales, batch, row, first_k >> block_shift(format));
    for (int i = 0; i < blocks; i += 64) prefetch(bytes + i, q->scales.row);
  } else {
    memset(chunk->gathered, 0, LANES);
    gather_scales(chunk->gathered, q, batch, row, first_k >> block_shift(format), blocks);
  }

  // Decode them. The outer loop gives each format an inner loop of its own, in which the format is a constant.
  // The last vector overlaps the one before it, so that nothing past the row is read.
  const int last = blocks < LANES ? 0 : blocks - LANES;
  UNROLL for (Kind constant_format = NVFP4; constant_format <= MXFP4; constant_format++) {
    if (format != constant_format) continue;
    for (int i = 0; i < last; i += LANES) STORE(chunk->scales + i, decode_scales(constant_format, bytes + i));
  }
  STORE(chunk->scales + last, decode_scales(format, bytes + last));
  STORE(chunk->scales + blocks, (Floats){0});

  // Find contiguous codes.
  if (q->code_layout == PLAIN && q->values.column == 1) {
    chunk->codes = element(&q->values, batch, row, first_k / 2);
  } else {
    gather_codes(chunk->gathered, q, batch, row, first_k / 2, columns / 2);
    chunk->codes = chunk->gathered;
  }
}

// Returns, for each lane, the index of its block within a step.
INLINE Ints lane_blocks(Kind format) { return (Ints){EACH_LANE(LANE_ITSELF)} >> (block_shift(format) - 3); }

// Stores a step's eight vectors, `lanes` floats apart. If that is under LANES, each overwrites the end of the last.
INLINE void decode_step(float* to, Words codes, Floats scales, int lanes) {
  UNROLL for (int i = 0; i < 8; i++) STORE(to + i * lanes, decode_codes(codes, i) * scales);
}

// Writes the exact values of a chunk's columns from `first` to `end`, in step order and without the global scale.
// Up to LANES floats after them are overwritten.
INLINE void decode_steps(float* to, const Operand* q, const Fp4Chunk* chunk, int first, int end) {
  const Ints blocks = lane_blocks(q->kind);
  const i64 row_stride = q->values.row;
  const i64 blocks_per_step = STEP >> block_shift(q->kind);
  const u8* codes = chunk->codes + first / 2;
  const float* scales = chunk->scales + (first >> block_shift(q->kind));
  int left = end - first;
  while (left >= STEP) {
    prefetch(codes, row_stride);
    decode_step(to, LOAD(Words, codes), lane_scales(scales, blocks), LANES);
    left -= STEP;
    codes += sizeof(Words);
    scales += blocks_per_step;
    to += STEP;
  }
  if (left) decode_step(to, load_partial(codes, left / 8), lane_scales(scales, blocks), left / 8);
}

// "Packs" any number of columns of an FP4 or float row: it writes them as float32 in step order, without the global
// scale. Up to LANES floats after them are overwritten.
NOINLINE void pack_row(float* to, const Operand* x, i64 batch, i64 row, i64 first_k, i64 columns) {
  if (is_fp4(x->kind)) {
    for (i64 done = 0; done < columns; done += BLOCK_K) {
      Fp4Chunk chunk;
      fetch_chunk(&chunk, x, batch, row, first_k + done, MIN(columns - done, BLOCK_K));
      decode_steps(to + done, x, &chunk, 0, MIN(columns - done, BLOCK_K));
    }
    return;
  }
  for (i64 done = 0; done < columns; done += STEP) {
    Floats values[8];
    load_step(x, element(&x->values, batch, row, first_k + done), columns - done, values);
    to_step_order(values);
    const i64 lanes = MIN(columns - done, STEP) / 8;
    UNROLL for (int i = 0; i < 8; i++) STORE(to + done + i * lanes, values[i]);
  }
}
