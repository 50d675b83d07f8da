// The primitives that vectors.h lists, for NEON on 64-bit Arm.
#include <arm_neon.h>

#define REGISTERS 32

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Ints max_ints(Ints a, Ints b) { return vmaxq_s32(a, b); }
INLINE Ints min_ints(Ints a, Ints b) { return vminq_s32(a, b); }

// Two table look-ups give the low and the high byte of 16 weights as bfloat16. Transposes, which keep every byte in its
// lane, then join the bytes and widen four of the weights to float32.
INLINE Floats decode_codes(Words codes, int i) {
  const uint8x16_t low_table = {0, 0, 128, 192, 0, 64, 128, 192, 0, 0, 128, 192, 0, 64, 128, 192};
  const uint8x16_t high_table = {0, 63, 63, 63, 64, 64, 64, 64, 128, 191, 191, 191, 192, 192, 192, 192};
  const uint8x16_t nibbles = i % 2 ? (uint8x16_t)codes >> 4 : (uint8x16_t)codes & 15;
  const uint8x16_t low = vqtbl1q_u8(low_table, nibbles);
  const uint8x16_t high = vqtbl1q_u8(high_table, nibbles);
  const uint16x8_t pairs = (uint16x8_t)(i % 4 < 2 ? vtrn1q_u8(low, high) : vtrn2q_u8(low, high));
  const uint16x8_t zeros = {0};
  return (Floats)(i < 4 ? vtrn1q_u16(zeros, pairs) : vtrn2q_u16(zeros, pairs));
}

// A block has two words or four, so a partial vector of four lanes always has two.
INLINE Words load_partial(const u8* address, int count) { return (Words)vcombine_u8(vld1_u8(address), vdup_n_u8(0)); }

INLINE Floats lane_scales(const float* scales, Ints blocks) {
  const uint8x16_t two = vcombine_u8(vld1_u8((const u8*)scales), vdup_n_u8(0));
  return (Floats)vqtbl1q_u8(two, (uint8x16_t)(blocks * 0x04040404 + 0x03020100));
}

INLINE Ints widen_unsigned(Bytes bytes) {
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32((u32)bytes))));
}
INLINE Halves widen_signed(Bytes bytes) { return (Halves)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32((u32)bytes))); }
INLINE Words widen_halves(Halves halves) { return vmovl_u16(halves); }
INLINE Floats from_float16(Halves bits) { return vcvt_f32_f16((float16x4_t)bits); }
INLINE Halves to_float16(Floats values) { return (Halves)vcvt_f16_f32(values); }
