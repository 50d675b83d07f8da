// gemv, the micro-kernel for small M. It decodes the weights in registers, and never stores them.
//
// Layout. x is packed float32 in step order (see vectors.h), and the weights are read as they are stored. The lanes run
// along K. The eight codes of a lane share a block, so their products are added up first, and the sum is scaled once.
// Several rows of weights are multiplied together, so that they share the loads of x.
//
// Bounds. It is bound by the vector units, or with many threads by the memory.
#pragma once
#include <math.h>

#include "decode.h"
#include "linear.h"

// These are tuned on Zen 4.
#define GEMV_MAX_M (REGISTERS == 32 ? 6 : 4)  // variants.py repeats it.
#define GEMV_NR 4                             // One call takes so many rows of weights.

// Returns whether gemv can take this row of x. Since it scales last, its sums of extreme values could overflow or
// underflow where the true result does not. Such rows go to gemm, which scales first.
INLINE bool suits_gemv(const float* x, i64 columns) {
  Ints extreme = {0};
  for (i64 k = 0; k < columns; k += LANES) {
    const Floats magnitudes = (Floats)magnitude_bits(LOAD(Floats, x + k));
    extreme |= ((magnitudes > 0x1p120f) & (magnitudes < INFINITY)) | ((magnitudes < 0x1p-120f) & (magnitudes > 0));
  }
  return !any(extreme);
}

INLINE Words load_lanes(const void* first, int lanes) {
  return lanes == LANES ? LOAD(Words, first) : load_partial(first, lanes);
}

// Adds one step of `nr` rows of weights times `m` rows of x to acc[row of weights][row of x]. The step starts at
// `byte` of the codes and at `block` of the scales, and fills `lanes` lanes. `nr` and `m` must be constants.
INLINE void gemv_step(int nr, int m, const u8* const codes[], i64 byte, int lanes, const Fp4Chunk chunks[], i64 block,
                      Ints blocks, const float* const x[], Floats acc[][GEMV_MAX_M]) {
  // A multiply-add has to wait for the one before it in its sum. If the sums are few, each is split in two chains.
  const int chains = m == 1 && nr < 4 ? 2 : 1;

  // Load the codes.
  Words loaded[GEMV_NR];
  Floats unscaled[GEMV_NR][GEMV_MAX_M][2];
  UNROLL for (int r = 0; r < nr; r++) loaded[r] = load_lanes(codes[r] + byte, lanes);

  // Decode each of the step's eight vectors, and multiply it by every row of x.
  UNROLL for (int turn = 0; turn < 8; turn++) {
    const int i = turn % 4 * 2 + turn / 4;  // The low nibbles go first, which keeps fewer registers busy.
    UNROLL for (int r = 0; r < nr; r++) {
      const Floats weights = decode_codes(loaded[r], i);
      UNROLL for (int t = 0; t < m; t++) {
        const Floats activations = (Floats)load_lanes(x[t] + i * lanes, lanes);
        Floats* sum = &unscaled[r][t][turn % chains];
        *sum = turn < chains ? weights * activations : multiply_add(weights, activations, *sum);
      }
    }
  }

  // Apply each lane's block scale, and accumulate.
  UNROLL for (int r = 0; r < nr; r++) {
    const Floats scales = lane_scales(chunks[r].scales + block, blocks);
    UNROLL for (int t = 0; t < m; t++) {
      const Floats* sums = unscaled[r][t];
      acc[r][t] = multiply_add(chains == 2 ? sums[0] + sums[1] : sums[0], scales, acc[r][t]);
    }
  }
}

// Takes `nr` rows of weights through a whole chunk, with the accumulators in registers.
INLINE void gemv_rows(int nr, int m, const Operand* w, const Fp4Chunk chunks[], int columns, const float* first_x,
                      i64 pitch, Floats* tile_acc) {
  const Ints blocks = lane_blocks(w->kind);
  const i64 blocks_per_step = STEP >> block_shift(w->kind);
  Floats acc[GEMV_NR][GEMV_MAX_M] = {0};
  const u8* codes[GEMV_NR];
  const float* x[GEMV_MAX_M];
  UNROLL for (int r = 0; r < nr; r++) codes[r] = chunks[r].codes;
  UNROLL for (int t = 0; t < m; t++) x[t] = first_x + t * pitch;

  // The main loop takes the whole steps.
  i64 byte = 0;
  i64 block = 0;
  while (byte < columns / STEP * sizeof(Words)) {
    UNROLL for (int r = 0; r < nr; r++) prefetch(codes[r] + byte, w->values.row);
    gemv_step(nr, m, codes, byte, LANES, chunks, block, blocks, x, acc);
    UNROLL for (int t = 0; t < m; t++) {
      x[t] += STEP;
      // This pins the pointer in a register. Without it, GCC keeps a spilled offset for every load.
      __asm__("" : "+r"(x[t]));
    }
    byte += sizeof(Words);
    block += blocks_per_step;
  }

  // Take the row's last step if it is short, and add the accumulators to the tile's.
  if (columns % STEP) gemv_step(nr, m, codes, byte, (u32)columns % STEP / 8, chunks, block, blocks, x, acc);
  UNROLL for (int r = 0; r < nr; r++) {
    UNROLL for (int t = 0; t < m; t++) tile_acc[t * BLOCK_N + r] += acc[r][t];
  }
}

// Multiplies the chunks of GEMV_NR rows of weights by `m` rows of x, which are `pitch` floats apart. It adds the result
// for row t of x and row r of the weights to tile_acc[t * BLOCK_N + r], a vector whose lanes are yet to be summed.
NOINLINE void gemv(const Operand* w, const Fp4Chunk chunks[], int columns, const float* x, int m, i64 pitch,
                   Floats* tile_acc) {
  // The unrolled loop compiles the code once for each M, as a template would.
  UNROLL for (int constant_m = 1; constant_m <= GEMV_MAX_M; constant_m++) {
    if (m != constant_m) continue;
    const int nr = REGISTERS / (constant_m == 1 ? 8 : 16);  // The registers hold the accumulators of so many rows.
    for (int r = 0; r < GEMV_NR; r += nr) gemv_rows(nr, constant_m, w, chunks + r, columns, x, pitch, tile_acc + r);
  }
}
