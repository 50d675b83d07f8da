// The geometry of gemm.cu: a block's tile, and its pipeline in shared memory.
#pragma once
#include "hopper.cuh"
#include "product.cuh"

enum Decoding : int { IN_ORDER, PERMUTED, FOLDED };  // mirrors config.Decoding; see gemm_decode.cuh

// Where PERMUTED decoding wants a token's column; see stage_tokens.cuh.
DEVICE int permuted_place(int column) {
  return (column & ~0x37) | (column & 3) << 4 | (column >> 3 & 6) | (column >> 2 & 1);
}

constexpr int CONSUMER_THREADS = 128 * WARPGROUPS, THREADS = CONSUMER_THREADS + 128;
constexpr int SCALE_WARPS = 3;
constexpr int PRODUCER_REGISTERS = 56;
constexpr int CONSUMER_REGISTERS = ((WARPGROUPS + 1) * REGISTERS - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8;

// Two "K groups" of consumers share the same rows and take the stages in turn. That makes tiles half as tall with
// no fewer warps. Their block has only one tile.
constexpr int GROUP_THREADS = CONSUMER_THREADS / K_GROUPS;
static_assert(K_GROUPS <= 2 && STAGES % K_GROUPS == 0, "a group must see every phase of its stages' barriers");

// A tile has LINES weight rows in shared memory; if gated, the gate's and then as many of the up projection.
constexpr int PROJECTIONS = GATED ? 2 : 1;
constexpr int LINES = 64 * WARPGROUPS / K_GROUPS;
constexpr int TILE_ROWS = LINES / PROJECTIONS;

// One stage holds STEP_K columns, in "batches" of 128 bytes of each token.
constexpr int BATCH_K = KIND == FLOAT8 ? 128 : 64, BATCHES = STEP_K / BATCH_K;
static_assert(BATCHES % 2 == 0, "a stage is released during the next one's first batch, and pairs halve its boxes");
constexpr int TOKEN_BOX_BYTES = TILE_TOKENS * 128;
constexpr int CODE_PITCH = STEP_K / 2;
constexpr int CODES_OFFSET = BATCHES * TOKEN_BOX_BYTES;
constexpr int MULTIPLIERS_OFFSET = CODES_OFFSET + LINES * CODE_PITCH;
constexpr int STAGE_BYTES = MULTIPLIERS_OFFSET + LINES * STEP_K / 8;
static_assert(STEP_K == 128 || STEP_K == 256, "a row of codes must be as long as a TMA swizzle");
static_assert(STAGE_BYTES % 1024 == 0, "swizzles repeat every 1024 bytes");
static_assert(STAGES >= SCALE_WARPS * K_GROUPS, "a scale warp would mistake an earlier phase of a barrier for its own");

constexpr int BARRIERS_OFFSET = STAGES * STAGE_BYTES;
constexpr int LINE_BYTES_OFFSET = BARRIERS_OFFSET + 32 * STAGES + 8;  // each scale warp has one for each line
constexpr int FACTORS_OFFSET = LINE_BYTES_OFFSET + SCALE_WARPS * LINES;
constexpr int WARP_FACTORS = KIND == FLOAT8 ? TILE_TOKENS + 16 : 0;  // see gemm_factors.cuh
static_assert(FACTORS_OFFSET + 16 * WARPGROUPS * WARP_FACTORS == SHARED_BYTES, "gemm_config.py sizes the shared memory");

struct Tile {
  u32 batch, first_token, tokens, first_row;
};

extern __shared__ __align__(1024) u8 shared[];

// Within a stage, a line's 32 codes from column 32 * group are at `code_offset(line) ^ code_group_bits(group)`.
DEVICE u32 code_offset(int line) {
  if (CODE_LAYOUT == AITER) return line / 16 * 16 * CODE_PITCH + line % 16 * 16;
  const u32 offset = line * CODE_PITCH;
  return offset ^ (offset >> 3 & CODE_PITCH - 16);  // TMA's swizzle
}
__device__ constexpr u32 code_group_bits(int group) { return group * (CODE_LAYOUT == AITER ? 256 : 16); }

// Each 32 columns of a line have a word of multipliers (gemm_scales.cuh), stored as [128 columns][line][word].
DEVICE u32 multiplier_offset(int line, int group) { return (group / 4 * LINES + line) * 16 + group % 4 * 4; }

// The line that feeds row g + 8 * half of a consumer thread's wgmma. Any assignment gives the right sums.
// This one gives a thread two adjacent outputs, to store as a pair, or both projections of a gated output.
DEVICE int own_line(u32 thread, int half) {
  const int quad = thread % GROUP_THREADS / 4;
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
  DEVICE Barrier full() const { return {base + BARRIERS_OFFSET + 32 * index}; }
  DEVICE Barrier empty() const { return {full().address + 8}; }
  DEVICE u32 excess_flag() const { return full().address + 16; }  // a word: whether any multiplier has one
  DEVICE Barrier partner_empty() const { return {full().address + 24}; }  // see gemm_boxes.cuh
  DEVICE void wait_until_full() const { full().wait(parity); }
  // Called by every thread that read the stage: racecheck does not accept one lane's arrival for its warp.
  DEVICE void release() const { empty().arrive(); }
  DEVICE void wait_until_empty() const { empty().wait(parity ^ 1); }
};

DEVICE Barrier reduction_barrier() { return {shared_address(shared) + BARRIERS_OFFSET + 32 * STAGES}; }

// A warp can only take one barrier at a time, so the consumers share the work. All must meet before the first use.
DEVICE void init_barriers(Stage stage, int warp) {
  static_assert(STAGES <= CONSUMER_THREADS / 32);
  if (warp < STAGES && elect_one()) {
    stage.advance(warp);
    stage.full().init(1 + 32);  // the TMA thread and a scale warp
    stage.empty().init(GROUP_THREADS);
    if (MAY_PAIR) stage.partner_empty().init(1);
    if (warp == 0) reduction_barrier().init(1);
    publish_barriers();
  }
  __syncwarp();
}
