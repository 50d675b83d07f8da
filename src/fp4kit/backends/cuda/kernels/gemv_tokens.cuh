// How a block of gemv.cu stages its columns of the tokens in shared memory.
//
// A "piece" is one step of one token: 32 uint4, each with 8 values in the order of `decode_pairs`. Eight
// neighbouring lanes convert one, 32 values each.
//
// Aligned tokens are staged "in place": all fetched at once by cp.async, to the pieces that are then rewritten.
// cp.async is four times as slow unless each line of 128 bytes goes to one line of shared memory.
#pragma once
#include "gemv_schedule.cuh"

// Where in a piece lane t finds the values for its word w of codes. Flipping a bit spreads both the readers, who
// have neighbouring tokens, and the writers, who have words 4 apart, over all banks.
DEVICE u32 staged_index(u32 token, u32 t, u32 w) { return (4 * w + t) ^ (token + w / 4) % 2 * 4; }

class TokenStager {
 public:
  DEVICE TokenStager(const LinearArgs& p, const Schedule& schedule, const Share& share, uint4* staged)
      : p(p), schedule(schedule), share(share), staged(staged), values(p.x.values, share.batch),
        scales(p.x.scales, share.batch) {
    values.data = kept(values.at({share.first_source, 0}, 0));
  }

  DEVICE void start_copies() const {
    if (!schedule.tokens_in_place) return;
    if constexpr (SOURCE == EXPAND_FP4) {
      for_each_piece([&](u32 token, u32 k, uint4* piece) {
        if (k >= p.k) return;
        copy_16_async(shared_address(piece + group()), values.at({token, 0}, k / 2));
        copy_4_async(shared_address(scale_word(piece)),
                     scales.at({share.first_source + token, 0}, scale_index(k) & ~3));
      });
    } else {
      const u32 first_k = STEP_K * share.first_step, end_k = min(first_k + STEP_K * share.steps, p.k);
#pragma unroll 1
      for (u32 eight = threadIdx.x; first_k + 8 * eight < end_k; eight += THREADS) {
        u32 to = shared_address(staged + copied_index(eight));
        const u8* from = values.data + 2 * (first_k + 8 * eight);
#pragma unroll 4
        for (u32 token = 0; token < share.tokens; token++, to += 16 * PIECE * share.steps, from += values.pitch) {
          copy_16_async(to, from);
        }
      }
    }
  }

  // Once this thread's copies have landed.
  DEVICE void convert() const {
    if (schedule.tokens_in_place) {
      if (SOURCE != EXPAND_FP4) __syncthreads();
      convert_with([&](u32, u32 k, uint4* piece, uint4(&out)[4]) { convert_in_place(k, piece, out); });
    } else {
      convert_with([&](u32 token, u32 k, uint4*, uint4(&out)[4]) {
        stage_values<SOURCE, KIND>(p.x, share.batch, share.first_source + token, k, out);
      });
    }
  }

 private:
  const LinearArgs& p;
  const Schedule& schedule;
  const Share& share;
  uint4* const staged;
  Matrix values, scales;

  static DEVICE u32 group() { return threadIdx.x % 8; }  // this thread's 32 values in a piece
  static DEVICE u32 copied_index(u32 eight) { return eight ^ eight / 8 % 4; }
  static DEVICE u32* scale_word(uint4* piece) { return reinterpret_cast<u32*>(piece + 8) + group(); }
  DEVICE u32 scale_index(u32 k) const { return k >> (p.x.kind == NVFP4 ? 4 : 5); }

  // The visitor takes a token, the column of this thread's group, and the piece.
  template <typename Visitor>
  DEVICE void for_each_piece(Visitor visitor) const {
#pragma unroll 1
    for (u32 index = threadIdx.x / 8; index < share.tokens * share.steps; index += THREADS / 8) {
      const u32 step = share.first_step + index % schedule.steps;
      visitor(index / schedule.steps, STEP_K * step + 32 * group(), staged + PIECE * index);
    }
  }

  template <typename Convert>
  DEVICE void convert_with(Convert convert) const {
    for_each_piece([&](u32 token, u32 k, uint4* piece) {
      uint4 out[4] = {};
      if (k < p.k) convert(token, k, piece, out);
      __syncwarp(0xFFu << (threadIdx.x & 24));
      UNROLL for (int i = 0; i < 4; i++) piece[staged_index(token, group() / 2, group() % 2 * 4 + i)] = out[i];
    });
  }

  DEVICE void convert_in_place(u32 k, uint4* piece, uint4 (&out)[4]) const {
    if constexpr (SOURCE == EXPAND_FP4) {
      const uint4 v = piece[group()];
      const u32 codes[4] = {v.x, v.y, v.z, v.w}, bytes = *scale_word(piece) >> scale_index(k) % 4 * 8;
      const float first = scale_value(p.x.kind, bytes & 0xFF);
      expand_codes<KIND>(codes, first, p.x.kind == NVFP4 ? scale_value(NVFP4, bytes >> 8 & 0xFF) : first, out);
    } else {
      u32 pairs[16];
      UNROLL for (int i = 0; i < 4; i++) {
        const uint4 v = piece[copied_index(4 * group() + i)];
        pairs[4 * i] = v.x, pairs[4 * i + 1] = v.y, pairs[4 * i + 2] = v.z, pairs[4 * i + 3] = v.w;
      }
      stage_pairs<SOURCE, KIND>(pairs, out);
    }
  }
};
