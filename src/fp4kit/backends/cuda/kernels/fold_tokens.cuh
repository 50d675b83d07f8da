// Folds one token with a whole thread block. A thread holds HELD blocks of it in each pass.
//
// The token is padded with zeros to a multiple of 128 columns. Within each 128, column 32t + 8w + 4h + j goes to
// 32w + 16h + 4t + j: the order in which wgmma takes weights that lane t of a quad decodes from block t.
#pragma once
#include "encode.cuh"
#include "fold_workspace.cuh"
#include "product.cuh"

// One for each warp, in dynamic shared memory.
struct alignas(16) WarpExchange {
  u32 lines[8][32 + 4];  // 128 columns each; the padding avoids bank conflicts
  u32 largest, least;
};

// Blocks past the end of the token are zeros.
template <Kind SOURCE>
DEVICE Quantized<32> load_token_block(const Operand& x, u32 batch, u32 token, u32 block, u32 blocks) {
  Quantized<32> loaded = {};
  if (block >= blocks) return loaded;
  if constexpr (SOURCE == MXFP4) {
    if (ALIGNED) loaded.codes = reinterpret_cast<const Codes<32>*>(x.values.at(batch, token))[block];
    else load_codes(x, batch, token, 32 * block, loaded.codes.words);
    loaded.scale = ALIGNED ? x.scales.at(batch, token)[block] : *scale_address(x, batch, token, block);
    return loaded;
  } else {
    Floats<SOURCE, 32> floats;
    if (ALIGNED) {
      const uint4* first = reinterpret_cast<const uint4*>(x.values.at(batch, token)) + floats.WORDS / 4 * block;
      UNROLL for (int w = 0; w < floats.WORDS; w++) floats.bits[w] = word(first[w / 4], w % 4);
    } else {
      load_bits<floats.SIZE>(x, batch, token, 32 * block, floats.bits);
    }
    float values[32];
    floats.widen(values);
    return quantize_mxfp4(values, floats.amax(), EVEN_RULE_CARRY);
  }
}

// Called by a whole warp, whose 32 blocks go to `to`. Only the first `lines` runs of 128 columns are written.
DEVICE void store_folded(const Quantized<32>& block, u32 reference, WarpExchange& exchange, u8* to, int lines) {
  const u32 lane = threadIdx.x % 32;
  const uint2 table = fp8_table(min(reference - block.scale, MAX_DEPTH));
  UNROLL for (int w = 0; w < 4; w++) {
    const uint2 bytes = fp8_from_codes(block.codes.words[w], table);
    u32* place = &exchange.lines[lane / 4][8 * w + lane % 4];
    place[0] = bytes.x, place[4] = bytes.y;
  }
  __syncwarp();
  UNROLL for (int half = 0; half < 2; half++) {
    const int line = 4 * half + lane / 8;
    const uint4 bytes = reinterpret_cast<const uint4*>(exchange.lines[line])[lane % 8];
    if (line < lines) reinterpret_cast<uint4*>(to)[32 * half + lane] = bytes;
  }
  __syncwarp();
}

// `index` is batch * tokens + token.
DEVICE void fold_token(const LinearArgs& p, const FoldWorkspace& workspace, u32 index, int passes) {
  extern __shared__ WarpExchange exchanges[];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, blocks = u32(p.k) / 32, lines = (blocks + 3) / 4;
  const u32 batch = p.batches == 1 ? 0 : index / p.m, token = index - batch * p.m;
  const auto first_of_warp = [&](int pass, int i) { return (pass * HELD + i) * blockDim.x + 32 * warp; };
  Quantized<32> held[HELD];
  const auto load = [&](int pass) {
    UNROLL for (int i = 0; i < HELD; i++) {
      held[i] = load_token_block<KIND>(p.x, batch, token, first_of_warp(pass, i) + lane, blocks);
    }
  };
  wait_for_previous_kernel();
  const float global_scale = KIND == MXFP4 && threadIdx.x == 0 ? load_global_scale(p.x, batch, token) : 1.f;

  // Going backwards leaves the first pass in registers, so that only very long tokens are read twice.
  u32 largest = 0, least = 256;  // scale bytes: of all blocks, and of those with a nonzero code
  int pass = passes;
#pragma unroll 1
  do {
    load(--pass);
    UNROLL for (const Quantized<32>& block : held) {
      largest = max(largest, block.scale);
      if (any_nonzero(block.codes.words)) least = min(least, block.scale);
    }
  } while (pass > 0);
  largest = __reduce_max_sync(~0u, largest), least = __reduce_min_sync(~0u, least);
  if (lane == 0) exchanges[warp].largest = largest, exchanges[warp].least = least;
  __syncthreads();
  const WarpExchange& other = exchanges[min(lane, blockDim.x / 32 - 1)];
  const u32 reference = __reduce_max_sync(~0u, other.largest);

  u8* folded = workspace.at(u64(index) * (128 * lines));
#pragma unroll 1
  for (pass = 0;; load(pass)) {
    UNROLL for (int i = 0; i < HELD; i++) {
      const u32 first = first_of_warp(pass, i);
      store_folded(held[i], reference, exchanges[warp], folded + 32 * first, int(lines - first / 4));
    }
    if (++pass == passes) break;
  }

  if (warp > 0) return;
  least = __reduce_min_sync(~0u, other.least);
  if (lane == 0) {
    const RowFactor factor = row_factor(reference, global_scale);
    workspace.at<float>(workspace.token_factors)[index] = factor.value;
    workspace.at(workspace.wide_tokens)[index] = factor.overflows || least < factor.lowest_safe_byte;
  }
}
