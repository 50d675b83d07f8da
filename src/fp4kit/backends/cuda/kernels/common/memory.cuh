// Loads, stores, cache policies and cp.async. The number in a function's name is the bytes that it moves.
//
// Shared memory is addressed by 32-bit offsets, as the instructions take them. The loads are volatile, so they stay in
// the order in which they are written: behind the wait that makes their data valid, and well ahead of their use.
#pragma once
#include "common/types.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE uint4 load_shared_16(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address));
  return v;
}

DEVICE uint2 load_shared_8(u32 address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address));
  return v;
}

DEVICE u32 load_shared_4(u32 address) {
  u32 v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
}

DEVICE u32 load_shared_2(u32 address) {
  u32 v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
}

DEVICE u32 load_shared_1(u32 address) {
  u32 v;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
}

DEVICE void store_shared_4(u32 address, u32 value) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE u32 load_global_4(const void* address) {
  u32 v;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(v) : "l"(address));
  return v;
}

DEVICE u32 load_global_2(const void* address) {
  u32 v;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(v) : "l"(address));
  return v;
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// This L2 policy suits bytes that are read only once. Streaming with it measures about 10% faster.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE u64 evict_normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE uint4 load_streaming(const void* address, u64 policy) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "l"(policy));
  return v;
}

// Drops a line of 128 bytes from L2 without writing it back. Its bytes are undefined afterwards.
DEVICE void discard_from_l2(const void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

DEVICE void cp_async_16(u32 to_shared, const void* from, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               ::"r"(to_shared), "l"(from), "l"(policy) : "memory");
}

DEVICE void cp_async_16(u32 to_shared, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to_shared), "l"(from) : "memory");
}

// Given an `if` round each copy, the assembler would branch, and add three idle instructions to each.
DEVICE void cp_async_16_if(bool wanted, u32 to_shared, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
               ::"r"(to_shared), "l"(from), "r"(u32(wanted)) : "memory");
}

// Copies if `source_bytes` is 16, and writes zeros if it is 0.
DEVICE void cp_async_16_or_zeros(u32 to_shared, const void* from, u32 source_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(to_shared), "l"(from), "r"(source_bytes) : "memory");
}

// Copies if `source_bytes` is 8, and writes zeros if it is 0.
DEVICE void cp_async_8_or_zeros(u32 to_shared, const void* from, u32 source_bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;"
               ::"r"(to_shared), "l"(from), "r"(source_bytes) : "memory");
}

DEVICE void cp_async_4(u32 to_shared, const void* from) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(to_shared), "l"(from) : "memory");
}

DEVICE void cp_async_4_if(bool wanted, u32 to_shared, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }"
               ::"r"(to_shared), "l"(from), "r"(u32(wanted)) : "memory");
}

// Closes a group of this thread's copies. An empty group counts too.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the newest PENDING groups of this thread are still in flight.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
