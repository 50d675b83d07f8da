"""Facts about NVFP4 and MXFP4."""

from dataclasses import dataclass

import torch

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
E2M1_MAX = 6.0

E4M3_MAX = 448.0
E4M3_SMALLEST = 2.0**-9
E4M3_ONE_BYTE = 0x38
E4M3_NAN_BYTE = 0x7F
E8M0_NAN_BYTE = 0xFF

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ID_DTYPES = (torch.int32, torch.int64)
CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)

# An MXFP4 rule rounds the block maximum's exponent up when adding this to its float32 bits carries into it.
MX_RULE_CARRY = {
    "even": 1 << 21,  # mantissa >= 1.75
    "floor": 0,
    "ceil": (1 << 23) - 1,  # mantissa > 1
    "rceil": (1 << 22) - 1,  # mantissa > 1.5
}


@dataclass(frozen=True)
class Format:
    name: str
    block: int
    scale_dtype: torch.dtype
    rules: tuple[str, ...]  # The first one is the default.

    def __reduce__(self) -> str:
        """Formats are compared by identity, so a copy or a pickle must lead back to the module's own."""
        return self.name.upper()


NVFP4 = Format("nvfp4", 16, torch.float8_e4m3fn, ("nearest", "mse"))
MXFP4 = Format("mxfp4", 32, torch.float8_e8m0fnu, (*MX_RULE_CARRY, "mse"))
FORMATS = {format.name: format for format in (NVFP4, MXFP4)}
SCALE_DTYPES = (torch.uint8, *(format.scale_dtype for format in FORMATS.values()))

FP8 = "fp8"
ACTIVATIONS = (*FORMATS, FP8)  # the values of the option `activations`
