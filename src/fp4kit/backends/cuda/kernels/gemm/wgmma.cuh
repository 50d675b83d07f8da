// Wraps wgmma for every N from 8 to 256. Operand A, 64 rows of 32 bytes, is in registers. Operand B, N rows of 32
// bytes, is in shared memory. The accumulators are float32.
#pragma once
#include "common/types.cuh"
#include "gemm/wgmma_operands.cuh"

// Returns the descriptor of an operand B whose rows have 128 bytes, in TMA's 128-byte swizzle. Each group of 8 rows is
// 1024 bytes from the next. A descriptor counts its address in units of 16 bytes.
DEVICE u64 smem_descriptor(u32 shared_address) {
  return u64(shared_address >> 4 & 0x3FFF) | 1ull << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define ISSUE(N, INPUTS, ACCUMULATE, SHAPE, OPTIONS)                                                          \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " ACCUMULATE ", 0;"                                            \
               "  wgmma.mma_async.sync.aligned.m64n" #N SHAPE " {" NAMES_##N "}, " INPUTS ", p, " OPTIONS "; }" \
               : ACC_##N                                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(accumulate)))

// The size of `acc` selects N. The instruction computes acc += A B^T, or acc = A B^T unless `accumulate` is set.
#define DEFINE_WGMMA(N, INPUTS, ACCUMULATE)                                                             \
  template <Kind A, Kind B>                                                                             \
  DEVICE void wgmma(float (&acc)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {                   \
    if constexpr (A == BFLOAT16) ISSUE(N, INPUTS, ACCUMULATE, "k16.f32.bf16.bf16", "1, 1, 0");          \
    if constexpr (A == FLOAT16) ISSUE(N, INPUTS, ACCUMULATE, "k16.f32.f16.f16", "1, 1, 0");             \
    if constexpr (A == E4M3) ISSUE(N, INPUTS, ACCUMULATE, "k32.f32.e4m3.e4m3", "1, 1");                 \
    if constexpr (A == E5M2 && B == E4M3) ISSUE(N, INPUTS, ACCUMULATE, "k32.f32.e5m2.e4m3", "1, 1");    \
    if constexpr (A == E5M2 && B == E5M2) ISSUE(N, INPUTS, ACCUMULATE, "k32.f32.e5m2.e5m2", "1, 1");    \
  }

DEFINE_WGMMA(8, "{%4, %5, %6, %7}, %8", "%9")
DEFINE_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13")
DEFINE_WGMMA(24, "{%12, %13, %14, %15}, %16", "%17")
DEFINE_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21")
DEFINE_WGMMA(40, "{%20, %21, %22, %23}, %24", "%25")
DEFINE_WGMMA(48, "{%24, %25, %26, %27}, %28", "%29")
DEFINE_WGMMA(56, "{%28, %29, %30, %31}, %32", "%33")
DEFINE_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_WGMMA(72, "{%36, %37, %38, %39}, %40", "%41")
DEFINE_WGMMA(80, "{%40, %41, %42, %43}, %44", "%45")
DEFINE_WGMMA(88, "{%44, %45, %46, %47}, %48", "%49")
DEFINE_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53")
DEFINE_WGMMA(104, "{%52, %53, %54, %55}, %56", "%57")
DEFINE_WGMMA(112, "{%56, %57, %58, %59}, %60", "%61")
DEFINE_WGMMA(120, "{%60, %61, %62, %63}, %64", "%65")
DEFINE_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69")
DEFINE_WGMMA(136, "{%68, %69, %70, %71}, %72", "%73")
DEFINE_WGMMA(144, "{%72, %73, %74, %75}, %76", "%77")
DEFINE_WGMMA(152, "{%76, %77, %78, %79}, %80", "%81")
DEFINE_WGMMA(160, "{%80, %81, %82, %83}, %84", "%85")
DEFINE_WGMMA(168, "{%84, %85, %86, %87}, %88", "%89")
DEFINE_WGMMA(176, "{%88, %89, %90, %91}, %92", "%93")
DEFINE_WGMMA(184, "{%92, %93, %94, %95}, %96", "%97")
DEFINE_WGMMA(192, "{%96, %97, %98, %99}, %100", "%101")
DEFINE_WGMMA(200, "{%100, %101, %102, %103}, %104", "%105")
DEFINE_WGMMA(208, "{%104, %105, %106, %107}, %108", "%109")
DEFINE_WGMMA(216, "{%108, %109, %110, %111}, %112", "%113")
DEFINE_WGMMA(224, "{%112, %113, %114, %115}, %116", "%117")
DEFINE_WGMMA(232, "{%116, %117, %118, %119}, %120", "%121")
DEFINE_WGMMA(240, "{%120, %121, %122, %123}, %124", "%125")
DEFINE_WGMMA(248, "{%124, %125, %126, %127}, %128", "%129")
DEFINE_WGMMA(256, "{%128, %129, %130, %131}, %132", "%133")
