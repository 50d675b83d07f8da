"""From codes and scales to values."""

import torch

from ..core.formats import FORMATS, Format
from ..core.tensor import FP4Tensor
from .panels import panels, row_multiple_of


def dequantize(q: FP4Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    result = torch.empty(q.shape, dtype=dtype, device=q.device)
    for panel in panels(q.shape, row_multiple_of(q)):
        result[panel] = decoded(q[panel], torch.float32)
    return result


def decoded(q: FP4Tensor, dtype: torch.dtype) -> torch.Tensor:
    q, spec = q._plain(), FORMATS[q.format]
    codes = q.codes.view(torch.uint8)
    elements = e2m1_values(torch.stack((codes & 15, codes >> 4), -1).flatten(-2)).to(dtype)
    scales = scale_values(q.scales.view(torch.uint8), spec).to(dtype)
    values: torch.Tensor = (
        elements.unflatten(-1, (scales.shape[-1], spec.block)) * scales.unsqueeze(-1)
    ).flatten(-2)
    return values if q.global_scale is None else values * q.global_scale.detach().unsqueeze(-1)


def e2m1_values(nibbles: torch.Tensor) -> torch.Tensor:
    # With its sign and magnitude moved to these float16 bits, a code reads as its value times 2^-14.
    wide = nibbles.to(torch.int16)
    return ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16) * 2.0**14


def scale_values(scale_bytes: torch.Tensor, spec: Format) -> torch.Tensor:
    return scale_bytes.view(spec.scale_dtype).float()
