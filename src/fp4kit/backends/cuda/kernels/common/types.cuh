// The types and macros that every kernel uses. No file includes a toolkit header, so NVRTC alone can compile them.
//
// Every matmul here is out[M, N] = x[M, K] w[N, K]^T, and the kernels use these words for its parts:
//   token   One row of the activations x, so an index along M.
//   row     One row of the weights w, so an index along N. It becomes a column of the output. Only the general tensor
//           views of operand.cuh, `Strided` and `Extent`, use "row" and "column" for the axes of any tensor.
//   column  An index along K.
//   code    One 4-bit E2M1 number. Two codes share a byte, and the first is in the low half.
//   block   The 16 (NVFP4) or 32 (MXFP4) consecutive codes that share a scale. A thread block is always a "CTA".
//   global scale  A float32 factor on top of the block scales. Its strides make it one for the whole tensor, or one for
//           each row or token.
//   pair    Two bfloat16 or float16 values in one register. The first is in the low half.
//   lane (g, t)  Lane 4 * g + t of a warp, as in the PTX manual's fragment layouts. Four lanes with one g are a quad.
//
// A kernel's compile-time parameters are macros, which jit/compiler.py defines. Each .cu file lists its own. A template
// parameter must never have the name of one of them, or the preprocessor would replace it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

#define NOT_A_NUMBER __uint_as_float(0x7FC00000u)

constexpr u32 ALL_LANES = ~0u;

// TARGET is the architecture whose design runs, such as 80 or 100, and __CUDA_ARCH__ says which instructions exist.
// They differ in a "rehearsal", in which one chip runs another chip's design for testing.
#define USES_CLUSTERS (TARGET == 90)
constexpr bool CONVERTS_E2M1 = TARGET >= 100;

// These two enumerations mirror those in abi.py.
enum Kind : int { BFLOAT16, FLOAT16, FLOAT32, NVFP4, MXFP4, E4M3, E5M2 };
enum Layout : int { PLAIN, CUBLAS, AITER };

__device__ constexpr bool is_fp4(Kind kind) { return kind == NVFP4 || kind == MXFP4; }
__device__ constexpr bool is_fp8(Kind kind) { return kind == E4M3 || kind == E5M2; }
__device__ constexpr int block_size(Kind format) { return format == NVFP4 ? 16 : 32; }
__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Divides by a constant of the launch with a multiplication and a shift, for dividends below 2^31. An ordinary
// division takes a warp over 100 clocks, which shows in kernels of a few microseconds. Mirrors structs.Divisor.
struct Divisor {
  u32 value, multiplier, shift;
};
DEVICE u32 operator/(u32 n, const Divisor& d) { return u64(n) * d.multiplier >> d.shift; }
DEVICE u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }

// Indexes a uint4 or a float4.
template <typename Vector>
DEVICE auto word(const Vector& v, int index) {
  return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w;
}

DEVICE void add(float4& total, const float4& part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}
