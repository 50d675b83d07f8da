// Loads and stores of bfloat16, float16 and float32, at any stride. None of them reaches past the last element.
#pragma once
#include "operand.h"

INLINE int float_size(Kind kind) { return kind == FLOAT32 ? 4 : 2; }

// Loads LANES contiguous elements.
INLINE Floats load_vector(const u8* first, Kind kind) {
  if (kind == FLOAT32) return LOAD(Floats, first);
  const Halves bits = LOAD(Halves, first);
  return kind == FLOAT16 ? from_float16(bits) : (Floats)(widen_halves(bits) << 16);
}

// Stores LANES contiguous elements, rounded to nearest even.
INLINE void store_vector(u8* first, Kind kind, Floats values) {
  if (kind == FLOAT32) {
    STORE(first, values);
  } else if (kind == FLOAT16) {
    STORE(first, to_float16(values));
  } else {
    // Every NaN is replaced by the usual one, because rounding could carry another into a zero or an infinity.
    const Words bits = (Words)blend(values == values, (Ints)values, splat_int(NAN_BITS));
    STORE(first, CONVERT(Halves, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
  }
}

NOINLINE void copy_elements(u8* to, i64 to_stride, const u8* from, i64 from_stride, int size, int count) {
  for (int i = 0; i < count; i++) {
    // With a constant size, memcpy becomes a single move.
    if (size == 4) {
      memcpy(to, from, 4);
    } else {
      memcpy(to, from, 2);
    }
    to += to_stride;
    from += from_stride;
  }
}

// Loads the first `count` lanes, and leaves zeros in the others. `count` may be negative, or more than LANES.
INLINE Floats load_floats(const u8* first, i64 stride, Kind kind, i64 count) {
  const int size = float_size(kind);
  if (count >= LANES && stride == size) return load_vector(first, kind);
  if (count <= 0) return (Floats){0};
  u8 gathered[sizeof(Floats)] = {0};
  copy_elements(gathered, size, first, stride, size, MIN(count, LANES));
  return load_vector(gathered, kind);
}

// Stores the first `count` lanes. `count` may be negative, or more than LANES.
INLINE void store_floats(u8* first, i64 stride, Kind kind, i64 count, Floats values) {
  const int size = float_size(kind);
  if (count >= LANES && stride == size) {
    store_vector(first, kind, values);
  } else if (count > 0) {
    u8 rounded[sizeof(Floats)];
    store_vector(rounded, kind, values);
    copy_elements(first, stride, rounded, size, size, MIN(count, LANES));
  }
}

// Loads STEP columns of a float tensor in their natural order, with zeros after the first `count`.
INLINE void load_step(const Operand* x, const u8* first, i64 count, Floats values[8]) {
  const i64 stride = x->values.column;
  const Kind kind = x->kind;
  UNROLL for (int i = 0; i < 8; i++) {
    values[i] = load_floats(first + i * LANES * stride, stride, kind, count - i * LANES);
  }
}
