// How grouped_gemm.cu deals its tiles to its blocks. Each block lists its own in shared memory before it starts.
//
// Tiles are counted group by group, and dealt in rounds, every other one backwards. That evens out the blocks' work
// where the groups come largest first.
#pragma once
#include "gemm_tile.cuh"
#include "groups.cuh"

constexpr bool LISTED = PRODUCTS > 1;
constexpr u32 WIDTHS = TILE_TOKENS / WIDTH_STEP;
constexpr u32 BAND_TILES = 1024 / TILE_TOKENS;  // so many tiles' tokens stay in L2 while all rows pass
static_assert(NARROWEST == WIDTH_STEP && K_GROUPS == 1 && !MAY_PAIR);

// Mirrors structs.groups_of.
struct Groups {
  LinearArgs products[PRODUCTS];
  Strided staged, device_offsets;
  u32 listed_offsets[PRODUCTS];
  u32 count;
  int reads_weights_again;
  int permutes_out;  // for a product with PERMUTED decoding that takes it as its tokens

  DEVICE const u32* offsets() const {
    return LISTED ? listed_offsets : reinterpret_cast<const u32*>(device_offsets.data);
  }
  // A listed product has no batch strides, so its group may stand for a batch entry all the same.
  DEVICE const LinearArgs& product(u32 group) const { return products[LISTED ? group : 0]; }
  DEVICE int steps(const Tile& tile) const { return ceil_div(product(tile.batch).k, STEP_K); }
  DEVICE u32 batches(const Tile& tile) const { return ceil_div(product(tile.batch).k, BATCH_K); }
};

// One group, cut into tiles. Its tokens are dealt evenly, in units of WIDTH_STEP.
struct GroupTiles {
  u32 group, first_token, tokens, token_tiles, row_tiles;

  DEVICE GroupTiles(const LinearArgs& p, u32 group, Rows rows)
      : group(group), first_token(LISTED ? 0 : rows.first), tokens(rows.count()),
        token_tiles((tokens + TILE_TOKENS - 1) / TILE_TOKENS), row_tiles(ceil_div(p.n, TILE_ROWS)) {}

  DEVICE u32 count() const { return token_tiles * row_tiles; }

  DEVICE Tile at(u32 index) const {
    if (token_tiles == 1) return {group, first_token, tokens, index * TILE_ROWS};  // no division delays a short call
    const u32 band_start = index / (BAND_TILES * row_tiles) * BAND_TILES, in_band = index - band_start * row_tiles;
    const u32 band_width = min(BAND_TILES, token_tiles - band_start), token_tile = band_start + in_band % band_width;
    const u32 units = ceil_div(tokens, WIDTH_STEP), fewest = units / token_tiles, fuller = units % token_tiles;
    const u32 first = (token_tile * fewest + min(token_tile, fuller)) * WIDTH_STEP;
    const u32 own_tokens = min((fewest + (token_tile < fuller)) * WIDTH_STEP, tokens - first);
    return {group, first_token + first, own_tokens, in_band / band_width * TILE_ROWS};
  }
};

// It follows the shared memory of gemm_tile.cuh, and the host launches so many blocks that none has over MOST_ROUNDS.
class TileList {
 public:
  u32 size;

  // Called by the whole block, whose threads each take a group. With wrong offsets, the list is empty.
  DEVICE TileList(const Groups& groups) {
    const u32 tokens = groups.products[0].m;
    const u32 last_offset = groups.offsets()[groups.count - 1];
    u32 total = 0;
    bool valid = true;
#pragma unroll 1
    for (u32 start = 0; start < groups.count; start += THREADS) {
      const u32 group = min(start + threadIdx.x, groups.count - 1);
      const Rows rows(groups.offsets(), group);
      const GroupTiles tiles(groups.product(group), group, rows);
      const u32 count = start + threadIdx.x == group ? tiles.count() : 0, first = running_sum(count, total);
      if (count > 0) add_own(tiles, first);
      valid &= __syncthreads_and(LISTED || rows.is_valid(tokens));
    }
    if (!LISTED) fill_other_outputs(groups.products[0], valid, last_offset);
    const u32 full_rounds = total / gridDim.x;
    size = __shfl_sync(~0u, valid ? full_rounds + (own_tile(full_rounds) < total) : 0, 0);
  }

  DEVICE Tile operator[](u32 round) const {
    const uint4 entry = entries()[round];
    return {entry.x, entry.y, entry.z, entry.w};
  }

 private:
  static DEVICE uint4* entries() { return reinterpret_cast<uint4*>(shared + (SHARED_BYTES + 15) / 16 * 16); }

  static DEVICE u32 own_tile(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  // `total` plus the earlier threads' counts. Then it adds all of them to `total`.
  static DEVICE u32 running_sum(u32 count, u32& total) {
    u32* const of_warps = reinterpret_cast<u32*>(entries() + MOST_ROUNDS);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u32 sum = sum_through_lane(count);
    if (lane == 31) of_warps[warp] = sum;
    __syncthreads();
    const u32 of_warp = lane < THREADS / 32 ? of_warps[lane] : 0, before = total;
    total += __reduce_add_sync(~0u, of_warp);
    return before + __reduce_add_sync(~0u, lane < warp ? of_warp : 0) + sum - count;
  }

  static DEVICE void add_own(const GroupTiles& tiles, u32 first) {
#pragma unroll 1
    for (u32 round = first / gridDim.x; round < MOST_ROUNDS && own_tile(round) < first + tiles.count(); round++) {
      if (own_tile(round) < first) continue;
      const Tile tile = tiles.at(own_tile(round) - first);
      entries()[round] = {tile.batch, tile.first_token, tile.tokens, tile.first_row};
    }
  }
};
