// gemv.cu for a layer of experts with so few tokens that hardly two choose the same one. Sorting them would take
// longer than reading those experts twice, so each slot is a product of its own, and a team of blocks takes it.
//
// The LinearArgs's tokens are the slots, and its batch entries the experts. A slot without one is left unwritten.
//
// Parameters: those of gemv.cu, for one staged token.
#define EXPERTS 1
#include "gemv_tokens.cuh"
#include "gemv_warp.cuh"
#include "slots.cuh"

static_assert(TOKEN_TILES == 1 && !STREAMS_TOKENS && SOURCE != EXPAND_FP4);

// So many slots in a row as `slots_per_source` take the same row of x.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    fp4kit_slot_gemv(const __grid_constant__ LinearArgs p, const __grid_constant__ Schedule schedule,
                     const __grid_constant__ Routing slots, const u32 slots_per_source) {
  if (schedule.brief) let_next_kernel_start();
  const u32 index = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Share share(p, schedule);
  share.first_source = share.first_token / slots_per_source;
  const Run run(schedule, share, index);

  extern __shared__ __align__(128) u8 rings[];
  uint4* const staged = reinterpret_cast<uint4*>(rings + WARPS * Ring::BYTES);
  const SumsMemory memory(schedule, share, staged + share.steps * PIECE);
  Warp warp = {share, memory, index, run, {p, share, run}, {shared_address(rings) + index * Ring::BYTES}};
  const TokenStager tokens(p, schedule, share, staged);

  // The previous kernel may still write the id, so until it has ended that is good only for a prefetch.
  const u8* const id_address = slots.address(share.first_token);
  if (const i64 guess = slots.id_at(id_address); slots.is_expert(guess) && run.steps > 0) {
    WeightStream ahead = warp.stream;
    ahead.move_to_matrix(guess);
    ahead.prefetch_next();
  }
  wait_for_previous_kernel();

  const i64 id = slots.id_at(id_address);
  let_next_kernel_start();
  if (!slots.is_expert(id)) return;  // so does the whole cluster. Its row of x may never have been written.
  tokens.start_copies();
  commit_copies();
  share.batch = id;
  warp.stream.move_to_matrix(id);
  warp.start_weights();
  Epilogue epilogue(p, schedule, share, memory);
  epilogue.start_loads();
  memory.load_line_bottoms(p, share);
  wait_for_copies<DEPTH>();
  tokens.convert();
  __syncthreads();
  warp.multiply_staged(staged);
  __syncthreads();
  epilogue.store();
}
