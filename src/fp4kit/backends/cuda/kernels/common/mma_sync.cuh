// The warp-wide matrix instruction, which every chip from Ampere on has.
#pragma once
#include "common/types.cuh"

// Adds the product of 16 x 16 values of A and 16 x 8 of B to `acc`.
template <Kind TYPE>
DEVICE void mma(float (&acc)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(NAME)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (TYPE == BFLOAT16) MMA("bf16");
  if constexpr (TYPE == FLOAT16) MMA("f16");
#undef MMA
}
