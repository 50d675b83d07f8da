// gemm's tile scheduler. The host chooses a `Schedule`, and each role of each CTA walks it for itself with a
// `WorkUnit`.
//
// The first `stream_k_tiles` tiles are shared by stream-K. Their k-tiles, counted through all of them, are
// "iterations", and each of the first `stream_k_workers` CTAs takes an equal range of those. That keeps every SM busy
// when the tiles are few, or would leave the last wave partly empty. The other tiles are data-parallel: persistent CTAs
// take them whole, in turn.
//
//   tiles   |       0       |       1       |       2       |       3       |       4       |
//   CTAs    |    0    |    1     |    2     |       0       |       1       |       2       |
//            '---------- stream-K ---------' '--------------- data-parallel ---------------'
//
// Split-K is the case in which every tile is shared, by exactly the `split_k` CTAs of one cluster.
//
// With multicast, the two CTAs of a cluster work on the same tokens and on adjacent rows. The schedule then counts such
// a pair as one "worker", whose tiles have twice the rows. Without multicast, a worker is one CTA.
#pragma once
#include "fp8/scales.cuh"
#include "gemm/pipeline.cuh"

// Mirrors structs.GemmSchedule. The kernel relies on these guarantees, which heuristics/gemm_config.py gives:
//   - There are no fewer stream-K workers than shared tiles, so a worker's iterations touch at most two tiles.
//   - With sliced-K, a worker has only one work unit.
//   - If the output is not plain, either all tiles are shared, or none is and each CTA takes only one.
struct Schedule {
  Strided partials;  // the workspace of stream_k.cuh
  Fp8Scales fp8;
  Divisor k_tiles;  // in one tile

  // Tiles are rasterized in "bands" of a few tiles along M, like Triton's GROUP_M. A band passes through all N before
  // the next one starts, so its activations stay in L2.
  Divisor batch_tiles;        // in one batch entry
  Divisor band_tiles;         // in one full band
  Divisor band_m_tiles;       // along M in a full band
  Divisor last_band_m_tiles;  // along M in the band after the full ones

  Divisor stream_k_workers;     // the workers that take part in the shared tiles
  Divisor stream_k_iterations;  // stream_k_tiles * k_tiles
  u32 tiles;
  u32 full_bands;
  u32 stream_k_tiles;

  // A TMA box that reaches past M is slow, so the tokens are spread evenly over the tiles. The first `shorter_tiles`
  // along M have `tile_m - 1` tokens, and the others have `tile_m`, which is also the height of a box. The rest of a
  // stage's BLOCK_M rows holds garbage, whose accumulators are never stored.
  u32 tile_m;
  u32 shorter_tiles;

  Divisor split_k;
  int plain_output;  // whether the output is PLAIN_16_BITS (epilogue.cuh).
  u32 multicast;     // 0 or 1

  DEVICE u32 multicasts() const { return MAY_MULTICAST ? multicast : 0; }
  DEVICE u32 worker() const { return blockIdx.x >> multicasts(); }
  DEVICE u32 workers() const { return gridDim.x >> multicasts(); }
  DEVICE u32 rank_in_pair() const { return blockIdx.x & multicasts(); }

  // Converts an index that counts workers, or their tiles, to one that counts CTAs, or theirs.
  DEVICE u32 index_for_cta(u32 index) const { return (index << multicasts()) + rank_in_pair(); }

  DEVICE Tile tile(u32 index) const {
    const u32 in_batch = index % batch_tiles;
    const u32 band = in_batch / band_tiles;
    const u32 in_band = in_batch % band_tiles;
    const Divisor m_tiles = band < full_bands ? band_m_tiles : last_band_m_tiles;
    const u32 m_tile = band * band_m_tiles.value + in_band % m_tiles;
    const u32 batch = index / batch_tiles;
    const u32 first_token = m_tile * tile_m - min(m_tile, shorter_tiles);
    const u32 tokens = tile_m - (m_tile < shorter_tiles);
    const u32 first_row = index_for_cta(in_band / m_tiles) * OUTPUT_N;
    return {batch, first_token, tokens, first_row};
  }

  // These two are each other's inverse. gemm_config.py keeps their products within the 31 bits that a Divisor takes.
  DEVICE u32 first_iteration_of(u32 worker) const { return stream_k_iterations.value * worker / stream_k_workers; }
  DEVICE u32 worker_of(u32 iteration) const {
    return ((iteration + 1) * stream_k_workers.value - 1) / stream_k_iterations;
  }
};

// Every role calls this before it first uses a barrier. With multicast, that includes the other CTA's barriers.
DEVICE void wait_for_barrier_init(const Schedule& schedule) {
  sync_all_roles();
  if (schedule.multicasts()) sync_cluster();
}

// A range of k-tiles within one tile. It starts as the worker's first unit, and every worker has at least one. The
// stream-K units come first, and then the whole tiles.
//
// A worker's iterations may cover the end of one tile and the start of the next. It takes the start first. Then all
// such workers read the same columns of x at the same time, which L2 serves much faster.
class WorkUnit {
 public:
  u32 tile;
  int first_k_tile, k_tiles;

  DEVICE WorkUnit(const Schedule& schedule) : schedule(schedule) {
    const u32 worker = schedule.worker();
    if (schedule.stream_k_tiles == 0 || worker >= schedule.stream_k_workers.value) {
      start_whole_tile(schedule.stream_k_tiles + worker);
      return;
    }
    const u32 first = schedule.first_iteration_of(worker);
    const u32 end = schedule.first_iteration_of(worker + 1);
    tile = (end - 1) / schedule.k_tiles;
    const u32 tile_start = tile * schedule.k_tiles.value;
    const u32 start = max(first, tile_start);
    first_k_tile = start - tile_start;
    k_tiles = end - start;
    postponed_k_tiles = start - first;
  }

  DEVICE bool is_whole_tile() const { return tile >= schedule.stream_k_tiles; }

  // Moves to the worker's next unit, and returns false if there is none. With sliced-K there is never a second one.
  DEVICE bool advance() {
    if (K_SLICES > 1) return false;
    if (postponed_k_tiles == 0) {
      start_whole_tile(is_whole_tile() ? tile + schedule.workers() : schedule.stream_k_tiles + schedule.worker());
    } else {
      tile--;
      first_k_tile = schedule.k_tiles.value - postponed_k_tiles;
      k_tiles = postponed_k_tiles;
      postponed_k_tiles = 0;
    }
    return tile < schedule.tiles;
  }

 private:
  const Schedule& schedule;
  u32 postponed_k_tiles = 0;  // those at the end of the previous tile that this worker still has to take

  DEVICE void start_whole_tile(u32 next) {
    tile = next;
    first_k_tile = 0;
    k_tiles = schedule.k_tiles.value;
  }
};
