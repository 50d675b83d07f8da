// The geometry of gemm.cu: a block's tile, its pipeline in shared memory, and the order of tiles.
#pragma once
#include "hopper.cuh"
#include "product.cuh"

constexpr int CONSUMER_THREADS = 128 * WARPGROUPS, THREADS = CONSUMER_THREADS + 128;
constexpr int SCALE_WARPS = 3;

// A tile has LINES weight rows in shared memory; if gated, the gate's and then as many of the up projection.
constexpr int PROJECTIONS = GATED ? 2 : 1;
constexpr int LINES = 64 * WARPGROUPS;
constexpr int TILE_ROWS = LINES / PROJECTIONS;

// One stage holds STEP_K columns.
constexpr int TOKEN_BOX_BYTES = TILE_TOKENS * 128;  // 64 columns
constexpr int CODE_PITCH = STEP_K / 2;
constexpr int CODES_OFFSET = STEP_K / 64 * TOKEN_BOX_BYTES;
constexpr int MULTIPLIERS_OFFSET = CODES_OFFSET + LINES * CODE_PITCH;
constexpr int STAGE_BYTES = MULTIPLIERS_OFFSET + LINES * STEP_K / 8;
static_assert(STEP_K == 128 || STEP_K == 256, "a row of codes must be as long as a TMA swizzle");
static_assert(STAGE_BYTES % 1024 == 0, "swizzles repeat every 1024 bytes");
static_assert(STAGES >= SCALE_WARPS, "a scale warp would mistake an earlier phase of a barrier for its own");

constexpr int MAX_SPLIT = 8;  // the largest portable cluster
constexpr int BARRIERS_OFFSET = STAGES * STAGE_BYTES;
static_assert((TILE_TOKENS + 8 * (MAX_SPLIT - 1)) * LINES * 4 <= BARRIERS_OFFSET, "partial sums reuse the stages");
static_assert(BARRIERS_OFFSET + 16 * STAGES + 8 == SHARED_BYTES, "config.py sizes the shared memory");

extern __shared__ __align__(1024) u8 shared[];

// Within a stage, a line's 32 codes from column 32 * group are at `code_offset(line) ^ code_group_bits(group)`.
DEVICE u32 code_offset(int line) {
  if (CODE_LAYOUT == AITER) return line / 16 * 16 * CODE_PITCH + line % 16 * 16;
  const u32 offset = line * CODE_PITCH;
  return offset ^ (offset >> 3 & CODE_PITCH - 16);  // TMA's swizzle
}
__device__ constexpr u32 code_group_bits(int group) { return group * (CODE_LAYOUT == AITER ? 256 : 16); }

// Each 32 columns of a line have a word of multipliers (decode.cuh), stored as [128 columns][line][word].
DEVICE u32 multiplier_offset(int line, int group) { return (group / 4 * LINES + line) * 16 + group % 4 * 4; }

// The line that feeds row g + 8 * half of this consumer warp's wgmma. Any assignment gives the right sums.
// This one gives a thread two adjacent outputs, to store as a pair, or both projections of a gated output.
DEVICE int own_line(int half) {
  const int quad = threadIdx.x / 4;
  return GATED ? quad + half * TILE_ROWS : 2 * quad + half;
}

// A position in the ring of stages.
struct Stage {
  u32 base;  // the ring's shared address
  int index = 0;
  u32 parity = 0;

  DEVICE void advance(int count = 1) {
    index += count;
    if (index >= STAGES) index -= STAGES, parity ^= 1;
  }
  DEVICE u32 address() const { return base + index * STAGE_BYTES; }
  DEVICE Barrier full() const { return {base + BARRIERS_OFFSET + 16 * index}; }
  DEVICE Barrier empty() const { return {full().address + 8}; }
  DEVICE void wait_until_full() const { full().wait(parity); }
  DEVICE void wait_until_empty() const { empty().wait(parity ^ 1); }
};

DEVICE Barrier reduction_barrier() { return {shared_address(shared) + BARRIERS_OFFSET + 16 * STAGES}; }

// A block may have several tiles only if `split` is 1 and the output is plain.
struct Schedule {
  int split;           // blocks of a cluster, which share one tile's K
  int parts;           // staged tokens for each real one (tokens.cuh)
  int plain_output;    // 16-bit values in aligned pairs, unsplit tokens, and one global scale for all of them
};

struct Tile {
  int batch, first_token, first_row;
};

// A block's share of the work: the same steps of K in each of its tiles.
struct Work {
  u32 token_tiles, row_tiles;
  int rank, first_step, steps;
  u32 first_tile, tile_stride, tiles;

  DEVICE Work(const Product& p, const Schedule& schedule) {
    const u32 split = schedule.split, all_steps = ceil_div(p.k, STEP_K);
    token_tiles = ceil_div(p.tokens * schedule.parts, TILE_TOKENS), row_tiles = ceil_div(p.rows, TILE_ROWS);
    first_tile = blockIdx.x / split, tile_stride = gridDim.x / split, tiles = p.batches * token_tiles * row_tiles;
    rank = blockIdx.x % split;
    first_step = all_steps * rank / split, steps = all_steps * (rank + 1) / split - first_step;
  }

  // Tiles run through all rows for a band of tokens at a time, so that the band stays in L2.
  DEVICE Tile tile(u32 index) const {
    constexpr u32 BAND = 1024 / TILE_TOKENS;
    const u32 batch = index / (token_tiles * row_tiles), in_batch = index % (token_tiles * row_tiles);
    const u32 band = in_batch / (BAND * row_tiles), in_band = in_batch % (BAND * row_tiles);
    const u32 width = min(BAND, token_tiles - band * BAND);
    return {int(batch), int(band * BAND + in_band % width) * TILE_TOKENS, int(in_band / width) * TILE_ROWS};
  }
};
