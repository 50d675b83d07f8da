// slot_gemv: one matmul of an MoE layer that has so few tokens that two of them seldom choose the same expert.
//
// Sorting such tokens by expert would take longer than reading an expert twice now and then. So each slot (routing.cuh)
// is a gemv of its own, with one token and its own CTAs, which read the slot's id to find their weights. The warps'
// roles, the shared memory and the bounds are those of gemv/gemv.cu, with resident x.
//
// In the LinearArgs, M counts the slots and the batch entries are the experts. The output row of a slot that has no
// expert is left unwritten.
//
// Parameters: those of gemv/gemv.cu.
#define MOE 1
#include "common/warp.cuh"
#include "gemv/mainloop.cuh"
#include "gemv/x_resident.cuh"
#include "moe/routing.cuh"

static_assert(M_TILES == 1 && !STREAMS_X && X_SOURCE != EXPAND_FP4);

// `slots_per_x_row` consecutive slots read the same row of x. That is top_k for gate and up, and 1 for down.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    fp4kit_slot_gemv(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule,
                     const __grid_constant__ Routing routing, const u32 slots_per_x_row) {
  if (schedule.is_short) pdl_launch_dependents();

  // 1. Set up as gemv does, for expert 0.
  const u32 warp_index = warp_uniform(threadIdx.x / 32);
  CtaWork cta(p, schedule);
  cta.first_x_row = cta.first_token / slots_per_x_row;
  const WarpWork work(schedule, cta, warp_index);
  extern __shared__ __align__(128) u8 shared[];
  uint4* const x_buffer = reinterpret_cast<uint4*>(shared + WARPS * Ring::BYTES);
  const EpilogueMemory memory(schedule, cta, x_buffer + cta.k_tiles * K_TILE_VECTORS);
  Warp warp = {cta, memory, warp_index, work, WeightIterator(p, cta, work),
               Ring(shared_address(shared) + warp_index * Ring::BYTES)};
  const ResidentX x(p, schedule, cta, x_buffer);

  // 2. Read the id early. The previous kernel may still be writing it, so this value is good only for a prefetch.
  const u8* const id_address = routing.address(cta.first_token);
  const i64 guess = routing.load_id(id_address);
  if (routing.is_expert(guess) && work.steps > 0) {
    WeightIterator ahead = warp.weights;
    ahead.move_to_batch(guess);
    ahead.prefetch_next();
  }
  pdl_wait();

  // 3. Read the id again. If the slot has no expert, the whole cluster leaves, and so never reads its row of x, which
  // may never have been written.
  const i64 id = routing.load_id(id_address);
  pdl_launch_dependents();
  if (!routing.is_expert(id)) return;

  // 4. Move to the expert, and start all loads.
  x.start_copies();
  cp_async_commit();
  cta.batch = id;
  warp.weights.move_to_batch(id);
  warp.fill_ring();
  Epilogue epilogue(p, schedule, cta, memory);
  epilogue.start_loads();
  memory.load_window_bases(p, cta);

  // 5. Convert x, and run the main loop.
  cp_async_wait<STAGES>();
  x.convert();
  __syncthreads();
  warp.mainloop_resident(x_buffer);

  // 6. Add up the warps' partials, and store the outputs.
  __syncthreads();
  epilogue.store();
}
