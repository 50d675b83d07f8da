// How a consumer of gemm.cu turns a stage's codes into wgmma's register operand, a "batch" of four instructions
// at a time. Lane (g, t) feeds rows g and g + 8, its two "halves".
#pragma once
#include "fold.cuh"
#include "gemm_tile.cuh"
#include "window.cuh"

using Fragments = u32[4][4];  // [instruction][2 * second part of its columns + half]

// Where a lane finds its two lines in a stage, at its own `column` of a batch.
struct LaneOffsets {
  u32 codes[2], multipliers;

  DEVICE LaneOffsets(u32 column) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int line = own_line(threadIdx.x, half);
      codes[half] = kept((code_offset(line) ^ code_group_bits(column / 32)) + column % 32 / 2);
    }
    const u32 in_word = FORMAT == NVFP4 ? column % 32 / 8 : 0;
    multipliers = kept(multiplier_offset(own_line(threadIdx.x, 0), column / 32) + in_word);
  }

  DEVICE u32 codes_at(const Stage& stage, int half, int group) const {
    // A swizzle at most swaps neighbouring groups between the halves, so their offsets can often be shared.
    const u32 apart = code_offset(own_line(0, 1)), swap = CODE_LAYOUT == PLAIN ? apart % CODE_PITCH : 0;
    const bool shared_offset = half == 1 && (DECODING == IN_ORDER || swap == 0);
    const u32 bits = code_group_bits(group);
    const u32 offset = shared_offset ? (codes[0] ^ (bits ^ swap)) + (apart - swap) : codes[half] ^ bits;
    return stage.address() + CODES_OFFSET + offset;
  }
  DEVICE u32 multipliers_at(const Stage& stage, int half, int group) const {
    return stage.address() + MULTIPLIERS_OFFSET + multipliers + multiplier_offset(own_line(0, half), group);
  }
};

// Real MXFP4 scales need no second multiplication (window.cuh), so a stage says whether it has any that do.
class Excess {
 public:
  DEVICE void load(const Stage& stage, int batch) {
    if (FORMAT == MXFP4 && batch == 0) flag = load_shared_4(stage.excess_flag());
  }

  // `words` gives the multiplier word of an instruction and half.
  template <typename Words>
  DEVICE void apply(Fragments& fragments, Words words) const {
    if (FORMAT == MXFP4 && __builtin_expect(flag, 0)) {
      UNROLL for (int i = 0; i < 16; i++) {
        pin(fragments[i / 4][i % 4] = apply_excess<KIND>(fragments[i / 4][i % 4], words(i / 4, i % 2)));
      }
    }
  }

 private:
  u32 flag;
};

template <Decoding>
struct Decoder;

// The two adjacent columns that wgmma wants in one register are the two codes of one byte, so a lane takes
// byte t of every word. 20 instructions for each wgmma.
template <>
struct Decoder<IN_ORDER> {
  const LaneOffsets offsets{0};
  const u32 selector = kept(in_order_selector<KIND>(threadIdx.x % 4));
  uint4 codes[2][2];  // [half][group of 32 columns]
  uint2 multipliers[2];
  Excess excess;

  DEVICE void load(const Stage& stage, int batch) {
    excess.load(stage, batch);
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 2; i++) codes[half][i] = load_shared_16(offsets.codes_at(stage, half, 2 * batch + i));
      multipliers[half] = load_shared_8(offsets.multipliers_at(stage, half, 2 * batch));
    }
  }

  DEVICE void decode(Fragments& fragments) const {
    const auto words = [&](int instruction, int half) {
      return instruction < 2 ? multipliers[half].x : multipliers[half].y;
    };
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const uint4& group = codes[half][i / 2];
        const uint2 tiny = tiny_pairs_in_order<KIND>(word(group, i % 2 * 2), word(group, i % 2 * 2 + 1), selector);
        const int sixteen = FORMAT == NVFP4 ? i % 2 : 0;
        fragments[i][half] = multiply_by_half<KIND>(tiny.x, words(i, half), sixteen);
        fragments[i][2 + half] = multiply_by_half<KIND>(tiny.y, words(i, half), sixteen);
      }
    }
    excess.apply(fragments, words);
  }
};

// A lane takes 16 consecutive columns, and the tokens have been moved to match (stage_tokens.cuh). 15 instructions.
template <>
struct Decoder<PERMUTED> {
  const LaneOffsets offsets{threadIdx.x % 4 * 16};
  uint2 codes[2];
  u32 multipliers[2];
  Excess excess;

  DEVICE void load(const Stage& stage, int batch) {
    excess.load(stage, batch);
    UNROLL for (int half = 0; half < 2; half++) {
      codes[half] = load_shared_8(offsets.codes_at(stage, half, 2 * batch));
      const u32 address = offsets.multipliers_at(stage, half, 2 * batch);
      multipliers[half] = FORMAT == NVFP4 ? load_shared_2(address) : load_shared_4(address);
    }
  }

  DEVICE void decode(Fragments& fragments) const {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int w = 0; w < 2; w++) {
        u32 tiny[4];
        tiny_pairs_permuted<KIND>(w ? codes[half].y : codes[half].x, tiny);
        UNROLL for (int i = 0; i < 4; i++) {
          fragments[i][2 * w + half] = multiply_by_half<KIND>(tiny[i], multipliers[half], 0);
        }
      }
    }
    excess.apply(fragments, [&](int, int half) { return multipliers[half]; });
  }
};

// A lane takes one block of 32, and fold.cu has moved the tokens to match. 18 instructions for twice the columns.
template <>
struct Decoder<FOLDED> {
  const LaneOffsets offsets{threadIdx.x % 4 * 32};
  uint4 codes[2];
  u32 depths[2];

  DEVICE void load(const Stage& stage, int batch) {
    UNROLL for (int half = 0; half < 2; half++) {
      codes[half] = load_shared_16(offsets.codes_at(stage, half, 4 * batch));
      depths[half] = load_shared_4(offsets.multipliers_at(stage, half, 4 * batch));
    }
  }

  DEVICE void decode(Fragments& fragments) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const uint2 table = fp8_table(depths[half]);
      UNROLL for (int w = 0; w < 4; w++) {
        const uint2 bytes = fp8_from_codes(word(codes[half], w), table);
        fragments[w][half] = bytes.x, fragments[w][2 + half] = bytes.y;
      }
    }
  }
};
