// A layer's routing. A "slot" is one of a token's `top_k` choices of an expert.
#pragma once
#include "operand.cuh"

// Mirrors abi.Routing.
struct Routing {
  Strided ids;
  u32 id_bytes, tokens, top_k, experts;

  DEVICE u32 count() const { return tokens * top_k; }
  DEVICE const u8* address(u32 slot) const { return ids.at(0, slot / top_k, slot % top_k); }

  // Negative for an empty slot. It passes by L1, so a read before `wait_for_previous_kernel` leaves nothing stale.
  DEVICE i64 id_at(const u8* address) const {
    i64 id;
    if (id_bytes == 8) asm volatile("ld.volatile.global.s64 %0, [%1];" : "=l"(id) : "l"(address));
    else asm volatile("ld.volatile.global.s32 %0, [%1];" : "=l"(id) : "l"(address));
    return id;
  }

  DEVICE bool is_expert(i64 id) const { return u64(id) < experts; }
};
