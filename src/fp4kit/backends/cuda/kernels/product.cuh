// The argument of every product kernel, and the float32 arithmetic between a finished sum and its output.
#pragma once
#include "operand.cuh"

// The kernels for experts define it first. Only they pay for a gating other than plain SwiGLU.
#ifndef EXPERTS
#define EXPERTS 0
#endif

struct Gating {
  float alpha, limit, shift;
};

struct Projection {
  Operand weights;
  Strided bias;
  Kind bias_kind;
};

// out[batch, token, row] = x w^T + bias; if gated, silu of the first projection times the second.
struct LinearArgs {
  Operand x;
  Projection projections[2];
  Strided out;
  Kind out_kind;
  int batches, m, n, k;
#if EXPERTS
  Gating gating;
#endif
};

struct RowTerms {
  float global_scale, bias;
};

// A row's terms in three steps, so that a kernel can take each one when it costs nothing: finding them before the
// previous kernel has ended, starting their loads after that, and using them last.
class PendingRowTerms {
 public:
  // Rows past the end get the last row's terms.
  DEVICE void find(const LinearArgs& p, int projection, u32 batch, int row) {
    const Projection& from = p.projections[projection];
    const u32 last_row = min(row, p.n - 1);
    pin(scale_address = from.weights.global_scale.at(batch, last_row));  // an absent tensor's strides are 0
    pin(bias_address = from.bias.at(batch, last_row));
  }

  DEVICE u64 addresses() const { return reinterpret_cast<u64>(scale_address) ^ reinterpret_cast<u64>(bias_address); }

  DEVICE void load(const LinearArgs& p, int projection, bool with_scale = true) {
    global_scale = 1.f, bias_bits = 0;
    const bool wide = p.projections[projection].bias_kind == FLOAT32;
    if (with_scale && scale_address) global_scale = __uint_as_float(load_global_4(scale_address));
    if (bias_address && wide) bias_bits = load_global_4(bias_address);
    if (bias_address && !wide) bias_bits = load_global_2(bias_address);
  }

  DEVICE RowTerms get(const LinearArgs& p, int projection) {
    const Kind kind = p.projections[projection].bias_kind;
    pin(global_scale), pin(bias_bits);
    return {global_scale, kind == FLOAT32 ? __uint_as_float(bias_bits) : widen_pair(kind, bias_bits).x};
  }

 private:
  const u8 *scale_address, *bias_address;
  float global_scale;
  u32 bias_bits;
};

DEVICE RowTerms load_row_terms(const LinearArgs& p, int projection, int batch, int row) {
  PendingRowTerms terms;
  terms.find(p, projection, batch, row);
  terms.load(p, projection);
  return terms.get(p, projection);
}

// `token_scale` is the token's global scale times the weights' deficit (decode.cuh). A large scale and a small
// one must apply together, and two large or two small ones in turn, or a step could leave float32's range
// where the result does not.
DEVICE float finish_sum(float sum, RowTerms terms, float token_scale) {
  const bool together = (fabsf(terms.global_scale) < 1.f) != (fabsf(token_scale) < 1.f);
  const float first = together ? terms.global_scale * token_scale : terms.global_scale;
  return fmaf(sum * first, together ? 1.f : token_scale, terms.bias);
}

DEVICE float swiglu(const LinearArgs& p, float gate, float up) {
#if EXPERTS
  const auto [alpha, limit, shift] = p.gating;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
  up += shift;
#else
  constexpr float alpha = 1.f;
#endif
  const float decay = __expf(-fabsf(alpha * gate));  // cannot overflow
  return gate * __fdividef(gate < 0.f ? decay : 1.f, 1.f + decay) * up;
}

DEVICE void store_output(const LinearArgs& p, u8* address, float value) { store_float(p.out_kind, address, value); }

DEVICE void store_output(const LinearArgs& p, int batch, int token, int row, float value) {
  store_output(p, p.out.at(batch, token, row), value);
}
