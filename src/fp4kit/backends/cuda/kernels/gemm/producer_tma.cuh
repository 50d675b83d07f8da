// gemm's TMA producer: one thread that fills the stages with activations and codes.
//
// The activations are most of what a tile with a large BLOCK_M reads from L2. So with multicast, each CTA of a pair
// fetches every other box of them, for both. Only the two producers take part in this: each tells the other when its
// own stage is empty. A CTA waits for every byte that its peer sends it, so nothing is sent to a CTA that has exited.
#pragma once
#include "common/pdl.cuh"
#include "gemm/scheduler.cuh"

struct TensorMaps {
  TensorMap x, codes[2];
};

// While L2 has many misses outstanding, its hits get slower too, so a CTA must not ask for much at once. Both limits
// were tuned on an H100. FP8's short stages pass twice as quickly.
constexpr int PREFETCHED_K_TILES = 512 / BLOCK_K;
constexpr int MAX_STAGES_IN_FLIGHT = IN_FP8 && BLOCK_K == 128 ? 8 : 4;

// These two give a box's coordinates. To TMA, 16 rows of aiter's codes are one row, whose elements have 8 bytes.
DEVICE int code_box_column(int k_tile) { return k_tile * (CODE_LAYOUT == AITER ? 2 * CODE_ROW_BYTES : CODE_ROW_BYTES); }
DEVICE int code_box_row(int row) { return CODE_LAYOUT == AITER ? row / 16 : row; }

DEVICE void load_code_boxes(const TensorMap* maps, const Stage& stage, int k_tile, int row, int batch, u64 policy) {
  UNROLL for (int i = 0; i < CODE_BOXES; i++) {
    const u32 to = stage.address() + CODES_OFFSET + i * CODE_BOX_BYTES;
    maps[i].load(to, stage.full(), code_box_column(k_tile), code_box_row(row), batch, policy);
  }
}

// Any instruction between a stage's release and its loads adds to the memory's latency. That is why MULTICAST is a
// template parameter, and not a branch in the loop.
template <bool MULTICAST>
DEVICE void tma_producer_loop(const TensorMaps& maps, const Schedule& schedule, Stage stage, WorkUnit work, Tile tile,
                              u64 policy) {
  const u32 stage_bytes = CODE_BOXES * CODE_BOX_BYTES + X_BOXES * 128 * schedule.tile_m;
  const u32 rank = schedule.rank_in_pair();
  Stage oldest = stage;  // the first stage whose loads may not have landed
  int unchecked_stages = MAX_STAGES_IN_FLIGHT;  // So many stages are filled before the limit first applies.
  while (true) {
#pragma unroll 1
    for (int k_tile = work.first_k_tile; k_tile < work.first_k_tile + work.k_tiles; k_tile++) {
      // 1. Stay within MAX_STAGES_IN_FLIGHT. A ring that is no deeper than that is a limit by itself.
      if (unchecked_stages > 0) {
        unchecked_stages--;
      } else if (STAGES > MAX_STAGES_IN_FLIGHT) {
        oldest.wait_until_full();
        oldest.advance();
      }

      // 2. Wait for the consumers to release the stage, and tell the peer that they have.
      stage.wait_until_empty();
      stage.full().arrive_expect_tx(stage_bytes);
      if (MULTICAST) stage.peer_empty().arrive_remote(1 - rank);

      // 3. Load this CTA's own codes.
      load_code_boxes(maps.codes, stage, k_tile, tile.first_row, tile.batch, policy);

      // 4. Load x. A multicast also writes to the peer's stage, so that one must be empty too. If a k-tile has only one
      // box, the two CTAs take the k-tiles in turn.
      if (MULTICAST) stage.peer_empty().wait(stage.parity);
      UNROLL for (int i = 0; i < X_BOXES; i += 1 + MULTICAST) {
        const u32 box = MULTICAST && X_BOXES > 1 ? i + rank : i;
        const u32 to = stage.address() + box * X_BOX_BYTES;
        const u32 column = k_tile * BLOCK_K + X_BOX_K * box;
        if (MULTICAST) {
          if (X_BOXES > 1 || k_tile % 2 == rank) {
            maps.x.load_multicast(to, stage.full(), column, tile.first_token, tile.batch);
          }
        } else {
          maps.x.load(to, stage.full(), column, tile.first_token, tile.batch);
        }
      }
      stage.advance();
    }
    if (!work.advance()) return;
    tile = schedule.tile(work.tile);
  }
}

// A whole warp enters, and one elected thread does the work.
DEVICE void run_tma_producer(const TensorMaps& maps, const Schedule& schedule, Stage stage) {
  // 1. Prefetch the descriptors.
  if (elect_one()) {
    maps.x.prefetch_descriptor();
    UNROLL for (int i = 0; i < CODE_BOXES; i++) maps.codes[i].prefetch_descriptor();
  }

  // 2. Choose the weights' L2 policy. CTAs that read the same weights drift apart over several waves, and the weights
  // must then stay in L2 for the later ones.
  const bool read_again = schedule.band_m_tiles.value > 1 && schedule.tiles > schedule.workers();
  const u64 policy = read_again ? evict_normal_policy() : evict_first_policy();

  // 3. Prefetch the first codes to L2, while the previous kernel still runs.
  const WorkUnit work(schedule);
  const Tile tile = schedule.tile(work.tile);
  if (elect_one()) {
    UNROLL for (int i = 0; i < CODE_BOXES * PREFETCHED_K_TILES; i++) {
      const int k_tile = i / PROJECTIONS;
      const int column = code_box_column(work.first_k_tile + k_tile);
      if (k_tile < work.k_tiles) {
        maps.codes[i % PROJECTIONS].prefetch_to_l2(column, code_box_row(tile.first_row), tile.batch);
      }
    }
  }
  __syncwarp();
  wait_for_barrier_init(schedule);
  if (!elect_one()) return;
  pdl_wait();

  // 4. Fill stages until the CTA has no work left.
  if (schedule.multicasts()) {
    tma_producer_loop<true>(maps, schedule, stage, work, tile, policy);
  } else {
    tma_producer_loop<false>(maps, schedule, stage, work, tile, policy);
  }
}
