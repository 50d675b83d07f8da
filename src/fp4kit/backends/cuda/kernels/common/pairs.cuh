// Arithmetic on pairs: two bfloat16 or two float16 values in one register.
#pragma once
#include "common/types.cuh"

template <Kind TYPE>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  if constexpr (TYPE == FLOAT16) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else if constexpr (__CUDA_ARCH__ >= 900) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    // Older chips have only a fused multiply-add for bfloat16. Adding -0 keeps the sign of every product.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  }
  return product;
}

// Multiplies both values of `pair` by the first (0) or second (1) value of `b`. The assembler turns the broadcast into
// an operand modifier, so this is one instruction.
template <Kind TYPE>
DEVICE u32 multiply_broadcast(u32 pair, u32 b, int which) {
  u32 broadcast;
  if (which == 0) {
    asm("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {lo, lo}; }" : "=r"(broadcast) : "r"(b));
  } else {
    asm("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {hi, hi}; }" : "=r"(broadcast) : "r"(b));
  }
  return multiply_pairs<TYPE>(pair, broadcast);
}

// Returns the larger magnitudes of two pairs, or of two float32. NaN is the largest, and the result's signs are
// arbitrary.
template <Kind TYPE>
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (TYPE == FLOAT32) asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (TYPE == FLOAT16) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (TYPE == BFLOAT16) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  constexpr u32 MAGNITUDES = TYPE == FLOAT32 ? 0x7FFFFFFFu : 0x7FFF7FFFu;
  a &= MAGNITUDES;
  b &= MAGNITUDES;
  if constexpr (TYPE == FLOAT32) a = max(a, b);
  if constexpr (TYPE == FLOAT16) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (TYPE == BFLOAT16) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

// Clamps the magnitudes of a bfloat16 pair to the positive `limits`, and keeps its signs.
DEVICE u32 clamp_magnitudes(u32 pair, u32 limits) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
  return pair;
#else
  asm("min.bf16x2 %0, %1, %0;" : "+r"(limits) : "r"(pair & 0x7FFF7FFFu));
  return limits | (pair & 0x80008000u);
#endif
}

DEVICE u32 round_to_pair(Kind kind, float first, float second) {
  u32 pair;
  if (kind == BFLOAT16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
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
