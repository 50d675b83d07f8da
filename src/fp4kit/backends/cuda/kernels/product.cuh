// The argument of every product kernel, and the float32 arithmetic between a finished sum and its output.
#pragma once
#include "operand.cuh"

struct Projection {
  Operand weights;
  Strided bias;
  Kind bias_kind;
};

// out[batch, token, row] = x w^T + bias; if gated, silu of the first projection times the second.
struct Product {
  Operand x;
  Projection projections[2];
  Strided out;
  Kind out_kind;
  int batches, tokens, rows, k;
};

struct RowTerms {
  float global_scale, bias;
};

// Rows past the end get the last row's terms.
DEVICE RowTerms load_row_terms(const Product& p, int projection, int batch, int row) {
  const Projection& from = p.projections[projection];
  row = min(row, p.rows - 1);
  RowTerms terms = {load_global_scale(from.weights, batch, row), 0.f};
  if (from.bias.data) {
    const u8* bias = from.bias.at(batch, row);
    terms.bias = from.bias_kind == FLOAT32 ? *reinterpret_cast<const float*>(bias)
                                           : widen_pair(from.bias_kind, *reinterpret_cast<const u16*>(bias)).x;
  }
  return terms;
}

// `token_scale` is the token's global scale times the weights' deficit (decode.cuh). A large scale and a small
// one must apply together, and two large or two small ones in turn, or a step could leave float32's range
// where the result does not.
DEVICE float finish_sum(float sum, RowTerms terms, float token_scale) {
  const bool together = (fabsf(terms.global_scale) < 1.f) != (fabsf(token_scale) < 1.f);
  const float first = together ? terms.global_scale * token_scale : terms.global_scale;
  return fmaf(sum * first, together ? 1.f : token_scale, terms.bias);
}

DEVICE float swiglu(float gate, float up) {
  const float decay = __expf(-fabsf(gate));  // cannot overflow
  return gate * __fdividef(gate < 0.f ? decay : 1.f, 1.f + decay) * up;
}

DEVICE void store_output(const Product& p, int batch, int token, int row, float value) {
  u8* address = p.out.at(batch, token, row);
  if (p.out_kind == FLOAT32) *reinterpret_cast<float*>(address) = value;
  else *reinterpret_cast<u16*>(address) = round_to_pair(p.out_kind, value, 0.f);
}
