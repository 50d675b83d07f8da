// Turns a stage's codes into wgmma's operand A, one chunk at a time. The decoded weights never leave the registers.
//
// For each instruction, wgmma wants four registers from lane (g, t). In 16 bits they are columns 2t and 2t + 1 of rows
// g and g + 8, and then columns 2t + 8 and 2t + 9 of the same rows. There are three decoders. Each has a `load`, which
// reads the stage, and a `decode`, which does not, so that the main loop can issue wgmma between the two.
#pragma once
#include "common/scale_window.cuh"
#include "fp8/tables.cuh"
#include "gemm/pipeline.cuh"

// Mirrors config.Decoding.
enum Decoding : int { IN_ORDER, INTERLEAVED, TO_FP8 };

// A lane's part of operand A for one chunk, as [instruction][2 * (0 or 1 for the columns) + half].
using WeightFragments = u32[CHUNK_WGMMAS][4];
constexpr Kind WEIGHT_KIND = !IN_FP8 ? KIND : FORMAT == NVFP4 ? E4M3 : E5M2;

// Without this, the compiler could sink decoding instructions in between a chunk's wgmma instructions.
DEVICE void pin(WeightFragments& fragments) {
  UNROLL for (int i = 0; i < 4 * CHUNK_WGMMAS; i++) pin(fragments[i / 4][i % 4]);
}

// Where a lane finds its two rows in any stage. `column` is the first one that the lane reads within a chunk.
struct LaneOffsets {
  u32 codes[2];  // for each half
  u32 multipliers;

  DEVICE LaneOffsets(u32 column) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int smem_row = consumer_smem_row(threadIdx.x, half);
      codes[half] = materialize((code_row_offset(smem_row) ^ code_k32_bits(column / 32)) + column % 32 / 2);
    }
    const u32 byte_in_word = FORMAT == NVFP4 ? column % 32 / 8 : 0;
    // Both offsets count from the stage's codes, so that no load needs an addition of its own.
    const u32 first_word = multiplier_offset(consumer_smem_row(threadIdx.x, 0), column / 32);
    multipliers = materialize(MULTIPLIERS_OFFSET - CODES_OFFSET + first_word + byte_in_word);
  }

  DEVICE u32 codes_at(const Stage& stage, int half, int k32) const {
    // Half 1 is addressed from half 0's register where it can be, so that the two share their XORs. The two rows are
    // `distance` bytes apart, but the swizzle may also flip bit 4 of the offset in one of them, which is `swap`. With
    // rows of 128 bytes, for example, unit 0 of rows 0 and 1 lies at offsets 0 and 128 + 16. Then half 1 of unit u is
    // half 0 of unit u ^ 1, plus 128. That saves an XOR only for IN_ORDER, whose lanes read both those units anyway.
    const u32 distance = code_row_offset(consumer_smem_row(0, 1));
    const u32 swap = CODE_LAYOUT == PLAIN ? distance % CODE_ROW_BYTES : 0;
    const bool from_first_half = half == 1 && (DECODING == IN_ORDER || swap == 0);
    const u32 bits = code_k32_bits(k32);
    const u32 offset = from_first_half ? (codes[0] ^ (bits ^ swap)) + (distance - swap) : codes[half] ^ bits;
    return stage.address() + CODES_OFFSET + offset;
  }

  DEVICE u32 multipliers_at(const Stage& stage, int half, int k32) const {
    return stage.address() + CODES_OFFSET + multipliers + multiplier_offset(consumer_smem_row(0, half), k32);
  }
};

// Applies MXFP4's second multiplication (common/scale_window.cuh). Nonzero blocks of real weights never need it, so it
// runs only for stages that the scale producer has flagged.
class Excess {
 public:
  DEVICE void load(const Stage& stage, int chunk) {
    if (FORMAT == MXFP4 && chunk == 0) flag = load_shared_4(stage.excess_flag());
  }

  // `multiplier_of(instruction, half)` returns the word whose high half is the excess.
  template <typename MultiplierOf>
  DEVICE void apply(WeightFragments& fragments, MultiplierOf multiplier_of) const {
    if (FORMAT == MXFP4 && __builtin_expect(flag, 0)) {
      UNROLL for (int i = 0; i < 16; i++) {
        u32& fragment = fragments[i / 4][i % 4];
        fragment = apply_excess<KIND>(fragment, multiplier_of(i / 4, i % 2));
        // Without the pin, the compiler would be free to move the multiplication out of this rare branch.
        pin(fragment);
      }
    }
  }

 private:
  u32 flag;
};

template <Decoding>
struct WeightDecoder;

// This decoder takes x as it is stored. The two adjacent columns that wgmma wants in one register are the two codes of
// one byte, so lane t picks byte t of every word. It takes 20 instructions for each wgmma.
template <>
struct WeightDecoder<IN_ORDER> {
  const LaneOffsets offsets{0};
  const u32 selector = materialize(in_order_selector<KIND>(threadIdx.x % 4));
  uint4 codes[2][2];     // [half][32 columns]
  uint2 multipliers[2];  // [half]
  Excess excess;

  DEVICE void load(const Stage& stage, int chunk) {
    excess.load(stage, chunk);
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 2; i++) codes[half][i] = load_shared_16(offsets.codes_at(stage, half, 2 * chunk + i));
      multipliers[half] = load_shared_8(offsets.multipliers_at(stage, half, 2 * chunk));
    }
  }

  DEVICE void decode(WeightFragments& fragments, int) const {
    const auto multiplier_of = [&](int instruction, int half) {
      return instruction < 2 ? multipliers[half].x : multipliers[half].y;
    };
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const uint4& words = codes[half][i / 2];
        const uint2 raw = raw_pairs_in_order<KIND>(word(words, i % 2 * 2), word(words, i % 2 * 2 + 1), selector);
        const int block_in_word = FORMAT == NVFP4 ? i % 2 : 0;
        fragments[i][half] = multiply_broadcast<KIND>(raw.x, multiplier_of(i, half), block_in_word);
        fragments[i][2 + half] = multiply_broadcast<KIND>(raw.y, multiplier_of(i, half), block_in_word);
      }
    }
    excess.apply(fragments, multiplier_of);
  }
};

// This decoder needs x reordered along K (interleave_x.cuh). Lane t then takes 16 consecutive columns, which share one
// multiplier, and uses every code that it loads. It takes 15 instructions for each wgmma.
template <>
struct WeightDecoder<INTERLEAVED> {
  const LaneOffsets offsets{threadIdx.x % 4 * 16};
  uint2 codes[2];      // [half]
  u32 multipliers[2];  // [half]
  Excess excess;

  DEVICE void load(const Stage& stage, int chunk) {
    excess.load(stage, chunk);
    UNROLL for (int half = 0; half < 2; half++) {
      codes[half] = load_shared_8(offsets.codes_at(stage, half, 2 * chunk));
      const u32 address = offsets.multipliers_at(stage, half, 2 * chunk);
      multipliers[half] = FORMAT == NVFP4 ? load_shared_2(address) : load_shared_4(address);
    }
  }

  DEVICE void decode(WeightFragments& fragments, int) const {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int w = 0; w < 2; w++) {
        u32 raw[4];
        raw_pairs_interleaved<KIND>(w ? codes[half].y : codes[half].x, raw);
        UNROLL for (int i = 0; i < 4; i++) {
          fragments[i][2 * w + half] = multiply_broadcast<KIND>(raw[i], multipliers[half], 0);
        }
      }
    }
    excess.apply(fragments, [&](int, int half) { return multipliers[half]; });
  }
};

// This decoder needs x as fp8/convert_x.cuh leaves it. Lane t takes 32 consecutive columns of every 128, one word of
// codes for each wgmma, and looks them up in their block's table (fp8/tables.cuh). A chunk has all four words, or only
// two where registers are scarce. It takes 18 instructions for each wgmma, which has twice the columns.
template <>
struct WeightDecoder<TO_FP8> {
  const LaneOffsets offsets{threadIdx.x % 4 * 32};
  uint4 codes[2];      // [half]
  u32 multipliers[2];  // [half]

  // The consumers call this together, before the CTA first synchronizes.
  static DEVICE void fill_tables() {
    if (FORMAT == NVFP4) fill_nvfp4_tables(reinterpret_cast<uint2*>(shared + TABLES_OFFSET), CONSUMER_THREADS);
  }

  static DEVICE int first_word(int chunk) { return chunk * CHUNK_WGMMAS % 4; }

  DEVICE void load(const Stage& stage, int chunk) {
    if (first_word(chunk) > 0) return;
    UNROLL for (int half = 0; half < 2; half++) {
      multipliers[half] = load_shared_4(offsets.multipliers_at(stage, half, chunk * CHUNK_K / 32));
    }
    UNROLL for (int half = 0; half < 2; half++) {
      codes[half] = load_shared_16(offsets.codes_at(stage, half, chunk * CHUNK_K / 32));
    }
  }

  DEVICE void decode(WeightFragments& fragments, int chunk) const {
    // 1. Get the tables. One NVFP4 block has two words, and its offset is one half of a multiplier.
    uint2 tables[CHUNK_WGMMAS / 2][2];
    UNROLL for (int i = 0; i < CHUNK_WGMMAS; i++) {
      const u32 multiplier = multipliers[i % 2];
      const u32 offset = first_word(chunk) + i < 2 ? multiplier & 0xFFFF : multiplier >> 16;
      tables[i / 2][i % 2] =
          FORMAT == NVFP4 ? load_shared_8(shared_address(shared) + TABLES_OFFSET + offset) : mxfp4_table(multiplier);
    }

    // 2. Look the codes up.
    UNROLL for (int i = 0; i < CHUNK_WGMMAS; i++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const uint2 bytes = fp8_from_codes(word(codes[half], first_word(chunk) + i), tables[i / 2][half]);
        fragments[i][half] = bytes.x;
        fragments[i][2 + half] = bytes.y;
      }
    }
  }
};
