// Streams one gemv warp's weights through its private cp.async ring, which has STAGES stages of one step each.
//
// Loads to registers could not run this far ahead. They all count on one scoreboard, so a wait for the oldest would
// also wait for the newest. cp.async can wait for all but its newest groups.
#pragma once
#include "gemv/layout.cuh"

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

// Eight lanes copy a row's 128 bytes of codes, with one copy each or else two.
constexpr int CODE_COPY_BYTES = ODD_ROWS ? 8 : 16;

// A stage has three parts:
//   codes         [16 rows][8] uint4. Every second row swaps neighbouring uint4, which avoids bank conflicts.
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

// Which weights the two halves of lane (g, t) are.
enum Halves {
  ROWS_APART,     // rows g and g + 8 of a tile
  ADJACENT_ROWS,  // rows 2g and 2g + 1, whose outputs the lane can store together
  TWO_MATRICES,   // row g of gate and of up, or else of two batch entries. A tile then has 8 rows.
};

// The global addresses that one lane copies for one step. Past N or K they are those of the last row or column. That is
// harmless, because those rows are never stored, and those columns meet zeros in x.
template <Halves HALVES>
class StepAddresses {
 public:
  DEVICE StepAddresses(const LinearArgs& p) : p(p) {}

  DEVICE void seek(const u32 (&batches)[2], u32 tile, u32 k_tile) {
    const u32 lane = threadIdx.x % 32;
    // Neighbouring lanes copy one row's codes, so that each instruction takes whole cache lines.
    code_row = tile * ROWS + row_in_tile(lane / 8);
    code_byte = BLOCK_K / 2 * k_tile + lane % 8 * CODE_COPY_BYTES;
    // Each lane copies the scales that it will use itself.
    scale_row = tile * ROWS + row_in_tile(lane / 4);
    scale_index = (4 * k_tile + lane % 4) * LANE_SCALES;
    UNROLL for (int i = 0; i < MATRICES; i++) {
      codes[i] = Matrix(p.projections[GATED ? i : 0].weights.values, batches[i]);
      codes[i].data = materialize(codes[i].data);
      scales[i] = Matrix(p.projections[GATED ? i : 0].weights.scales, batches[i]);
      scales[i].data = materialize(scales[i].data);
    }
  }

  DEVICE void move(u32 tiles, u32 k_tiles) {
    code_row += ROWS * tiles;
    scale_row += ROWS * tiles;
    code_byte += BLOCK_K / 2 * k_tiles;
    scale_index += 4 * LANE_SCALES * k_tiles;
  }

  // Calls `visit_codes(offset in the stage from the first, address)` for each of this lane's copies of codes, and
  // `visit_scales(index, address)` for each of its pieces of scales.
  template <typename VisitCodes, typename VisitScales>
  DEVICE void visit(VisitCodes visit_codes, VisitScales visit_scales) const {
    const u32 k = p.k;
    const u32 last_row = p.n - 1;
    UNROLL for (int byte = 0; byte < BLOCK_K / 2; byte += 8 * CODE_COPY_BYTES) {
      const u32 code_offset = code_column(CODE_LAYOUT, min(code_byte + byte, k / 2 - CODE_COPY_BYTES));
      UNROLL for (int i = 0; i < 4; i++) {
        const auto row = code_row_place(CODE_LAYOUT, min(code_row + row_in_tile(4 * i % ROWS), last_row));
        visit_codes(4 * i * 128 + byte, codes[i / 2 % MATRICES].at(row, code_offset));
      }
    }
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      const u32 block = min(scale_index + piece * PIECE_BYTES, k / block_size(FORMAT) - PIECE_BYTES);
      UNROLL for (int half = 0; half < 2; half++) {
        const auto row = scale_row_place(SCALE_LAYOUT, min(scale_row + row_in_tile(8 * half % ROWS), last_row));
        visit_scales(half * PIECES + piece, scales[half % MATRICES].at(row, scale_column(SCALE_LAYOUT, block)));
      }
    }
  }

  DEVICE void prefetch() const {
    const auto prefetch = [](int, const u8* address) { prefetch_to_l2(address); };
    visit(prefetch, prefetch);
  }

 private:
  static constexpr int MATRICES = HALVES == TWO_MATRICES ? 2 : 1;
  static constexpr int ROWS = 16 / MATRICES;

  const LinearArgs& p;
  u32 code_row, code_byte;
  u32 scale_row, scale_index;
  Matrix codes[MATRICES], scales[MATRICES];

  static DEVICE u32 row_in_tile(u32 stage_row) {
    return HALVES == ADJACENT_ROWS ? stage_row % 8 * 2 + stage_row / 8 : stage_row;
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
    codes_to = materialize(address + lane / 8 * 128 + (lane % 8 * CODE_COPY_BYTES ^ lane / 8 % 2 * 16));
    UNROLL for (int i = 0; i < 2; i++) codes_from[i] = materialize(address + g * 128 + ((2 * t + i) ^ g % 2) * 16);
    scale_words = materialize(address + STAGE_CODE_BYTES + 4 * lane);
  }

  // Starts the copies of one step.
  template <Halves HALVES>
  DEVICE void fill(const StepAddresses<HALVES>& step, u64 policy) const {
    u32 byte_offsets = 0;
    const auto copy_codes = [&](int offset, const u8* codes) {
      ODD_ROWS ? cp_async_8_or_zeros(codes_to + offset, codes, 8) : cp_async_16(codes_to + offset, codes, policy);
    };
    const auto copy_scales = [&](int index, const u8* piece) {
      const u32 byte_offset = PIECE_BYTES == 4 ? 0 : reinterpret_cast<u64>(piece) % 4;
      cp_async_4(scale_words + stage + 128 * index, piece - byte_offset);
      byte_offsets |= byte_offset << 4 * index;
    };
    step.visit(copy_codes, copy_scales);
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

  // Waits for the current stage, which must be older than the newest PENDING groups, and reads it.
  template <int PENDING = STAGES - 1>
  DEVICE LaneWeights take_oldest() const {
    cp_async_wait<PENDING>();
    __syncwarp();  // A lane reads codes that other lanes copied.
    const LaneWeights step = read();
    __syncwarp();  // No lane may overwrite the stage before all have read it.
    return step;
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
