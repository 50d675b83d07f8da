// The warps of gemm.cu that fill its stages with multipliers.
//
// TMA cannot fetch scales, whose rows often do not start on 16 bytes. Ordinary loads can, in any layout, and the
// same warps turn them into a word for each 32 columns: NVFP4's two multipliers, MXFP4's multiplier and excess
// (window.cuh), or for FP8 the depth (fold.cuh).
#pragma once
#include "fold.cuh"
#include "gemm_schedule.cuh"
#include "window.cuh"

// Scales that count relative to their row need its reference (fold.cuh) or its window's bottom (window.cuh).
constexpr bool RELATIVE_SCALES = FORMAT == MXFP4 && KIND != BFLOAT16;

constexpr int SCALES_PER_STEP = STEP_K / block_size(FORMAT);
constexpr int LOAD_BYTES = SCALE_WIDTH < SCALES_PER_STEP ? SCALE_WIDTH : SCALES_PER_STEP;
constexpr int LANES_PER_LINE = SCALES_PER_STEP / LOAD_BYTES, LINES_PER_LOAD = 32 / LANES_PER_LINE;
constexpr int SCALE_LOADS = LINES / LINES_PER_LOAD;
// As many as the registers hold.
constexpr int MOST_IN_FLIGHT = LOAD_BYTES <= 4 && SCALE_LAYOUT == PLAIN && !RELATIVE_SCALES ? 24 : 12;
constexpr int LOADS_IN_FLIGHT = SCALE_LOADS <= MOST_IN_FLIGHT ? SCALE_LOADS : SCALE_LOADS % 12 == 0 ? 12 : 8;
static_assert(SCALE_LOADS % LOADS_IN_FLIGHT == 0 && LOADS_IN_FLIGHT % PROJECTIONS == 0);

// The projections take turns, so that each of the loads in flight has its own at compile time.
struct LoadPlace {
  int projection, tile_row;  // of the first lane

  DEVICE LoadPlace(int first, int index)
      : projection(index % PROJECTIONS), tile_row((first / PROJECTIONS + index / PROJECTIONS) * LINES_PER_LOAD) {}
  DEVICE int line() const { return projection * TILE_ROWS + tile_row; }
};

// The hint brings the scales of later steps to L2 in the same DRAM burst.
DEVICE uint4 load_scales(const u8* address) {
  uint4 v = {};
#define LOAD(TYPE, TARGET)                                     \
  asm volatile("ld.global.L2::128B." TYPE " " TARGET ", [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address))
  if constexpr (LOAD_BYTES == 16) LOAD("v4.u32", "{%0, %1, %2, %3}");
  if constexpr (LOAD_BYTES == 8) LOAD("v2.u32", "{%0, %1}");
  if constexpr (LOAD_BYTES == 4) LOAD("u32", "%0");
  if constexpr (LOAD_BYTES == 2) LOAD("u16", "%0");
  if constexpr (LOAD_BYTES == 1) LOAD("u8", "%0");
#undef LOAD
  return v;
}

// Past the last row or column, the last one is read again. The codes there are zeros.
DEVICE const u8* scale_source(const LinearArgs& p, const Tile& tile, int projection, u32 line, u32 column) {
  const auto row = scale_row_place(SCALE_LAYOUT, min(tile.first_row + line, p.n - 1));
  const u32 within = min(column, u32(p.k) / block_size(FORMAT) - LOAD_BYTES);
  return Matrix(p.projections[projection].weights.scales, tile.batch).at(row, scale_column(SCALE_LAYOUT, within));
}

DEVICE void load_line_bytes(const LinearArgs& p, const Strided* references, const Tile& tile, u8* line_bytes) {
  u32 lane = threadIdx.x % 32;
  pin(lane);  // or the compiler keeps every load's address in registers
  __syncwarp();
  UNROLL for (int first = 0; first < LINES; first += 32) {
    const u32 projection = first / TILE_ROWS, row = tile.first_row + first % TILE_ROWS + lane;
    line_bytes[first + lane] = KIND == FLOAT8 ? *references[projection].at(tile.batch, 0, min(row, p.n - 1))
                                              : row_window_bottom(p, projection, tile.batch, row);
  }
  __syncwarp();
}

DEVICE u32 scale_byte(const uint4& scales, int index) {
  return __byte_perm(word(scales, index / 4), 0, byte_selector(index % 4));
}

// Without EXCESS, the MXFP4 scales must lie inside their window.
template <bool EXCESS>
DEVICE void store_multipliers(u8* to, const uint4& scales, u32 line_byte) {
  const auto multipliers = [&](int group) {
    if constexpr (FORMAT == NVFP4) return nvfp4_multipliers<KIND>(word(scales, group / 2) >> group % 2 * 16);
    else if constexpr (KIND == FLOAT8) return min(line_byte - scale_byte(scales, group), MAX_DEPTH);
    else if constexpr (EXCESS) return multiplier_and_excess<KIND>(scale_byte(scales, group), line_byte);
    else return multiplier_and_one<KIND>(scale_byte(scales, group) - line_byte);
  };
  constexpr int GROUPS = LOAD_BYTES * block_size(FORMAT) / 32;
  if constexpr (GROUPS == 0) *reinterpret_cast<u16*>(to) = multipliers(0);
  if constexpr (GROUPS == 1) *reinterpret_cast<u32*>(to) = multipliers(0);
  if constexpr (GROUPS == 2) *reinterpret_cast<uint2*>(to) = {multipliers(0), multipliers(1)};
  UNROLL for (int i = 0; i + 4 <= GROUPS; i += 4) {
    *reinterpret_cast<uint4*>(to + multiplier_offset(0, i)) =
        uint4{multipliers(i), multipliers(i + 1), multipliers(i + 2), multipliers(i + 3)};
  }
}

// A lane's part in turning one step's scales into multipliers.
class ScaleLane {
 public:
  DEVICE ScaleLane(const LinearArgs& p, int scale_warp)
      : p(p), line_bytes(shared + LINE_BYTES_OFFSET + scale_warp * LINES), own_line(threadIdx.x % 32 / LANES_PER_LINE),
        own_column(threadIdx.x % LANES_PER_LINE * LOAD_BYTES) {
    const int own_k = own_column * block_size(FORMAT);
    own_offset = MULTIPLIERS_OFFSET + multiplier_offset(own_line, own_k / 32) + own_k % 32 / 8;
  }

  // The scale warps take whole stages in turn, so each has that many steps to hide its loads. `step` is this one's
  // next, counted from the segment's first, and afterwards from the next segment's.
  DEVICE void fill_segment(const Strided* references, const Tile& tile, int first_step, int steps, int& step,
                           Stage& stage) const {
    for (; step < steps; step += SCALE_WARPS, stage.advance(SCALE_WARPS)) {
      fill(references, tile, first_step + step, step < SCALE_WARPS, stage);
      stage.full().arrive();
    }
    step -= steps;
  }

  DEVICE void fill(const Strided* references, const Tile& tile, int step, bool new_tile, const Stage& stage) const {
    u32 highest = 0;  // in the window
#pragma unroll 1
    for (int first = 0; first < SCALE_LOADS; first += LOADS_IN_FLIGHT) {
      uint4 scales[LOADS_IN_FLIGHT];
      u32 first_line = own_line;
      pin(first_line);  // or the compiler keeps every load's address in registers
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) scales[i] = load(tile, step, {first, i}, first_line);
      if (first == 0) {
        if (RELATIVE_SCALES && new_tile) load_line_bytes(p, references, tile, line_bytes);
        stage.wait_until_empty();
      }
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        const u32 bottom = line_byte({first, i});
        store_multipliers<false>(place(stage, {first, i}), scales[i], bottom);
        UNROLL for (int j = 0; j < LOAD_BYTES; j++) highest = max(highest, scale_byte(scales[i], j) - bottom);
      }
    }
    if constexpr (FORMAT == MXFP4 && KIND != FLOAT8) {
      const bool excess = __any_sync(~0u, highest > WINDOW_TOP<KIND>);
#pragma unroll 1
      for (int i = 0; excess && i < SCALE_LOADS; i++) {
        store_multipliers<true>(place(stage, {0, i}), load(tile, step, {0, i}, own_line), line_byte({0, i}));
      }
      if (threadIdx.x % 32 == 0) store_shared_4(stage.excess_flag(), excess);
    }
  }

 private:
  const LinearArgs& p;
  u8* const line_bytes;
  const u32 own_line, own_column;
  u32 own_offset;

  DEVICE uint4 load(const Tile& tile, int step, LoadPlace at, u32 first_line) const {
    const u32 column = step * SCALES_PER_STEP + own_column;
    return load_scales(scale_source(p, tile, at.projection, at.tile_row + first_line, column));
  }
  DEVICE u32 line_byte(LoadPlace at) const { return RELATIVE_SCALES ? line_bytes[at.line() + own_line] : 0; }
  DEVICE u8* place(const Stage& stage, LoadPlace at) const {
    return shared + stage.index * STAGE_BYTES + own_offset + multiplier_offset(at.line(), 0);
  }
};

// Run by SCALE_WARPS warps.
DEVICE void produce_multipliers(const LinearArgs& p, const Schedule& schedule, Stage stage, int scale_warp) {
  const ScaleLane lane(p, scale_warp);
  Work work(schedule);
  Tile tile = schedule.tile(work.tile);
  for (int line = 32 * scale_warp + threadIdx.x % 32; line < LINES; line += 32 * SCALE_WARPS) {
    prefetch_to_l2(scale_source(p, tile, line / TILE_ROWS, line % TILE_ROWS, work.first_step * SCALES_PER_STEP));
    if (has_row_windows(FORMAT, KIND)) prefetch_to_l2(scale_source(p, tile, line / TILE_ROWS, line % TILE_ROWS, 0));
  }
  __syncwarp();
  wait_for_barriers(schedule);
  wait_for_previous_kernel();

  stage.advance(scale_warp);
  for (int step = scale_warp;; tile = schedule.tile(work.tile)) {
    lane.fill_segment(schedule.references, tile, work.first_step, work.steps, step, stage);
    if (!work.advance()) return;
  }
}
