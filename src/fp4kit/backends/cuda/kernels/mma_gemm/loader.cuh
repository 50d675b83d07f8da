// Copies mma_gemm's k-tiles into its ring. Every thread takes a share of each, and neighbouring lanes share a row, so
// that each instruction touches few cache lines. No copy depends on a branch, so the assembler can spread them between
// the mma.
#pragma once
#include "mma_gemm/layout.cuh"

// L2 fetches the whole line, since the next k-tile needs the rest of it. With `is_zero`, nothing is read.
template <int BYTES>
DEVICE void copy_or_zero_if(bool wanted, u32 to_shared, const void* from, bool is_zero) {
#define COPY(CACHE)                                                                     \
  asm volatile("{ .reg .pred p, zero; setp.ne.u32 p, %2, 0; setp.ne.u32 zero, %3, 0;"   \
               "  @p cp.async." CACHE ".shared.global.L2::128B [%0], [%1], %4, zero; }" \
               ::"r"(to_shared), "l"(from), "r"(u32(wanted)), "r"(u32(is_zero)), "n"(BYTES) : "memory")
  if constexpr (BYTES == 16) COPY("cg");
  if constexpr (BYTES != 16) COPY("ca");
#undef COPY
}

// Without `materialize`, the assembler would compute the address again for every k-tile.
DEVICE Matrix matrix_from(const Strided& tensor, u32 batch, u32 row) {
  Matrix matrix(tensor, batch);
  matrix.data = materialize(tensor.at(batch, row));
  return matrix;
}

// One thread's share of copying ROWS rows of x or of codes, each of PITCH bytes in a k-tile.
//
// What lies past the matrix, or past the CTA's columns, becomes zeros. Repeating the last token instead would take up
// to a fifth longer, because all CTAs would ask L2 for it many times over.
template <int ROWS, int PITCH, int COPY_BYTES>
class RowCopier {
 public:
  DEVICE RowCopier(const Strided& tensor, u32 batch, u32 first_row, u32 end_row)
      : own_rows(matrix_from(tensor, batch, first_row + own_row())), rows_left(end_row - first_row - own_row()) {}

  // `place(row, byte)` returns where a byte of the k-tile goes.
  template <typename Place>
  DEVICE void copy(u32 first_byte, u32 end_byte, Place place) const {
    const u32 byte = threadIdx.x % LANES * COPY_BYTES;
    const int valid_rows = first_byte + byte < end_byte ? rows_left : 0;
    UNROLL for (int row = 0; row < ROWS; row += ROW_STRIDE) {
      const bool wanted = row + ROW_STRIDE <= ROWS || row + own_row() < ROWS;
      const u8* const from = own_rows.at({u32(row), 0}, first_byte + byte);
      // The swizzles repeat within ROW_STRIDE rows.
      copy_or_zero_if<COPY_BYTES>(wanted, place(own_row(), byte) + row * PITCH, from, row >= valid_rows);
    }
  }

 private:
  static constexpr int LANES = PITCH / COPY_BYTES;
  static constexpr int ROW_STRIDE = THREADS / LANES;
  static_assert(THREADS % LANES == 0 && ROW_STRIDE % 4 == 0);

  const Matrix own_rows;
  const int rows_left;

  static DEVICE u32 own_row() { return threadIdx.x / LANES; }
};

class Loader {
 public:
  DEVICE Loader(const LinearArgs& p, const Tile& tile, u32 ring)
      : p(p),
        tile(tile),
        ring(ring),
        x(p.x.values, tile.batch, tile.first_token, p.m),
        codes{{weights(0).values, tile.batch, tile.row(0, 0), u32(p.n)},
              {weights(1).values, tile.batch, tile.row(1, 0), u32(p.n)}} {
    UNROLL for (int i = 0; i <= GATED; i++) scales[i] = matrix_from(weights(i).scales, tile.batch, 0);
  }

  // The pipeline's prologue: starts to fill all stages but one.
  DEVICE void fill_ring() {
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) copy_k_tile();
  }

  DEVICE void copy_k_tile() {
    copy_weights(0);
    copy_weights(1);
    copy_x_and_advance();
  }

  DEVICE void copy_weights(int half) const {
    const auto place = [&](u32 row, u32 byte) { return stage + code_place(row, byte) + half * HALF_ROWS * CODE_PITCH; };
    codes[half].copy(column / 2, tile.end_column / 2, place);
    copy_scales<K_TILE_SCALES / 4>(half, 0);
    if constexpr (!ALIGNED_SCALES) copy_scales<1>(half, K_TILE_SCALES / 4);
  }

  // This completes a k-tile, which is one group for `cp_async_wait`.
  DEVICE void copy_x_and_advance() {
    x.copy(2 * column, 2 * tile.end_column, [&](u32 token, u32 byte) { return stage + x_place(token, byte); });
    cp_async_commit();
    column += BLOCK_K;
    stage = next_stage(stage, ring);
  }

 private:
  const LinearArgs& p;
  const Tile& tile;
  const u32 ring;
  const RowCopier<BLOCK_M, X_PITCH, 16> x;
  const RowCopier<HALF_ROWS, CODE_PITCH, has_odd_rows(FORMAT, CODE_LAYOUT, SCALE_ALIGNMENT) ? 8 : 16> codes[2];
  Matrix scales[1 + GATED];
  // These belong to the k-tile that is being copied.
  u32 column = tile.first_column;
  u32 stage = ring;

  DEVICE const Operand& weights(int half) const { return p.projections[tile.projection(half)].weights; }

  // Copies WORDS words of each row's scales. Past N or the CTA's columns, the last row or word is copied again.
  template <int WORDS>
  DEVICE void copy_scales(int half, u32 first_word) const {
    const u32 word = first_word + threadIdx.x % WORDS;
    const u32 last_block = (tile.end_column - 1) / block_size(FORMAT) & (ALIGNED_SCALES ? ~3u : ~0u);
    const u32 offset = scale_column(SCALE_LAYOUT, min(column / block_size(FORMAT) + 4 * word, last_block));
    UNROLL for (int first = 0; first < HALF_ROWS; first += THREADS / WORDS) {
      const u32 row = first + threadIdx.x / WORDS;
      const auto place = scale_row_place(SCALE_LAYOUT, min(tile.row(half, row), p.n - 1));
      const u8* from = scales[tile.projection(half)].at(place, offset);
      if (!ALIGNED_SCALES) from = reinterpret_cast<const u8*>(reinterpret_cast<u64>(from) & ~u64(3));
      const u32 to = stage + SCALES_START + (half * HALF_ROWS + row) * SCALE_PITCH + 4 * word;
      cp_async_4_if(first + THREADS / WORDS <= HALF_ROWS || row < HALF_ROWS, to, from);
    }
  }
};
