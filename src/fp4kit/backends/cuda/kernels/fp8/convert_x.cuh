// Converts one token to FP8 (convert.cuh) with a whole CTA.
//
// The token is padded with zeros to whole chunks of 128 columns. Each chunk is reordered to match the weights, of which
// lane t of a quad decodes all of block t (gemm/weight_decoder.cuh):
//
//     column    32 t + 8 w + 4 h + j      Lane t decodes it, from its word w, as byte j of register h.
//     position  32 w + 16 h + 4 t + j     Instruction w of the chunk expects it there.
#pragma once
#include "common/linear_args.cuh"
#include "common/pdl.cuh"
#include "fp8/workspace.cuh"
#include "quantize/encode.cuh"

// Each warp has one of these in dynamic shared memory.
struct alignas(16) WarpBuffer {
  u32 chunks[8][32 + 4];  // The padding avoids bank conflicts.
  u32 max_scale, min_scale;
};

// Loads one block of the token as MXFP4. Blocks past the token's end are zeros.
template <Kind TYPE>
DEVICE Quantized<32> load_token_block(const Operand& x, u32 batch, u32 token, u32 block, u32 blocks) {
  Quantized<32> loaded = {};
  if (block >= blocks) return loaded;
  if constexpr (TYPE == MXFP4) {
    if (ALIGNED) {
      loaded.codes = reinterpret_cast<const Codes<32>*>(x.values.at(batch, token))[block];
    } else {
      load_codes(x, batch, token, 32 * block, loaded.codes.words);
    }
    loaded.scale = ALIGNED ? x.scales.at(batch, token)[block] : *scale_address(x, batch, token, block);
    return loaded;
  } else {
    Floats<TYPE, 32> floats;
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

// Converts a warp's 32 blocks, which are 8 chunks, and stores the first `chunks` of those at `to`. They pass through
// shared memory, so that the reordered stores are still coalesced.
DEVICE void store_as_fp8(const Quantized<32>& block, u32 max_scale, WarpBuffer& buffer, u8* to, int chunks) {
  const u32 lane = threadIdx.x % 32;
  const uint2 table = fp8_table(min(max_scale - block.scale, MAX_FP8_SHIFT));
  UNROLL for (int w = 0; w < 4; w++) {
    const uint2 bytes = fp8_from_codes(block.codes.words[w], table);
    u32* position = &buffer.chunks[lane / 4][8 * w + lane % 4];
    position[0] = bytes.x;
    position[4] = bytes.y;
  }
  __syncwarp();
  UNROLL for (int half = 0; half < 2; half++) {
    const int chunk = 4 * half + lane / 8;
    const uint4 bytes = reinterpret_cast<const uint4*>(buffer.chunks[chunk])[lane % 8];
    if (chunk < chunks) reinterpret_cast<uint4*>(to)[32 * half + lane] = bytes;
  }
  __syncwarp();
}

// `index` is batch * M + token.
DEVICE void convert_token(const LinearArgs& p, const Fp8Workspace& workspace, u32 index, int passes) {
  extern __shared__ WarpBuffer buffers[];
  const u32 warp = threadIdx.x / 32;
  const u32 lane = threadIdx.x % 32;
  const u32 blocks = u32(p.k) / 32;
  const u32 chunks = (blocks + 3) / 4;
  const u32 batch = p.batches == 1 ? 0 : index / p.m;
  const u32 token = index - batch * p.m;
  // Returns the block that the warp's lane 0 holds as its `i`th in one pass.
  const auto first_block_of = [&](int pass, int i) { return (pass * BLOCKS_PER_THREAD + i) * blockDim.x + 32 * warp; };
  Quantized<32> held[BLOCKS_PER_THREAD];
  const auto load_pass = [&](int pass) {
    UNROLL for (int i = 0; i < BLOCKS_PER_THREAD; i++) {
      held[i] = load_token_block<KIND>(p.x, batch, token, first_block_of(pass, i) + lane, blocks);
    }
  };
  pdl_wait();
  const float global_scale = KIND == MXFP4 && threadIdx.x == 0 ? load_global_scale(p.x, batch, token) : 1.f;

  // 1. Find the largest scale byte of all blocks, and the smallest of those with a nonzero code. The passes go
  // backwards, so the first one is still in registers for step 3, and only very long tokens are read twice.
  u32 max_scale = 0;
  u32 min_scale = 256;
  int pass = passes;
#pragma unroll 1
  do {
    load_pass(--pass);
    UNROLL for (const Quantized<32>& block : held) {
      max_scale = max(max_scale, block.scale);
      if (any_nonzero(block.codes.words)) min_scale = min(min_scale, block.scale);
    }
  } while (pass > 0);

  // 2. Reduce them within each warp, and then across the warps.
  max_scale = __reduce_max_sync(ALL_LANES, max_scale);
  min_scale = __reduce_min_sync(ALL_LANES, min_scale);
  if (lane == 0) {
    buffers[warp].max_scale = max_scale;
    buffers[warp].min_scale = min_scale;
  }
  __syncthreads();
  const WarpBuffer& other = buffers[min(lane, blockDim.x / 32 - 1)];
  const u32 token_max_scale = __reduce_max_sync(ALL_LANES, other.max_scale);

  // 3. Convert and store the blocks.
  u8* out = workspace.at(u64(index) * (128 * chunks));
  pass = 0;
#pragma unroll 1
  while (true) {
    UNROLL for (int i = 0; i < BLOCKS_PER_THREAD; i++) {
      const u32 first = first_block_of(pass, i);
      store_as_fp8(held[i], token_max_scale, buffers[warp], out + 32 * first, int(chunks - first / 4));
    }
    if (++pass == passes) break;
    load_pass(pass);
  }

  // 4. Store the token's row scale, and whether it is lossy.
  if (warp > 0) return;
  min_scale = __reduce_min_sync(ALL_LANES, other.min_scale);
  if (lane == 0) {
    const RowScale scale = row_scale_of(token_max_scale, global_scale);
    workspace.at<float>(workspace.token_scales)[index] = scale.value;
    workspace.at(workspace.lossy_tokens)[index] = scale.overflows || min_scale < scale.lowest_safe_byte;
  }
}
