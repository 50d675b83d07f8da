// The argument of every matmul kernel, and the float32 arithmetic that turns a finished accumulator into an output.
#pragma once
#include "common/compiler_hints.cuh"
#include "common/memory.cuh"
#include "common/operand.cuh"

// The MoE kernels define this before they include anything. Only they pay for a gating other than plain SwiGLU.
#ifndef MOE
#define MOE 0
#endif

struct Gating {
  float alpha, limit, shift;
};

struct Projection {
  Operand weights;
  Strided bias;
  Kind bias_kind;
};

// out[batch, token, row] = x w^T + bias. A "gated" matmul has two projections, gate and up, and its output is
// silu(gate) * up. Mirrors abi.LinearArgs.
struct LinearArgs {
  Operand x;
  Projection projections[2];
  Strided out;
  Kind out_kind;
  int batches, m, n, k;
#if MOE
  Gating gating;
#endif
};

// What the epilogue needs of one weight row.
struct ScaleAndBias {
  float global_scale, bias;
};

// Loads a row's global scale and bias in three steps, so that a kernel can take each step when it costs nothing. It
// computes the addresses before `pdl_wait`, starts the loads before its main loop, and reads the values after that.
class ScaleAndBiasLoader {
 public:
  // Rows past N get the last row's values. An absent tensor has strides of 0, so its address stays null.
  DEVICE void locate(const LinearArgs& p, int projection, u32 batch, int row) {
    const Projection& from = p.projections[projection];
    const u32 clamped_row = min(row, p.n - 1);
    scale_address = from.weights.global_scale.at(batch, clamped_row);
    pin(scale_address);
    bias_address = from.bias.at(batch, clamped_row);
    pin(bias_address);
  }

  // After `locate`, this names a scale that stands in for the row's global scale.
  DEVICE void replace_scale(const float* scale) { scale_address = reinterpret_cast<const u8*>(scale); }

  // Returns a value that depends on all the work of `locate`, for `pdl_wait_after`.
  DEVICE u64 dependency() const { return reinterpret_cast<u64>(scale_address) ^ reinterpret_cast<u64>(bias_address); }

  DEVICE void start_loads(const LinearArgs& p, int projection, bool with_scale = true) {
    global_scale = 1.f;
    bias_bits = 0;
    const bool is_float32 = p.projections[projection].bias_kind == FLOAT32;
    if (with_scale && scale_address) global_scale = __uint_as_float(load_global_4(scale_address));
    if (bias_address && is_float32) bias_bits = load_global_4(bias_address);
    if (bias_address && !is_float32) bias_bits = load_global_2(bias_address);
  }

  DEVICE ScaleAndBias get(const LinearArgs& p, int projection) {
    const Kind kind = p.projections[projection].bias_kind;
    // Without the pins, the compiler could convert the bias right after its load, and the warp would stall there.
    pin(global_scale);
    pin(bias_bits);
    return {global_scale, kind == FLOAT32 ? __uint_as_float(bias_bits) : widen_pair(kind, bias_bits).x};
  }

 private:
  const u8* scale_address;
  const u8* bias_address;
  float global_scale;
  u32 bias_bits;
};

DEVICE ScaleAndBias load_scale_and_bias(const LinearArgs& p, int projection, int batch, int row) {
  ScaleAndBiasLoader loader;
  loader.locate(p, projection, batch, row);
  loader.start_loads(p, projection);
  return loader.get(p, projection);
}

// Returns acc * row.global_scale * x_scale + row.bias. `x_scale` is the token's global scale times `residual_scale`.
//
// If one scale is large and the other small, they are multiplied with each other first. If both are large or both
// small, they apply one after the other. In any other order, an intermediate could leave float32's range although the
// result does not.
DEVICE float apply_scales_and_bias(float acc, ScaleAndBias row, float x_scale) {
  const bool together = (fabsf(row.global_scale) < 1.f) != (fabsf(x_scale) < 1.f);
  const float first = together ? row.global_scale * x_scale : row.global_scale;
  return fmaf(acc * first, together ? 1.f : x_scale, row.bias);
}

// Returns gate * sigmoid(alpha * gate) * up. The MoE kernels first replace `gate` by min(gate, limit), and `up` by
// clamp(up, -limit, limit) + shift. The dense kernels have alpha = 1.
DEVICE float swiglu(const LinearArgs& p, float gate, float up) {
#if MOE
  const auto [alpha, limit, shift] = p.gating;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
  up += shift;
#else
  constexpr float alpha = 1.f;
#endif
  // The exponent is never positive, so the exponential cannot overflow.
  const float decay = __expf(-fabsf(alpha * gate));
  return gate * __fdividef(gate < 0.f ? decay : 1.f, 1.f + decay) * up;
}

DEVICE void store_output(const LinearArgs& p, u8* address, float value) { store_float(p.out_kind, address, value); }

DEVICE void store_output(const LinearArgs& p, int batch, int token, int row, float value) {
  store_output(p, p.out.at(batch, token, row), value);
}
