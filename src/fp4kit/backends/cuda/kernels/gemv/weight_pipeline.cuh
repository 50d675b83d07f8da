// Streams one gemv warp's weights through its private cp.async ring, which has STAGES stages of one step each.
//
// Loads to registers could not run this far ahead. They all count on one scoreboard, so a wait for the oldest would
// also wait for the newest. cp.async can wait for all but its newest groups.
#pragma once
#include "gemv/scheduler.cuh"

// A lane needs LANE_SCALES scale bytes from each of its two rows. They are fetched in "pieces", each as long as the
// scales' alignment allows. cp.async moves at least an aligned word, so a lane copies the whole word that holds a
// piece, and picks the piece out later. That is why the scale tensor must end where a word does.
constexpr int LANE_K = BLOCK_K / 4;
constexpr int LANE_SCALES = LANE_K / block_size(FORMAT);
constexpr int PIECE_BYTES = SCALE_ALIGNMENT < LANE_SCALES ? SCALE_ALIGNMENT : LANE_SCALES;
constexpr int PIECES = LANE_SCALES / PIECE_BYTES;
// If rows of scales start on words, a lane's piece always has the same byte offset in its word. Otherwise that offset
// changes from row to row, and must travel through the ring too.
constexpr bool STORES_BYTE_OFFSETS = SCALE_ALIGNMENT < 4;

// A stage has three parts:
//   codes         [16 rows][8] uint4. Odd rows swap neighbouring uint4, which avoids bank conflicts.
//   scale words   [half][piece][lane] u32.
//   byte offsets  [lane] u32, with 4 bits for each scale word, if STORES_BYTE_OFFSETS.
constexpr int STAGE_CODE_BYTES = 16 * 128;
constexpr int STAGE_SCALE_BYTES = 2 * PIECES * 128;
static_assert(STAGE_CODE_BYTES + STAGE_SCALE_BYTES + 128 * STORES_BYTE_OFFSETS == STAGE_BYTES,
              "variants.py sizes the stages");

// Lane (g, t)'s part of one step: 64 codes and their scale bytes, from row g (half 0) and from row g + 8 (half 1).
struct LaneWeights {
  uint4 codes[2][2];
  u32 scales[2];
};

// Yields the global addresses of a warp's steps, in order. Past N or K it yields the last row or column again. That is
// harmless, because those rows are never stored, and those columns meet zeros in x.
class WeightIterator {
 public:
  DEVICE WeightIterator(const LinearArgs& p, const CtaWork& cta, const WarpWork& work)
      : p(p),
        inner_steps(STREAMS_X ? cta.tiles : cta.k_tiles),
        inner_steps_left(STREAMS_X ? inner_steps : inner_steps - work.k_tile) {
    const u32 lane = threadIdx.x % 32;
    const u32 k_tile = cta.first_k_tile + work.k_tile;
    const u32 first_row = (cta.first_tile + work.tile) * OUTPUT_N;
    // Eight lanes copy one row's codes, so that each instruction takes whole cache lines.
    code_row = first_row + lane / 8;
    code_byte = BLOCK_K / 2 * k_tile + lane % 8 * 16;
    // Each lane copies the scales that it will use itself.
    scale_row = first_row + lane / 4;
    scale_index = (4 * k_tile + lane % 4) * LANE_SCALES;
    UNROLL for (int i = 0; i <= GATED; i++) {
      codes[i] = Matrix(p.projections[i].weights.values, cta.batch);
      codes[i].data = materialize(codes[i].data);
      scales[i] = Matrix(p.projections[i].weights.scales, cta.batch);
      scales[i].data = materialize(scales[i].data);
    }
  }

  // Calls `visit_codes(index, address)` for this lane's four copies of 16 bytes, and `visit_scales(index, address)` for
  // each of its pieces of scales. Then it moves on to the next step.
  template <typename VisitCodes, typename VisitScales>
  DEVICE void visit_next(VisitCodes visit_codes, VisitScales visit_scales) {
    const u32 k = p.k;
    const u32 last_row = p.n - 1;
    const u32 code_offset = code_column(CODE_LAYOUT, min(code_byte, k / 2 - 16));
    UNROLL for (int i = 0; i < 4; i++) {
      const auto row = code_row_place(CODE_LAYOUT, min(code_row + 4 * i % OUTPUT_N, last_row));
      visit_codes(i, codes[GATED ? i / 2 : 0].at(row, code_offset));
    }
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      const u32 block = min(scale_index + piece * PIECE_BYTES, k / block_size(FORMAT) - PIECE_BYTES);
      UNROLL for (int half = 0; half < 2; half++) {
        const auto row = scale_row_place(SCALE_LAYOUT, min(scale_row + 8 * half % OUTPUT_N, last_row));
        visit_scales(half * PIECES + piece, scales[GATED ? half : 0].at(row, scale_column(SCALE_LAYOUT, block)));
      }
    }
    advance();
  }

  DEVICE void prefetch_next() {
    const auto prefetch = [](int, const u8* address) { prefetch_to_l2(address); };
    visit_next(prefetch, prefetch);
  }

  // Moves an iterator that was made for batch entry 0 to another entry.
  DEVICE void move_to_batch(u32 batch) {
    UNROLL for (int i = 0; i <= GATED; i++) {
      codes[i].data += batch * p.projections[i].weights.values.batch;
      scales[i].data += batch * p.projections[i].weights.scales.batch;
    }
  }

 private:
  const LinearArgs& p;
  const u32 inner_steps;  // The inner loop runs over the tiles with streamed x, and over the k-tiles with resident x.
  u32 inner_steps_left;
  u32 code_row, code_byte;
  u32 scale_row, scale_index;
  Matrix codes[1 + GATED], scales[1 + GATED];

  // Takes one step of the inner loop. At that loop's end, it rewinds and takes one step of the outer loop.
  DEVICE void advance() {
    move(STREAMS_X ? 1 : 0, STREAMS_X ? 0 : 1);
    if (--inner_steps_left == 0) {
      inner_steps_left = inner_steps;
      if constexpr (STREAMS_X) {
        move(-inner_steps, WARPS);
      } else {
        move(1, -inner_steps);
      }
    }
  }

  DEVICE void move(u32 tiles, u32 k_tiles) {
    code_row += OUTPUT_N * tiles;
    scale_row += OUTPUT_N * tiles;
    code_byte += BLOCK_K / 2 * k_tiles;
    scale_index += 4 * LANE_SCALES * k_tiles;
  }
};

// One lane's view of its warp's ring. `read` and `fill` both work on the current stage, so a stage is filled again as
// soon as it has been read, and `advance` then moves to the oldest one.
class Ring {
 public:
  static constexpr int BYTES = STAGES * STAGE_BYTES;

  DEVICE Ring(u32 address) {
    const u32 lane = threadIdx.x % 32;
    const u32 g = lane / 4;
    const u32 t = lane % 4;
    codes_to = materialize(address + lane / 8 * 128 + (lane % 8 ^ lane / 8 % 2) * 16);
    UNROLL for (int i = 0; i < 2; i++) codes_from[i] = materialize(address + g * 128 + ((2 * t + i) ^ g % 2) * 16);
    scale_words = materialize(address + STAGE_CODE_BYTES + 4 * lane);
  }

  // Starts the copies of the iterator's next step.
  DEVICE void fill(WeightIterator& weights, u64 policy) const {
    u32 byte_offsets = 0;
    const auto copy_codes = [&](int i, const u8* codes) { cp_async_16(codes_to + 4 * i * 128, codes, policy); };
    const auto copy_scales = [&](int index, const u8* piece) {
      const u32 byte_offset = PIECE_BYTES == 4 ? 0 : reinterpret_cast<u64>(piece) % 4;
      cp_async_4(scale_words + stage + 128 * index, piece - byte_offset);
      byte_offsets |= byte_offset << 4 * index;
    };
    weights.visit_next(copy_codes, copy_scales);
    if constexpr (STORES_BYTE_OFFSETS) store_shared_4(scale_words + stage + STAGE_SCALE_BYTES, byte_offsets);
  }

  // Reads this lane's codes, and joins its pieces of scales into one word for each half.
  DEVICE LaneWeights read() const {
    // Each piece has a nibble with its offset in its aligned word. In aligned rows, both halves have the same offset,
    // and the factor 0x11 writes it to both their nibbles.
    const u32 byte_offsets = STORES_BYTE_OFFSETS ? load_shared_4(scale_words + stage + STAGE_SCALE_BYTES)
                                                 : threadIdx.x * LANE_SCALES % 4 * 0x11;
    LaneWeights lane;
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 2; i++) lane.codes[half][i] = load_shared_16(codes_from[i] + stage + 8 * half * 128);
      UNROLL for (int piece = 0; piece < PIECES; piece++) {
        const int index = half * PIECES + piece;
        const u32 bytes = load_shared_4(scale_words + stage + 128 * index) >> 8 * (byte_offsets >> 4 * index & 3);
        const u32 earlier_pieces = (1u << 8 * PIECE_BYTES * piece) - 1;
        lane.scales[half] = piece == 0 ? bytes : lane.scales[half] & earlier_pieces | bytes << 8 * PIECE_BYTES * piece;
      }
    }
    return lane;
  }

  // Commits a group even if nothing was copied, so that every step counts as one group for `cp_async_wait`.
  DEVICE void advance() {
    cp_async_commit();
    const int move = stage + STAGE_BYTES == BYTES ? STAGE_BYTES - BYTES : STAGE_BYTES;
    stage += move;
    // `codes_to` moves along, unlike the other addresses, to avoid a fault of the assembler. Given `codes_to + stage`
    // and a cache hint, it encodes cp.async with registers that it never sets.
    codes_to += move;
  }

 private:
  u32 stage = 0;                   // the current stage's offset in bytes
  u32 codes_to;                    // where this lane copies codes to, in the current stage
  u32 codes_from[2], scale_words;  // where it reads its codes and keeps its scales, in stage 0
};
