// Resident x: a gemv CTA puts all its columns of the activations in shared memory, as 16-bit values, before its main
// loop.
//
// The buffer is [token][k-tile] of "segments". A segment is 32 uint4, each with 8 values in the order of
// `decode_pairs`. Eight neighbouring lanes convert one segment, 32 values each.
//
// If x is aligned, cp.async first fetches all of it, as it is stored, into the segments, and the conversion then
// rewrites each segment in place. Otherwise the conversion loads its values itself. The layouts are swizzled and never
// padded, because cp.async is four times as slow unless each global line of 128 bytes goes to one line of shared
// memory.
#pragma once
#include "gemv/scheduler.cuh"

// Returns where in a converted segment lane t finds the values for its word w of codes. Flipping one bit avoids bank
// conflicts both for the readers, which have neighbouring tokens, and for the writers, whose words are 4 apart.
DEVICE u32 resident_index(u32 token, u32 t, u32 w) { return (4 * w + t) ^ (token + w / 4) % 2 * 4; }

class ResidentX {
 public:
  DEVICE ResidentX(const LinearArgs& p, const Schedule& schedule, const CtaWork& cta, uint4* buffer)
      : p(p),
        schedule(schedule),
        cta(cta),
        buffer(buffer),
        values(p.x.values, cta.batch),
        scales(p.x.scales, cta.batch) {
    values.data = materialize(values.at({cta.first_token, 0}, 0));
  }

  DEVICE void start_copies() const {
    if (!schedule.x_is_aligned) return;
    if constexpr (X_SOURCE == EXPAND_FP4) {
      start_fp4_copies();
    } else {
      start_16_bit_copies();
    }
  }

  // This thread's copies must have landed, and the whole CTA must call.
  DEVICE void convert() const {
    if (schedule.x_is_aligned) {
      // A thread converts the FP4 values that it copied itself, but 16-bit values that other threads copied.
      if (X_SOURCE != EXPAND_FP4) __syncthreads();
      write_segments([&](u32, u32 k, uint4* segment, uint4(&out)[4]) { convert_copied(k, segment, out); });
    } else {
      write_segments([&](u32 token, u32 k, uint4*, uint4(&out)[4]) {
        if constexpr (MAY_END_IN_PART) {
          uint4 halves[2][2];
          UNROLL for (int i = 0; i < 2; i++) {
            const u32 column = min(k + 16 * i, p.k - 16);
            load_and_convert<X_SOURCE, KIND>(p.x, cta.batch, cta.first_token + token, column, halves[i]);
          }
          UNROLL for (int i = 0; i < 4; i++) out[i] = halves[i / 2][i % 2];
        } else {
          load_and_convert<X_SOURCE, KIND>(p.x, cta.batch, cta.first_token + token, k, out);
        }
      });
    }
  }

 private:
  // Whether K may end in the middle of a thread's 32 values. It cannot if they are to be a block of MXFP4.
  static constexpr bool MAY_END_IN_PART = ODD_ROWS && X_SOURCE != QUANTIZE_MXFP4;

  const LinearArgs& p;
  const Schedule& schedule;
  const CtaWork& cta;
  uint4* const buffer;
  Matrix values, scales;

  // Returns which 32 values of a segment this thread converts.
  static DEVICE u32 part() { return threadIdx.x % 8; }

  // Before its conversion, a segment of 16-bit values has its uint4 in this swizzle.
  static DEVICE u32 copied_index(u32 vector) { return vector ^ vector / 8 % 4; }

  // Before its conversion, an FP4 segment has 8 uint4 of codes, and then a word of scales for each of its 8 threads.
  static DEVICE u32* scale_word(uint4* segment) { return reinterpret_cast<u32*>(segment + 8) + part(); }

  DEVICE u32 block_of(u32 k) const { return k >> (p.x.kind == NVFP4 ? 4 : 5); }

  // Calls `visit(token, the first column of this thread's part, segment)` for each of this thread's segments.
  template <typename Visit>
  DEVICE void for_each_segment(Visit visit) const {
#pragma unroll 1
    for (u32 index = threadIdx.x / 8; index < cta.tokens * cta.k_tiles; index += THREADS / 8) {
      const u32 k_tile = cta.first_k_tile + index % schedule.k_tiles;
      visit(index / schedule.k_tiles, BLOCK_K * k_tile + 32 * part(), buffer + K_TILE_VECTORS * index);
    }
  }

  DEVICE void start_fp4_copies() const {
    for_each_segment([&](u32 token, u32 k, uint4* segment) {
      if (k >= p.k) return;
      cp_async_16(shared_address(segment + part()), values.at({token, 0}, k / 2));
      cp_async_4(shared_address(scale_word(segment)), scales.at({cta.first_token + token, 0}, block_of(k) & ~3));
    });
  }

  // Each thread takes eight columns at a time, of every token.
  DEVICE void start_16_bit_copies() const {
    const u32 first_k = BLOCK_K * cta.first_k_tile;
    const u32 end_k = min(first_k + BLOCK_K * cta.k_tiles, p.k);
#pragma unroll 1
    for (u32 vector = threadIdx.x; first_k + 8 * vector < end_k; vector += THREADS) {
      u32 to = shared_address(buffer + copied_index(vector));
      const u8* from = values.data + 2 * (first_k + 8 * vector);
#pragma unroll 4
      for (u32 token = 0; token < cta.tokens; token++) {
        cp_async_16(to, from);
        to += 16 * K_TILE_VECTORS * cta.k_tiles;
        from += values.pitch;
      }
    }
  }

  // `convert_part(token, k, segment, out)` must return this thread's 32 converted values in `out`.
  template <typename ConvertPart>
  DEVICE void write_segments(ConvertPart convert_part) const {
    for_each_segment([&](u32 token, u32 k, uint4* segment) {
      // 1. Convert this thread's 32 values. Columns past K are zeros.
      uint4 out[4] = {};
      if (k < p.k) convert_part(token, k, segment, out);
      if (MAY_END_IN_PART && k + 16 == p.k) out[2] = out[3] = {};

      // 2. Once all eight lanes of the segment have read it, overwrite it.
      __syncwarp(0xFFu << (threadIdx.x & 24));
      UNROLL for (int i = 0; i < 4; i++) segment[resident_index(token, part() / 2, part() % 2 * 4 + i)] = out[i];
    });
  }

  DEVICE void convert_copied(u32 k, uint4* segment, uint4 (&out)[4]) const {
    if constexpr (X_SOURCE == EXPAND_FP4) {
      const uint4 v = segment[part()];
      const u32 codes[4] = {v.x, v.y, v.z, v.w};
      const u32 scale_bytes = *scale_word(segment) >> block_of(k) % 4 * 8;
      const float first = scale_value(p.x.kind, scale_bytes & 0xFF);
      const float second = p.x.kind == NVFP4 ? scale_value(NVFP4, scale_bytes >> 8 & 0xFF) : first;
      expand_codes<KIND>(codes, first, second, out);
    } else {
      u32 pairs[16];
      UNROLL for (int i = 0; i < 4; i++) {
        const uint4 v = segment[copied_index(4 * part() + i)];
        pairs[4 * i] = v.x;
        pairs[4 * i + 1] = v.y;
        pairs[4 * i + 2] = v.z;
        pairs[4 * i + 3] = v.w;
      }
      convert_pairs<X_SOURCE, KIND>(pairs, out);
    }
  }
};
