"""Decodes FP4 codes and scale bytes to floats, exactly, with integer instructions that every GPU has.

An E2M1 code has the bits s e e m. Put s on a float's sign, e e on its two lowest exponent bits, and m on its
highest mantissa bit. The float then equals the code's value times a fixed power of two, which one
multiplication removes. That holds for the subnormal code 0.5 too, since it becomes a subnormal float.

    float16    s 000ee m000000000     the code's value times 2^-14
    bfloat16   s 000000ee m000000     the code's value times 2^-126

Triton's integers are signed, so a mask with bit 31 set is written as a negative number.
"""

import triton
import triton.language as tl

from .operands import NVFP4


@triton.jit
def decode_scales(scale_bytes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns the scales as float32."""
    byte = scale_bytes.to(tl.int32)
    if FORMAT == NVFP4:
        # Triton has no E4M3 type before sm_89, so the byte's fields are moved into a float32 like a code's.
        tiny = ((byte & 0x7F) << 20 | byte >> 7 << 31).to(tl.float32, bitcast=True)
        values = tl.where(byte & 0x7F == 0x7F, float("nan"), tiny * 2.0**120)
    else:
        # An E8M0 byte is a float32's exponent, except that 0xFF is NaN and 0 is the subnormal 2^-127.
        bits = tl.where(byte == 0xFF, 0x7FC00000, tl.maximum(byte << 23, 0x00400000))
        values = bits.to(tl.float32, bitcast=True)
    return values


@triton.jit
def decode_codes(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Turns [rows, bytes] into [rows, 2 * bytes] values. Both floats of a byte are built in one register."""
    byte = codes.to(tl.int32)
    if TYPE == tl.float16:
        # The multiplications move each nibble to bits 9 to 12 of its half. Adding 0x7000 then carries its
        # sign from bit 12 to bit 15, and the mask 0x8E008E00 clears the bits in between.
        pairs = ((byte * 0x1001 & 0x000F000F) * 0x200 + 0x70007000) & -0x71FF7200
        tiny = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
        values = tiny * tl.full((), 2.0**14, tl.float16)
    else:
        # The multiplication moves each magnitude to bits 6 to 8 of its half. The addition carries the second
        # sign to bit 31, the shift moves the first to bit 15, and the mask 0x81C081C0 clears all else.
        pairs = (byte * 0x00040040 + 0x7E000000 | byte << 12) & -0x7E3F7E40
        tiny = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
        values = tiny * tl.full((), 2.0**126, tl.bfloat16)
    return values.to(TYPE)


@triton.jit
def decode_and_scale(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Returns each code's value times its block's scale, in the dtype of `scales`, which are [rows, blocks].

    That dtype may be float16 only for NVFP4, since MXFP4's range exceeds float16's.
    """
    ROWS: tl.constexpr = scales.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    COLUMNS: tl.constexpr = 2 * codes.shape[1]
    blocks = decode_codes(codes, scales.dtype).reshape(ROWS, BLOCKS, COLUMNS // BLOCKS)
    return (blocks * scales[:, :, None]).reshape(ROWS, COLUMNS)


@triton.jit
def decoded_dot(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    acc: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Returns `acc + a b^T` for two FP4 tiles, by way of bfloat16, and so without FP4 tensor cores."""
    a_values = decode_and_scale(a, decode_scales(a_scales, FORMAT).to(tl.bfloat16))
    b_values = decode_and_scale(b, decode_scales(b_scales, FORMAT).to(tl.bfloat16))
    return tl.dot(a_values, b_values.T, acc)
