// gemm's scale producer: three warps that fill the stages with multipliers (common/decode.cuh).
//
// TMA cannot fetch the scales, because their rows often do not start on 16 bytes. Ordinary loads can, in any layout.
// The same warps also convert the scales, so that the consumers need not. Each 32 columns of a row become one word:
//
//   NVFP4          The multipliers of its two blocks.
//   MXFP4          The block's multiplier and its excess (common/scale_window.cuh).
//   In FP8         What leads to each block's table (fp8/tables.cuh).
//
// The warps take whole stages in turn, so each has the time of three k-tiles to hide its loads' latency.
#pragma once
#include "common/pdl.cuh"
#include "common/scale_window.cuh"
#include "fp8/tables.cuh"
#include "gemm/producer_codes.cuh"
#include "gemm/scheduler.cuh"

// In FP8, and for MXFP4 in float16, a scale counts relative to a byte that belongs to its row. In float16, this "row
// base" is the base of the row's window.
constexpr bool HAS_ROW_BASES = IN_FP8 || has_row_windows(FORMAT, KIND);

// One load instruction of the warp covers the k-tile's scales of ROWS_PER_LOAD rows, and a stage takes LOADS of them.
constexpr int SCALES_PER_K_TILE = BLOCK_K / block_size(FORMAT);
constexpr int LOAD_BYTES = SCALE_ALIGNMENT < SCALES_PER_K_TILE ? SCALE_ALIGNMENT : SCALES_PER_K_TILE;
constexpr int LANES_PER_ROW = SCALES_PER_K_TILE / LOAD_BYTES;
constexpr int ROWS_PER_LOAD = 32 / LANES_PER_ROW;
constexpr int LOADS = BLOCK_N / ROWS_PER_LOAD;

// A lane keeps as many loads in flight as a producer's registers can hold, or two thirds of that if it divides LOADS.
constexpr bool LOADS_ARE_CHEAP = LOAD_BYTES <= 4 && SCALE_LAYOUT == PLAIN && !HAS_ROW_BASES;
constexpr int FEW_IN_FLIGHT = SCALE_LAYOUT == AITER ? 4 : 6;  // aiter's addresses take the most registers.
constexpr int MAX_IN_FLIGHT = PRODUCER_REGISTERS < 56 ? FEW_IN_FLIGHT : LOADS_ARE_CHEAP ? 24 : 12;
constexpr int LOADS_IN_FLIGHT = LOADS <= MAX_IN_FLIGHT ? LOADS : MAX_IN_FLIGHT * (LOADS % MAX_IN_FLIGHT ? 2 : 3) / 3;
static_assert(LOADS % LOADS_IN_FLIGHT == 0 && LOADS_IN_FLIGHT % PROJECTIONS == 0);

// The rows that load number `first + index` of a stage covers. Loads alternate between the projections, so an unrolled
// `index` alone tells the compiler which projection it is.
struct LoadRows {
  int projection;
  int first_row;  // counted from the tile's first

  DEVICE LoadRows(int first, int index)
      : projection(index % PROJECTIONS), first_row((first / PROJECTIONS + index / PROJECTIONS) * ROWS_PER_LOAD) {}
  DEVICE int first_smem_row() const { return projection * OUTPUT_N + first_row; }
};

// Loads LOAD_BYTES scales. The L2 hint fetches the scales of later k-tiles in the same DRAM burst.
DEVICE uint4 load_scales(const u8* address) {
  uint4 v = {};
#define LOAD(TYPE, DESTINATION)                                     \
  asm volatile("ld.global.L2::128B." TYPE " " DESTINATION ", [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address))
  if constexpr (LOAD_BYTES == 16) LOAD("v4.u32", "{%0, %1, %2, %3}");
  if constexpr (LOAD_BYTES == 8) LOAD("v2.u32", "{%0, %1}");
  if constexpr (LOAD_BYTES == 4) LOAD("u32", "%0");
  if constexpr (LOAD_BYTES == 2) LOAD("u16", "%0");
  if constexpr (LOAD_BYTES == 1) LOAD("u8", "%0");
#undef LOAD
  return v;
}

// Returns the address of a load. Past N or K it is that of the last row or the last scales, which is harmless, because
// the codes past K are zeros, and the rows past N are never stored.
DEVICE const u8* scale_source(const LinearArgs& p, const Tile& tile, int projection, u32 row_in_tile, u32 block) {
  const auto row = scale_row_place(SCALE_LAYOUT, min(tile.first_row + row_in_tile, p.n - 1));
  const u32 clamped_block = min(block, u32(p.k) / block_size(FORMAT) - LOAD_BYTES);
  const Matrix scales(p.projections[projection].weights.scales, tile.batch);
  return scales.at(row, scale_column(SCALE_LAYOUT, clamped_block));
}

// Fills the warp's own table of row bases for a new tile.
DEVICE void load_row_bases(const LinearArgs& p, const Fp8Scales& fp8, const Tile& tile, u8* row_bases) {
  u32 lane = threadIdx.x % 32;
  pin(lane);  // Without this, the compiler would hoist every load's offset out of the main loop, into registers.
  __syncwarp();
  UNROLL for (int first = 0; first < BLOCK_N; first += 32) {
    const u32 projection = first / OUTPUT_N;
    const u32 row = tile.first_row + first % OUTPUT_N + lane;
    row_bases[first + lane] = IN_FP8 ? fp8.row(tile.batch, min(row, p.n - 1), projection)->base
                                     : row_window_base(p, projection, tile.batch, row);
  }
  __syncwarp();
}

DEVICE u32 scale_byte(const uint4& scales, int index) {
  return __byte_perm(word(scales, index / 4), 0, byte_selector(index % 4));
}

// Returns the word for the `k32`th 32 columns of one load. Without EXCESS, MXFP4's scales must lie inside their window.
template <bool EXCESS>
DEVICE u32 multiplier_word(const uint4& scales, int k32, u32 row_base) {
  if constexpr (FORMAT == NVFP4) {
    const u32 two_bytes = word(scales, k32 / 2) >> k32 % 2 * 16;
    return IN_FP8 ? nvfp4_table_offsets(two_bytes, row_base) : nvfp4_multipliers<KIND>(two_bytes);
  } else if constexpr (IN_FP8) {
    return mxfp4_upper_table(scale_byte(scales, k32), row_base);
  } else if constexpr (EXCESS) {
    return multiplier_and_excess<KIND>(scale_byte(scales, k32), row_base);
  } else {
    return multiplier_and_one<KIND>(scale_byte(scales, k32) - row_base);
  }
}

// Converts the scales of one load, and stores their words with the widest stores that fit.
template <bool EXCESS>
DEVICE void store_multipliers(u8* to, const uint4& scales, u32 row_base) {
  const auto word_at = [&](int k32) { return multiplier_word<EXCESS>(scales, k32, row_base); };
  constexpr int WORDS = LOAD_BYTES * block_size(FORMAT) / 32;  // 0 for a single NVFP4 scale, which is half a word
  if constexpr (WORDS == 0) *reinterpret_cast<u16*>(to) = word_at(0);
  if constexpr (WORDS == 1) *reinterpret_cast<u32*>(to) = word_at(0);
  if constexpr (WORDS == 2) *reinterpret_cast<uint2*>(to) = {word_at(0), word_at(1)};
  UNROLL for (int i = 0; i + 4 <= WORDS; i += 4) {
    *reinterpret_cast<uint4*>(to + multiplier_offset(0, i)) =
        uint4{word_at(i), word_at(i + 1), word_at(i + 2), word_at(i + 3)};
  }
}

// One lane of a scale warp.
class ScaleProducer {
 public:
  DEVICE ScaleProducer(const LinearArgs& p, int scale_warp)
      : p(p),
        row_bases(shared + ROW_BASES_OFFSET + scale_warp * BLOCK_N),
        lane_row(threadIdx.x % 32 / LANES_PER_ROW),
        lane_block(threadIdx.x % LANES_PER_ROW * LOAD_BYTES) {
    const int lane_k = lane_block * block_size(FORMAT);
    lane_offset = MULTIPLIERS_OFFSET + multiplier_offset(lane_row, lane_k / 32) + lane_k % 32 / 8;
  }

  // Fills every SCALE_WARPSth stage of one work unit. `next` is this warp's next k-tile. On entry it counts from this
  // unit's first k-tile, and on return from the following unit's, so the turns carry on from one unit to the next.
  DEVICE void fill_unit(const Fp8Scales& fp8, const Tile& tile, int first_k_tile, int k_tiles, int& next,
                        Stage& stage) const {
    while (next < k_tiles) {
      if (ODD_ROWS) copy_codes(p, tile, first_k_tile + next, stage);
      fill_stage(fp8, tile, first_k_tile + next, /*new_tile=*/next < SCALE_WARPS, stage);
      stage.full().arrive();
      next += SCALE_WARPS;
      stage.advance(SCALE_WARPS);
    }
    next -= k_tiles;
  }

 private:
  const LinearArgs& p;
  u8* const row_bases;
  const u32 lane_row, lane_block;  // where this lane's scales start within one load
  u32 lane_offset;                 // where their multipliers go within a stage, for the load that starts at smem row 0

  DEVICE void fill_stage(const Fp8Scales& fp8, const Tile& tile, int k_tile, bool new_tile,
                         const Stage& stage) const {
    u32 max_window_offset = 0;
#pragma unroll 1
    for (int first = 0; first < LOADS; first += LOADS_IN_FLIGHT) {
      // 1. Start the loads. They go to registers, so they need not wait for the stage.
      uint4 scales[LOADS_IN_FLIGHT];
      u32 row = lane_row;
      pin(row);  // Without this, the compiler would hoist every load's address out of the loop, into registers.
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) scales[i] = load(tile, k_tile, {first, i}, row);

      // 2. Wait for the consumers to release the stage.
      if (first == 0) {
        if (HAS_ROW_BASES && new_tile) load_row_bases(p, fp8, tile, row_bases);
        stage.wait_until_empty();
      }

      // 3. Convert and store the scales, on the assumption that all of them lie inside their windows.
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        const u32 base = row_base({first, i});
        store_multipliers<false>(destination(stage, {first, i}), scales[i], base);
        UNROLL for (int j = 0; j < LOAD_BYTES; j++) {
          max_window_offset = max(max_window_offset, scale_byte(scales[i], j) - base);
        }
      }
    }

    // 4. If one did not, fill the stage again with excesses. Either way, tell the consumers which it was.
    if constexpr (FORMAT == MXFP4 && !IN_FP8) {
      const bool has_excess = __any_sync(ALL_LANES, max_window_offset > MAX_WINDOW_OFFSET<KIND>);
#pragma unroll 1
      for (int i = 0; has_excess && i < LOADS; i++) {
        store_multipliers<true>(destination(stage, {0, i}), load(tile, k_tile, {0, i}, lane_row), row_base({0, i}));
      }
      if (threadIdx.x % 32 == 0) store_shared_4(stage.excess_flag(), has_excess);
    }
  }

  DEVICE uint4 load(const Tile& tile, int k_tile, LoadRows rows, u32 row_in_load) const {
    const u32 block = k_tile * SCALES_PER_K_TILE + lane_block;
    return load_scales(scale_source(p, tile, rows.projection, rows.first_row + row_in_load, block));
  }

  DEVICE u32 row_base(LoadRows rows) const { return HAS_ROW_BASES ? row_bases[rows.first_smem_row() + lane_row] : 0; }

  DEVICE u8* destination(const Stage& stage, LoadRows rows) const {
    return shared + stage.index * STAGE_BYTES + lane_offset + multiplier_offset(rows.first_smem_row(), 0);
  }
};

DEVICE void run_scale_producer(const LinearArgs& p, const Schedule& schedule, Stage stage, int scale_warp) {
  // 1. Prefetch the first scales to L2, while the previous kernel still runs. A row's window comes from its first
  // scales.
  const ScaleProducer producer(p, scale_warp);
  WorkUnit work(schedule);
  Tile tile = schedule.tile(work.tile);
  for (int smem_row = 32 * scale_warp + threadIdx.x % 32; smem_row < BLOCK_N; smem_row += 32 * SCALE_WARPS) {
    const int projection = smem_row / OUTPUT_N;
    const int row = smem_row % OUTPUT_N;
    prefetch_to_l2(scale_source(p, tile, projection, row, work.first_k_tile * SCALES_PER_K_TILE));
    if (has_row_windows(FORMAT, KIND)) prefetch_to_l2(scale_source(p, tile, projection, row, 0));
  }
  __syncwarp();
  wait_for_barrier_init(schedule);
  pdl_wait();

  // 2. Fill stages until the CTA has no work left.
  stage.advance(scale_warp);
  int next_k_tile = scale_warp;
  while (true) {
    producer.fill_unit(schedule.fp8, tile, work.first_k_tile, work.k_tiles, next_k_tile, stage);
    if (!work.advance()) return finish_code_copies();
    tile = schedule.tile(work.tile);
  }
}
