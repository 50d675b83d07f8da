// How a warp of gemv.cu streams its weights: through a private ring of DEPTH steps in shared memory.
//
// Loads to registers cannot run this far ahead. They all count on one scoreboard, so a wait for the oldest
// waits for the newest too, while cp.async has counted waits.
#pragma once
#include "gemv_schedule.cuh"

constexpr int LANE_K = STEP_K / 4;

// cp.async moves at least an aligned word. So a lane copies the word round each aligned "piece" of its
// scales, and picks the piece out later. The scale tensor must therefore end where a word does.
constexpr int LANE_SCALES = LANE_K / block_size(FORMAT);
constexpr int PIECE_BYTES = SCALE_WIDTH < LANE_SCALES ? SCALE_WIDTH : LANE_SCALES;
constexpr int PIECES = LANE_SCALES / PIECE_BYTES;
constexpr bool PIECES_WANDER = SCALE_WIDTH < 4;  // else a lane's piece always has the same place in its word

// A slot holds one step: [16 rows][8] uint4 of codes, of which odd rows swap neighbours for the sake of the banks;
// then [half and piece][lane] words of scales; and last, if they wander, the pieces' places.
constexpr int SCALE_WORDS_OFFSET = 16 * 128, PLACES_OFFSET = 128 * 2 * PIECES;
static_assert(SCALE_WORDS_OFFSET + PLACES_OFFSET + 128 * PIECES_WANDER == SLOT_BYTES, "variants.py sizes the slots");

// Lane (g, t)'s share of one step: 64 codes and their scales, from each of rows g and g + 8.
struct Step {
  uint4 codes[2][2];
  u32 scales[2];
};

// Walks a warp's steps in order. Past the last row or column it reads the last one again:
// those rows are never stored, and those columns meet zeros in the tokens.
class WeightStream {
 public:
  DEVICE WeightStream(const LinearArgs& p, const Share& share, const Run& run)
      : p(p), lap(STREAMS_TOKENS ? share.tiles : share.steps), left_in_lap(STREAMS_TOKENS ? lap : lap - run.step) {
    const u32 lane = threadIdx.x % 32, step = share.first_step + run.step;
    const u32 first_row = (share.first_tile + run.tile) * TILE_OUTPUTS;
    // Eight lanes copy a row's codes, so that each instruction takes whole cache lines.
    code_row = first_row + lane / 8, code_byte = STEP_K / 2 * step + lane % 8 * 16;
    scale_row = first_row + lane / 4, scale_byte = (4 * step + lane % 4) * LANE_SCALES;
    UNROLL for (int i = 0; i <= GATED; i++) {
      codes[i] = Matrix(p.projections[i].weights.values, share.batch), codes[i].data = kept(codes[i].data);
      scales[i] = Matrix(p.projections[i].weights.scales, share.batch), scales[i].data = kept(scales[i].data);
    }
  }

  // The visitors take an index and an address: of 16 bytes of codes, or of a piece of scales.
  template <typename VisitCodes, typename VisitScales>
  DEVICE void visit_next(VisitCodes visit_codes, VisitScales visit_scales) {
    const u32 k = p.k, last_row = p.n - 1;
    const u32 code_offset = code_column(CODE_LAYOUT, min(code_byte, k / 2 - 16));
    UNROLL for (int i = 0; i < 4; i++) {
      const auto row = code_row_place(CODE_LAYOUT, min(code_row + 4 * i % TILE_OUTPUTS, last_row));
      visit_codes(i, codes[GATED ? i / 2 : 0].at(row, code_offset));
    }
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      const u32 column = min(scale_byte + piece * PIECE_BYTES, k / block_size(FORMAT) - PIECE_BYTES);
      UNROLL for (int half = 0; half < 2; half++) {
        const auto row = scale_row_place(SCALE_LAYOUT, min(scale_row + 8 * half % TILE_OUTPUTS, last_row));
        visit_scales(half * PIECES + piece, scales[GATED ? half : 0].at(row, scale_column(SCALE_LAYOUT, column)));
      }
    }
    STREAMS_TOKENS ? move(1, 0) : move(0, 1);
    if (--left_in_lap == 0) {
      left_in_lap = lap;
      STREAMS_TOKENS ? move(-lap, WARPS) : move(1, -lap);
    }
  }

  // From batch entry 0, for which it was made.
  DEVICE void move_to_matrix(u32 batch) {
    UNROLL for (int i = 0; i <= GATED; i++) {
      codes[i].data += batch * p.projections[i].weights.values.batch;
      scales[i].data += batch * p.projections[i].weights.scales.batch;
    }
  }

  DEVICE void prefetch_next() {
    const auto prefetch = [](int, const u8* address) { prefetch_to_l2(address); };
    visit_next(prefetch, prefetch);
  }

 private:
  const LinearArgs& p;
  const u32 lap;  // the steps of a tile, or with STREAMS_TOKENS the tiles
  u32 left_in_lap;
  u32 code_row, code_byte, scale_row, scale_byte;
  Matrix codes[1 + GATED], scales[1 + GATED];

  DEVICE void move(u32 tiles, u32 steps) {
    code_row += TILE_OUTPUTS * tiles, scale_row += TILE_OUTPUTS * tiles;
    code_byte += STEP_K / 2 * steps, scale_byte += 4 * LANE_SCALES * steps;
  }
};

// `read` and `fill` work on the current slot.
class Ring {
 public:
  static constexpr int BYTES = DEPTH * SLOT_BYTES;

  DEVICE Ring(u32 address) {
    const u32 lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    codes_to = kept(address + lane / 8 * 128 + (lane % 8 ^ lane / 8 % 2) * 16);
    UNROLL for (int i = 0; i < 2; i++) codes_from[i] = kept(address + g * 128 + ((2 * t + i) ^ g % 2) * 16);
    scale_words = kept(address + SCALE_WORDS_OFFSET + 4 * lane);
  }

  DEVICE void fill(WeightStream& stream, u64 policy) const {
    u32 places = 0;
    stream.visit_next([&](int i, const u8* codes) { copy_16_async(codes_to + 4 * i * 128, codes, policy); },
                      [&](int index, const u8* piece) {
                        const u32 place = PIECE_BYTES == 4 ? 0 : reinterpret_cast<u64>(piece) % 4;
                        copy_4_async(scale_words + slot + 128 * index, piece - place);
                        places |= place << 4 * index;
                      });
    if constexpr (PIECES_WANDER) store_shared_4(scale_words + slot + PLACES_OFFSET, places);
  }

  DEVICE Step read() const {
    const u32 places = PIECES_WANDER ? load_shared_4(scale_words + slot + PLACES_OFFSET)
                                     : threadIdx.x * LANE_SCALES % 4 * 0x11;
    Step step;
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 2; i++) step.codes[half][i] = load_shared_16(codes_from[i] + slot + 8 * half * 128);
      UNROLL for (int piece = 0; piece < PIECES; piece++) {
        const int index = half * PIECES + piece;
        const u32 bytes = load_shared_4(scale_words + slot + 128 * index) >> 8 * (places >> 4 * index & 3);
        const u32 earlier = (1u << 8 * PIECE_BYTES * piece) - 1;
        step.scales[half] = piece == 0 ? bytes : step.scales[half] & earlier | bytes << 8 * PIECE_BYTES * piece;
      }
    }
    return step;
  }

  DEVICE void advance() {
    commit_copies();
    const int move = slot + SLOT_BYTES == BYTES ? SLOT_BYTES - BYTES : SLOT_BYTES;
    // Given `codes_to + slot` with a cache hint, the assembler encodes cp.async with registers that it never sets.
    slot += move, codes_to += move;
  }

 private:
  u32 slot = 0;
  u32 codes_to;                    // this lane's, in the current slot
  u32 codes_from[2], scale_words;  // and in the first one
};
