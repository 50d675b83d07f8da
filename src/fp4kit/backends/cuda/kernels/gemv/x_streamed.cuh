// Streamed x: each gemv warp fetches its own k-tiles of the activations, one at a time.
//
// A k-tile goes through the warp's private buffer into registers, and stays there while all the CTA's tiles pass. The
// next k-tile arrives in the buffer meanwhile. This works only for aligned 16-bit activations, which need no
// conversion.
#pragma once
#include "gemv/scheduler.cuh"

// A lane's part of operand B for a whole k-tile: eight values for each of its eight words of codes.
using XFragments = uint4[M_TILES][8];

class StreamedX {
 public:
  DEVICE StreamedX(const LinearArgs& p, const CtaWork& cta, const WarpWork& work, u32 buffer)
      : p(p),
        tokens(cta.tokens),
        buffer(buffer),
        values(p.x.values, cta.batch),
        column(BLOCK_K * (cta.first_k_tile + work.k_tile) + threadIdx.x % 32 * 8) {
    values.data = materialize(values.at({cta.first_token, 0}, 0));
  }

  // Starts to copy the warp's next k-tile. Columns past K become zeros.
  DEVICE void start_copies() {
    const u32 lane = threadIdx.x % 32;
    const u32 bytes = column < p.k ? 16 : 0;
    const u8* from = values.data + 2 * min(column, p.k - 8);
#pragma unroll 4
    for (u32 token = 0; token < tokens; token++) {
      cp_async_16_or_zeros(address_of(token, lane / 8, lane % 8), from, bytes);
      from += values.pitch;
    }
    column += WARPS * BLOCK_K;
  }

  // The copies must have landed. On return, the buffer is free for the next ones.
  DEVICE void read(XFragments& fragments) const {
    __syncwarp();
    UNROLL for (int m_tile = 0; m_tile < M_TILES; m_tile++) {
      const u32 token = min(8 * m_tile + threadIdx.x % 32 / 4, tokens - 1);
      UNROLL for (int w = 0; w < 8; w++) {
        fragments[m_tile][w] = interleave_like_codes<KIND>(load_shared_16(address_of(token, threadIdx.x % 4, w)));
      }
    }
    __syncwarp();
  }

 private:
  const LinearArgs& p;
  const u32 tokens;
  const u32 buffer;
  Matrix values;
  u32 column;  // the first that this lane copies next

  // The buffer is [token][lane t of a quad][word w] of uint4. The hardware serves 16-byte reads for eight lanes at a
  // time, which are two tokens, and the swizzle of w spreads those over all banks.
  DEVICE u32 address_of(u32 token, u32 t, u32 w) const {
    return buffer + token * 16 * K_TILE_VECTORS + 128 * t + 16 * (w ^ (t + token % 2 * 4));
  }
};
