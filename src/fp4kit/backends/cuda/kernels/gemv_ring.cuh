// How a warp of gemv.cu streams its weights: through a private ring of DEPTH steps in shared memory.
//
// Loads to registers cannot run this far ahead. They all count on one scoreboard, so a wait for the oldest
// waits for the newest too, while cp.async has counted waits.
#pragma once
#include "product.cuh"

constexpr int TILE_OUTPUTS = GATED ? 8 : 16;
constexpr int STEP_K = 256, LANE_K = STEP_K / 4;

// cp.async moves at least an aligned word. So a lane copies the word round each aligned "piece" of its
// scales, and picks the piece out later. The scale tensor must therefore end where a word does.
constexpr int LANE_SCALES = LANE_K / block_size(FORMAT);
constexpr int PIECE_BYTES = SCALE_WIDTH < LANE_SCALES ? SCALE_WIDTH : LANE_SCALES;
constexpr int PIECES = LANE_SCALES / PIECE_BYTES;
constexpr bool PIECES_WANDER = SCALE_WIDTH < 4;  // else a lane's piece always has the same place in its word

struct Slot {
  uint4 codes[16][8];  // odd rows swap neighbours, for the sake of the banks
  u32 scale_words[2 * PIECES + PIECES_WANDER][32];  // [half and piece][lane], and last the pieces' places
};

static_assert(sizeof(Slot) == SLOT_BYTES, "launches.py sizes the shared memory");

// Lane (g, t)'s share of one step: 64 codes and their scales, from each of rows g and g + 8.
struct Step {
  uint4 codes[2][2];
  u32 scales[2];
};

DEVICE Step read_slot(const Slot& slot) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const u32 places = PIECES_WANDER ? slot.scale_words[2 * PIECES][lane] : t * LANE_SCALES % 4 * 0x11;
  Step step;
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int i = 0; i < 2; i++) step.codes[half][i] = slot.codes[g + 8 * half][(2 * t + i) ^ g % 2];
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      const int index = half * PIECES + piece;
      const u32 bytes = slot.scale_words[index][lane] >> 8 * (places >> 4 * index & 3);
      const u32 earlier = (1u << 8 * PIECE_BYTES * piece) - 1;
      step.scales[half] = piece == 0 ? bytes : step.scales[half] & earlier | bytes << 8 * PIECE_BYTES * piece;
    }
  }
  return step;
}

// Walks a warp's steps in order, across the ends of tiles. Past the last row or column it reads the last one
// again: those rows are never stored, and those columns meet zeros in the tokens.
class WeightStream {
 public:
  DEVICE WeightStream(const Product& p, int batch, int tile, int step) : p(p), batch(batch), tile(tile), step(step) {
    find_rows();
  }

  DEVICE void copy_next(Slot& slot, u64 policy) {
    const int lane = threadIdx.x % 32;
    u32 places = 0;
    visit_next(
        [&](int i, const u8* codes) {
          copy_16_async(&slot.codes[4 * i + lane / 8][lane % 8 ^ lane / 8 % 2], codes, policy);
        },
        [&](int index, const u8* piece) {
          const u32 place = PIECE_BYTES == 4 ? 0 : reinterpret_cast<u64>(piece) % 4;
          copy_4_async(&slot.scale_words[index][lane], piece - place);
          places |= place << 4 * index;
        });
    if constexpr (PIECES_WANDER) slot.scale_words[2 * PIECES][lane] = places;
  }

  DEVICE void prefetch_next() {
    const auto prefetch = [](int, const u8* address) { prefetch_to_l2(address); };
    visit_next(prefetch, prefetch);
  }

 private:
  const Product& p;
  const int batch;
  int tile, step;
  // Eight lanes copy a row's codes, so that each instruction takes whole cache lines.
  const u8 *code_rows[4], *scale_rows[2];

  DEVICE void find_rows() {
    const int lane = threadIdx.x % 32;
    const auto row = [&](int line) { return min(tile * TILE_OUTPUTS + line % TILE_OUTPUTS, p.rows - 1); };
    UNROLL for (int i = 0; i < 4; i++) {
      code_rows[i] = code_row(p.projections[GATED ? i / 2 : 0].weights, CODE_LAYOUT, batch, row(4 * i + lane / 8));
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const Operand& weights = p.projections[GATED ? half : 0].weights;
      scale_rows[half] = scale_row(weights, SCALE_LAYOUT, batch, row(8 * half + lane / 4));
    }
  }

  template <typename VisitCodes, typename VisitScales>
  DEVICE void visit_next(VisitCodes visit_codes, VisitScales visit_scales) {
    const u32 k = p.k, lane = threadIdx.x % 32;
    const u32 code_offset = code_column(CODE_LAYOUT, min(STEP_K / 2 * step + lane % 8 * 16, k / 2 - 16));
    UNROLL for (int i = 0; i < 4; i++) visit_codes(i, code_rows[i] + code_offset);
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      const u32 column = (4 * step + lane % 4) * LANE_SCALES + piece * PIECE_BYTES;
      const u32 offset = scale_column(SCALE_LAYOUT, min(column, k / block_size(FORMAT) - PIECE_BYTES));
      UNROLL for (int half = 0; half < 2; half++) visit_scales(half * PIECES + piece, scale_rows[half] + offset);
    }
    if (STEP_K * ++step >= p.k) {
      step = 0, tile++;
      find_rows();
    }
  }
};
