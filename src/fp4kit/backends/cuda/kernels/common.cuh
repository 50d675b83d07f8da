// Integer names and the PTX instructions that every kernel uses. No toolkit header is included anywhere.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

#define NOT_A_NUMBER __uint_as_float(0x7FC00000u)

// TARGET is the architecture whose design runs, such as 80 or 100. In a rehearsal it differs from __CUDA_ARCH__,
// which says what instructions there are.
#define USES_CLUSTERS (TARGET == 90)
constexpr bool CONVERTS_E2M1 = TARGET >= 100;

// These two mirror the enumerations in abi.py.
enum Kind : int { BFLOAT16, FLOAT16, FLOAT32, NVFP4, MXFP4, FLOAT8 };
enum Layout : int { PLAIN, CUBLAS, AITER };

__device__ constexpr bool is_fp4(Kind kind) { return kind == NVFP4 || kind == MXFP4; }
__device__ constexpr int block_size(Kind format) { return format == NVFP4 ? 16 : 32; }
__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Division by a launch's constant, for dividends below 2^31. An ordinary one takes a warp over 100 clocks, which
// shows in kernels of a few microseconds. Mirrors structs.Divisor.
struct Divisor {
  u32 value, multiplier, shift;
};
DEVICE u32 operator/(u32 n, const Divisor& d) { return u64(n) * d.multiplier >> d.shift; }
DEVICE u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }

// Programmatic dependent launch: a kernel starts while the one before it in the stream still runs. That one
// may be writing any of our inputs, weights too, so until `wait_for_previous_kernel` we only prefetch to L2,
// which is coherent. For the same reason no load is `ld.global.nc`: the assembler moves those above the wait.
#if __CUDA_ARCH__ >= 900
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else  // driver.py asks for no overlap
DEVICE void let_next_kernel_start() {}
DEVICE void wait_for_previous_kernel() {}
#endif
// In straight code the assembler lifts that wait above the work that was meant to overlap it. This one, for a whole
// block, cannot pass the work that `values` take.
template <typename... Values>
DEVICE void wait_for_previous_kernel_after(Values... values) {
  __syncthreads_or(((u64)values ^ ...) != 0);
  wait_for_previous_kernel();
}
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Of the warp's values up to and with this lane's.
DEVICE u32 sum_through_lane(u32 sum) {
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, sum, distance);
    sum += threadIdx.x % 32 >= distance ? earlier : 0;
  }
  return sum;
}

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

DEVICE void store_shared_4(u32 address, u32 value) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE u32 load_shared_2(u32 address) {
  u32 v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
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

// For bytes that are read once. Streaming with it measures about 10% faster.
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

DEVICE void copy_16_async(u32 to_shared, const void* from, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               ::"r"(to_shared), "l"(from), "l"(policy) : "memory");
}

DEVICE void copy_16_async(u32 to_shared, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to_shared), "l"(from) : "memory");
}

// `bytes` is 16, or 0 for zeros.
DEVICE void copy_or_zero_16_async(u32 to_shared, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to_shared), "l"(from), "r"(bytes) : "memory");
}

DEVICE void copy_4_async(u32 to_shared, const void* from) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;"
               ::"r"(to_shared), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a value's definition or use across the neighbouring asm statements.
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
template <typename T>
DEVICE void pin(T*& pointer) { asm volatile("" : "+l"(pointer)); }
template <typename T>
DEVICE void pin_global(T*& pointer) {
  pin(pointer);
  __builtin_assume(__isGlobal(pointer));  // or its loads and stores become generic ones
}

// The same value, which the assembler must now keep in a register rather than compute later or again.
// Called by a whole warp.
template <typename T>
DEVICE T kept(T value) { return __shfl_xor_sync(~0u, value, 0); }
template <typename T>
DEVICE T* kept(T* global_pointer) {
  T* const same = reinterpret_cast<T*>(__shfl_xor_sync(~0u, reinterpret_cast<u64>(global_pointer), 0));
  __builtin_assume(__isGlobal(same));
  return same;
}

template <typename Vector>
DEVICE auto word(const Vector& v, int index) { return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w; }

DEVICE void add(float4& total, const float4& part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}

// A "pair" is two bfloat16 or two float16 values in one register, the first in the low half.
template <Kind KIND>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  if constexpr (KIND == FLOAT16) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  else if constexpr (__CUDA_ARCH__ >= 900) asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));  // -0 changes no sign
  return product;
}

// The larger magnitudes of two pairs, or of two float32, with any signs. NaN is the largest.
template <Kind KIND>
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (KIND == FLOAT32) asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  else if constexpr (KIND == FLOAT16) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  constexpr u32 MAGNITUDES = KIND == FLOAT32 ? 0x7FFFFFFFu : 0x7FFF7FFFu;
  a &= MAGNITUDES, b &= MAGNITUDES;
  if constexpr (KIND == FLOAT32) a = max(a, b);
  else if constexpr (KIND == FLOAT16) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

// A bfloat16 pair, with its magnitudes cut down to the positive `limits`.
DEVICE u32 clamp_magnitudes(u32 pair, u32 limits) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
  return pair;
#else
  asm("min.bf16x2 %0, %1, %0;" : "+r"(limits) : "r"(pair & 0x7FFF7FFFu));
  return limits | (pair & 0x80008000u);
#endif
}

// Both values times one half of `b`. The assembler folds the choice of half into the multiplication.
template <Kind KIND>
DEVICE u32 multiply_by_half(u32 pair, u32 b, int half) {
  u32 twice;
  if (half == 0) asm("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {lo, lo}; }" : "=r"(twice) : "r"(b));
  else asm("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {hi, hi}; }" : "=r"(twice) : "r"(b));
  return multiply_pairs<KIND>(pair, twice);
}

DEVICE u32 round_to_pair(Kind kind, float first, float second) {
  u32 pair;
  if (kind == BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE float2 widen_pair(Kind kind, u32 pair) {
  if (kind == BFLOAT16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000u)};
  float2 v;
  asm("{ .reg .f16 lo, hi; mov.b32 {lo, hi}, %2; cvt.f32.f16 %0, lo; cvt.f32.f16 %1, hi; }"
      : "=f"(v.x), "=f"(v.y)
      : "r"(pair));
  return v;
}
