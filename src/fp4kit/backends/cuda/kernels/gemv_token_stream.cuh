// How a warp of gemv.cu streams its own steps of the tokens, if STREAMS_TOKENS: into a private buffer, and from there
// into registers, where they stay while all the block's tiles pass. The next step arrives meanwhile.
//
// The tokens are aligned 16-bit values. The buffer is [token][lane t of a quad][8] uint4, swizzled within each 8.
#pragma once
#include "gemv_schedule.cuh"

using TokenRegisters = uint4[TOKEN_TILES][8];  // for each of a lane's words of codes

class TokenStream {
 public:
  DEVICE TokenStream(const LinearArgs& p, const Share& share, const Run& run, u32 buffer)
      : p(p), tokens(share.tokens), buffer(buffer), values(p.x.values, share.batch),
        column(STEP_K * (share.first_step + run.step) + threadIdx.x % 32 * 8) {
    values.data = kept(values.at({share.first_token, 0}, 0));
  }

  // Of the warp's next step. Past the last column they give zeros.
  DEVICE void start_copies() {
    const u32 lane = threadIdx.x % 32, bytes = column < p.k ? 16 : 0;
    const u8* from = values.data + 2 * min(column, p.k - 8);
#pragma unroll 4
    for (u32 token = 0; token < tokens; token++, from += values.pitch) {
      copy_or_zero_16_async(place(token, lane / 8, lane % 8), from, bytes);
    }
    column += WARPS * STEP_K;
  }

  // Once the copies have landed. The buffer is then free for the next ones.
  DEVICE void read(TokenRegisters& registers) const {
    __syncwarp();
    UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
      const u32 token = min(8 * tile + threadIdx.x % 32 / 4, tokens - 1);
      UNROLL for (int w = 0; w < 8; w++) {
        registers[tile][w] = permute_like_codes<KIND>(load_shared_16(place(token, threadIdx.x % 4, w)));
      }
    }
    __syncwarp();
  }

 private:
  const LinearArgs& p;
  const u32 tokens, buffer;
  Matrix values;
  u32 column;  // of this lane's copies

  // Eight lanes read at a time, for two tokens, and reach all banks.
  DEVICE u32 place(u32 token, u32 t, u32 w) const {
    return buffer + token * 16 * PIECE + 128 * t + 16 * (w ^ (t + token % 2 * 4));
  }
};
