// Vectors of LANES 32-bit lanes, written with the vector extensions of GCC and Clang. The few operations that each
// instruction set spells in its own way are in isa/.
//
// Two terms appear in all the kernels. A "step" is one vector of FP4 codes as they are stored, so it covers
// STEP = 8 * LANES columns, and lane j holds columns 8j to 8j + 7. It decodes into eight vectors of floats, in
// "step order": lane j of vector i is column 8j + i. With four lanes, the columns lie like this:
//
//                lane 0   lane 1   lane 2   lane 3
//   codes        0..7     8..15    16..23   24..31
//   vector 0     0        8        16       24
//   vector 1     1        9        17       25
//   ...
//   vector 7     7        15       23       31
//
// Decoding thus never crosses a lane, and all the columns of a lane share one block scale. A row's last step may fill
// fewer lanes. In memory, each of its eight vectors is then only that long.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline, unused))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef int64_t i64;

// EACH_LANE(f) expands to f(0), f(1), ..., f(LANES - 1).
#define FOUR_LANES(f, first) f(first), f(first + 1), f(first + 2), f(first + 3)
#if defined(AVX512)
#define LANES 16
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#elif defined(AVX2)
#define LANES 8
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define LANES 4
#define EACH_LANE(f) FOUR_LANES(f, 0)
#endif
#define STEP (8 * LANES)

// Each of these types has LANES elements. A comparison gives Ints, with -1 for true and 0 for false.
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef double Doubles __attribute__((vector_size(8 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef u32 Words __attribute__((vector_size(4 * LANES)));
typedef u16 Halves __attribute__((vector_size(2 * LANES)));
typedef u8 Bytes __attribute__((vector_size(LANES)));

// CONVERT converts each element's value, whereas a cast between vector types keeps the bits.
#define CONVERT(Type, vector) __builtin_convertvector(vector, Type)

// LOAD and STORE work at any alignment.
#define LOAD(Type, address)                    \
  ({                                           \
    Type loaded_;                              \
    memcpy(&loaded_, address, sizeof loaded_); \
    loaded_;                                   \
  })
#define STORE(address, value)                  \
  ({                                           \
    __auto_type stored_ = (value);             \
    memcpy(address, &stored_, sizeof stored_); \
  })

// Lane j of the result is lane f(j) of the concatenation of `a` and `b`.
#ifdef __clang__
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (Ints){EACH_LANE(f)})
#endif

#define SIGN_BIT 0x80000000u
#define INFINITY_BITS 0x7F800000
#define NAN_BITS 0x7FC00000

// This subtracts zeros, because adding them would turn -0 into +0.
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Ints splat_int(int32_t value) { return value + (Ints){0}; }
INLINE Ints blend(Ints mask, Ints if_true, Ints if_false) { return (mask & if_true) | (~mask & if_false); }
INLINE bool any(Ints mask) { return memcmp(&mask, &(Ints){0}, sizeof mask) != 0; }

// Returns integers that sort like the magnitudes of `values`, with NaN above infinity.
INLINE Ints magnitude_bits(Floats values) { return (Ints)((Words)values & ~SIGN_BIT); }

// Each file in isa/ defines the following:
//   REGISTERS                       is the number of vector registers.
//   multiply_add(a, b, c)           returns a * b + c.
//   max_ints(a, b), min_ints(a, b)  return the larger and the smaller element of each lane.
//   decode_codes(codes, i)          returns vector i of a step's E2M1 values. The compiler shares work among the eight.
//   load_partial(address, count)    loads fewer than LANES words, fills the rest with zeros, and reads no further.
//   lane_scales(scales, blocks)     returns scales[blocks[j]] in lane j. Every index is below LANES / 2.
//   widen_signed(bytes)             extends Bytes to Halves with their signs.
//   widen_unsigned(bytes)           extends Bytes to Ints with zeros.
//   widen_halves(halves)            extends Halves to Words with zeros.
//   from_float16, to_float16        convert between Floats and float16 bits, rounding to nearest even.
#if defined(AVX512)
#include "isa/avx512.h"
#elif defined(AVX2)
#include "isa/avx2.h"
#elif defined(NEON)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

// These are patterns for SHUFFLE and EACH_LANE.
#define LANE_ITSELF(j) (j)
#define EVEN_LANE(j) (2 * (j))
#define ODD_LANE(j) (2 * (j) + 1)
#define ZIP_LOW(j) ((j) / 2 + (j) % 2 * LANES)
#define ZIP_HIGH(j) (ZIP_LOW(j) + LANES / 2)

// Transposes STEP consecutive floats into step order. Each round separates the even elements from the odd ones.
INLINE void to_step_order(Floats values[8]) {
  UNROLL for (int round = 0; round < 3; round++) {
    Floats next[8];
    UNROLL for (int i = 0; i < 4; i++) {
      next[i] = SHUFFLE(values[2 * i], values[2 * i + 1], EVEN_LANE);
      next[i + 4] = SHUFFLE(values[2 * i], values[2 * i + 1], ODD_LANE);
    }
    UNROLL for (int i = 0; i < 8; i++) values[i] = next[i];
  }
}

INLINE void from_step_order(Floats values[8]) {
  UNROLL for (int round = 0; round < 3; round++) {
    Floats next[8];
    UNROLL for (int i = 0; i < 4; i++) {
      next[2 * i] = SHUFFLE(values[i], values[i + 4], ZIP_LOW);
      next[2 * i + 1] = SHUFFLE(values[i], values[i + 4], ZIP_HIGH);
    }
    UNROLL for (int i = 0; i < 8; i++) values[i] = next[i];
  }
}

// Does LANES horizontal sums at once: lane j of the result is the sum of the lanes of vectors[j].
INLINE Floats horizontal_sums(const Floats vectors[LANES]) {
  Floats sums[LANES];
  UNROLL for (int i = 0; i < LANES; i++) sums[i] = vectors[i];
  UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++) {
    UNROLL for (int i = 0; i < LANES >> round; i++) {
      sums[i] = SHUFFLE(sums[2 * i], sums[2 * i + 1], EVEN_LANE) + SHUFFLE(sums[2 * i], sums[2 * i + 1], ODD_LANE);
    }
  }
  return sums[0];
}

INLINE i64 ceil_div(i64 dividend, i64 divisor) { return (dividend + divisor - 1) / divisor; }
