"""The gradient of a matmul with respect to its activations."""

from collections.abc import Callable
from typing import Any

import torch

from ..core.problems import InputGradient
from ..core.tensor import FP4Tensor
from ..core.torch_internals import is_any_autocast_enabled
from . import decoding
from .matmul import groups

_Dequantize = Callable[[FP4Tensor, torch.dtype], torch.Tensor]


def input_gradient(problem: InputGradient, dequantize: _Dequantize = decoding.dequantize) -> torch.Tensor:
    """Dequantizes one matrix at a time for torch's own matmul, so that memory stays bounded."""
    gradient, w, offsets = problem.gradient, problem.w, problem.offsets
    if offsets is None and w.ndim == 2:
        return _cast(_product(gradient, w, dequantize), problem.result_dtype).contiguous()
    result = gradient.new_zeros(problem.result_shape, dtype=problem.result_dtype)
    parts: Any = enumerate(range(len(w))) if offsets is None else groups(offsets, len(gradient))
    if parts is None:
        return result.fill_(torch.nan)
    for matrix, rows in parts:
        result[rows] = _product(gradient[rows], w[matrix], dequantize)
    return result


def _product(rows: torch.Tensor, matrix: FP4Tensor, dequantize: _Dequantize) -> torch.Tensor:
    if rows.is_cpu:  # Most CPUs only emulate 16-bit matmuls.
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if not is_any_autocast_enabled():
        return rows @ dequantize(matrix, rows.dtype)
    with torch.autocast(rows.device.type, enabled=False):
        return rows @ dequantize(matrix, rows.dtype)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`Tensor.to` takes a microsecond or more even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
