"""How `activations="fp8"` rounds the operands of a matmul to E4M3. Hopper's kernels round to the same bits.

Each row, whether it is a token or a row of NVFP4 weights, is divided by a scale of its own and then rounded.
MXFP4 weights stay exact, because a code times a power of two needs no more bits than the code.
"""

import math

import torch

from ..core.formats import E4M3_MAX, E4M3_SMALLEST, NVFP4
from ..core.tensor import FP4Tensor
from .decoding import decoded, scale_values

_SMALLEST_TOKEN_SCALE = 2.0**-126  # With this limit, the scale's inverse is finite in float32.
# A weight row's largest block scale is brought into [32, 64), so that even the code 6 stays below 448.
_LARGEST_BLOCK_SCALE = 32.0
_EXPONENT_BITS = 0x7F800000
# E4M3 rounds a normal value by less than this share of it, which leaves room for float32's roundings too.
_RELATIVE_ERROR = 2.0**-4


def rounded(operand: torch.Tensor | FP4Tensor, scales: torch.Tensor | None = None) -> torch.Tensor:
    """The values that are multiplied, in float64. A float tensor holds tokens, and an FP4Tensor weights.

    If `operand` has only some of the columns, `scales` must be the `row_scales` of the whole rows.
    """
    if scales is None:
        scales = row_scales(operand)
    if isinstance(operand, torch.Tensor):
        return _to_e4m3(operand.float() * (torch.ones_like(scales) / scales)) * scales
    if operand.format != NVFP4.name:
        return decoded(operand, torch.float64)
    unscaled = decoded(operand._like(operand.codes, operand.scales, None), torch.float32)
    return _to_e4m3(unscaled / scales) * scales * _global_scales(operand)


def row_scales(operand: torch.Tensor | FP4Tensor) -> torch.Tensor:
    """Each row's scale, as float32 [..., 1]. It is not finite if the row is not."""
    if isinstance(operand, torch.Tensor):
        return _token_scales(operand.abs().amax(-1, keepdim=True).float())
    if operand.format != NVFP4.name:
        return operand.codes.new_ones((*operand.shape[:-1], 1), dtype=torch.float32)
    largest = scale_values(operand._scale_bytes(), NVFP4).abs().amax(-1, keepdim=True)
    power_of_two = (largest.clamp(min=E4M3_SMALLEST).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return power_of_two / _LARGEST_BLOCK_SCALE


def token_errors(sizes: torch.Tensor) -> torch.Tensor:
    """The most that rounding can change each element of tokens whose magnitudes are at most `sizes`."""
    return _RELATIVE_ERROR * sizes + E4M3_SMALLEST / 2 * _token_scales(sizes.amax(-1, keepdim=True))


def weight_errors(w: FP4Tensor) -> torch.Tensor:
    """The most that rounding can change each weight, in float64."""
    if w.format != NVFP4.name:
        return w.codes.new_zeros(w.shape, dtype=torch.float64)
    subnormal_errors = E4M3_SMALLEST / 2 * row_scales(w).double() * _global_scales(w).abs()
    return _RELATIVE_ERROR * decoded(w, torch.float64).abs() + subnormal_errors


def _token_scales(amax: torch.Tensor) -> torch.Tensor:
    # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
    scales = (amax / torch.full_like(amax, E4M3_MAX)).clamp(min=_SMALLEST_TOKEN_SCALE)
    return scales.masked_fill(amax.isinf(), math.nan)


def _global_scales(w: FP4Tensor) -> torch.Tensor:
    return (
        torch.ones((), device=w.device) if w.global_scale is None else w.global_scale.detach().unsqueeze(-1)
    )


def _to_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest, with ties to even, and saturates. The result is float64."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).double()
