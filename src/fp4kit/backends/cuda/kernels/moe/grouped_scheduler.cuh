// grouped_gemm's tile scheduler. Before it starts, each persistent CTA reads the offsets and lists its own tiles in
// shared memory. So no launch has to prepare a schedule, and no atomic counter hands out tiles.
//
// Tiles are numbered group by group, and go to the CTAs in waves. Every other wave runs backwards, which evens out the
// CTAs' work in a list of problems, which the host sorts by the size of their tiles. It does the same in an MoE layer,
// whose groups moe_permute has sorted by their size.
//
//     CTA      0   1   2   3
//     wave 0   0   1   2   3
//     wave 1   7   6   5   4
//     wave 2   8   9  10  11
#pragma once
#include "common/warp.cuh"
#include "fp8/scales.cuh"
#include "gemm/layout.cuh"
#include "moe/groups.cuh"

constexpr bool IS_LIST = MAX_PROBLEMS > 1;
constexpr u32 WGMMA_N_COUNT = BLOCK_M / WGMMA_N_STEP;
// A large group is rasterized in bands of 1024 tokens, as in gemm/scheduler.cuh. A band stays in L2 while all N passes.
constexpr u32 BAND_M_TILES = 1024 / BLOCK_M;
static_assert(MIN_WGMMA_N == WGMMA_N_STEP && K_SLICES == 1 && !MAY_MULTICAST);

// Mirrors structs.grouped_args.
struct GroupedArgs {
  LinearArgs problems[MAX_PROBLEMS];
  Strided interleaved_x;  // in 16 bits or in FP8
  Strided device_offsets;
  // These two come from moe_permute.cu. With an `order`, the offsets are known to be valid, and nothing will read the
  // outputs that belong to no group.
  Strided order, x_rows;
  Fp8Scales fp8;
  u32 listed_offsets[MAX_PROBLEMS];
  u32 groups;
  int reads_weights_again;  // whether the weights should stay in L2
  int interleaves_out;      // whether the output is K-interleaved, as the x of a following matmul

  DEVICE const u32* offsets() const {
    return IS_LIST ? listed_offsets : reinterpret_cast<const u32*>(device_offsets.data);
  }

  // A tile's `batch` is its group. In both forms, x and out have a batch stride of 0, and in a list the weights do too.
  // So the group can serve as the batch index of every tensor.
  DEVICE const LinearArgs& problem(u32 group) const { return problems[IS_LIST ? group : 0]; }
  DEVICE int k_tiles(const Tile& tile) const { return ceil_div(problem(tile.batch).k, BLOCK_K); }
  DEVICE u32 chunks(const Tile& tile) const { return ceil_div(problem(tile.batch).k, CHUNK_K); }
  // FP8 multiplies whole k-tiles, so it needs TMA's zeros past K. Stale bytes could be NaN, which no weight cancels.
  DEVICE int x_boxes(const Tile& tile) const { return IN_FP8 ? k_tiles(tile) * X_BOXES : chunks(tile); }
};

// The tiles of one group.
struct GroupTiles {
  u32 group;
  u32 first_token, tokens;
  u32 m_tiles, n_tiles;

  DEVICE GroupTiles(const LinearArgs& p, u32 group, GroupTokens rows)
      : group(group),
        first_token(IS_LIST ? 0 : rows.first),
        tokens(rows.count()),
        m_tiles((tokens + BLOCK_M - 1) / BLOCK_M),
        n_tiles(ceil_div(p.n, OUTPUT_N)) {}

  DEVICE u32 count() const { return m_tiles * n_tiles; }

  DEVICE Tile at(u32 index) const {
    // A small group skips the divisions below, whose latency would show in a short call.
    if (m_tiles == 1) return {group, first_token, tokens, index * OUTPUT_N};

    // 1. Find the tile's place in its band.
    const u32 band_start = index / (BAND_M_TILES * n_tiles) * BAND_M_TILES;
    const u32 in_band = index - band_start * n_tiles;
    const u32 band_m_tiles = min(BAND_M_TILES, m_tiles - band_start);
    const u32 m_tile = band_start + in_band % band_m_tiles;

    // 2. Spread the group's tokens evenly over its tiles, in steps of WGMMA_N_STEP. The first few get one step more.
    const u32 steps = ceil_div(tokens, WGMMA_N_STEP);
    const u32 min_steps = steps / m_tiles;
    const u32 fuller_tiles = steps % m_tiles;
    const u32 first = (m_tile * min_steps + min(m_tile, fuller_tiles)) * WGMMA_N_STEP;
    const u32 tile_tokens = min((min_steps + (m_tile < fuller_tiles)) * WGMMA_N_STEP, tokens - first);
    return {group, first_token + first, tile_tokens, in_band / band_m_tiles * OUTPUT_N};
  }
};

// This CTA's tile in each wave. The list lies after the shared memory of gemm/layout.cuh, and has MAX_WAVES entries.
// The host launches enough CTAs that no offsets can overfill it.
class TileList {
 public:
  static constexpr int OFFSET = (SHARED_BYTES + 15) / 16 * 16;
  static constexpr int END_OFFSET = OFFSET + 16 * MAX_WAVES + 4 * THREADS / 32;

  u32 size;

  // The whole CTA builds the list together. If the offsets are not valid, the list is empty.
  DEVICE TileList(const GroupedArgs& args) {
    const u32 m = args.problems[0].m;
    const u32 last_offset = args.offsets()[args.groups - 1];
    const u32* const order = IS_LIST ? nullptr : reinterpret_cast<const u32*>(args.order.data);
    u32 total_tiles = 0;
    bool valid = true;
#pragma unroll 1
    for (u32 start = 0; start < args.groups; start += THREADS) {
      // 1. Each thread takes one group and counts its tiles. Spare threads read the last group, and count none.
      const u32 place = min(start + threadIdx.x, args.groups - 1);
      const u32 group = order ? order[place] : place;
      const GroupTokens rows(args.offsets(), group);
      const GroupTiles tiles(args.problem(group), group, rows);
      const u32 count = start + threadIdx.x == place ? tiles.count() : 0;

      // 2. A prefix sum gives the number of the group's first tile. The thread lists those that fall to this CTA.
      const u32 first_tile = exclusive_sum(count, total_tiles);
      if (count > 0) add_tiles(tiles, first_tile);
      valid &= __syncthreads_and(IS_LIST || rows.is_valid(m));
    }

    // 3. Write the outputs that no tile covers, and count the list's entries.
    if (!IS_LIST && !order) fill_ungrouped_outputs(args.problems[0], valid, last_offset);
    const u32 full_waves = total_tiles / gridDim.x;
    size = warp_uniform(valid ? full_waves + (tile_in_wave(full_waves) < total_tiles) : 0);
  }

  DEVICE Tile operator[](u32 wave) const {
    const uint4 entry = entries()[wave];
    return {entry.x, entry.y, entry.z, entry.w};
  }

 private:
  static DEVICE uint4* entries() { return reinterpret_cast<uint4*>(shared + OFFSET); }

  // Returns the number of the tile that this CTA takes in a wave.
  static DEVICE u32 tile_in_wave(u32 wave) {
    return wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  // Returns `total` plus the counts of the CTA's earlier threads, and adds the counts of all its threads to `total`.
  static DEVICE u32 exclusive_sum(u32 count, u32& total) {
    u32* const warp_totals = reinterpret_cast<u32*>(entries() + MAX_WAVES);
    const u32 lane = threadIdx.x % 32;
    const u32 warp = threadIdx.x / 32;
    const u32 sum_in_warp = warp_inclusive_sum(count);
    if (lane == 31) warp_totals[warp] = sum_in_warp;
    __syncthreads();
    const u32 warp_total = lane < THREADS / 32 ? warp_totals[lane] : 0;
    const u32 before = total;
    total += __reduce_add_sync(ALL_LANES, warp_total);
    return before + __reduce_add_sync(ALL_LANES, lane < warp ? warp_total : 0) + sum_in_warp - count;
  }

  // Lists this CTA's tiles of one group, whose first tile has the number `first`.
  static DEVICE void add_tiles(const GroupTiles& tiles, u32 first) {
#pragma unroll 1
    for (u32 wave = first / gridDim.x; wave < MAX_WAVES && tile_in_wave(wave) < first + tiles.count(); wave++) {
      if (tile_in_wave(wave) < first) continue;
      const Tile tile = tiles.at(tile_in_wave(wave) - first);
      entries()[wave] = {tile.batch, tile.first_token, tile.tokens, tile.first_row};
    }
  }
};
