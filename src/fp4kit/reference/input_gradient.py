"""The gradient of a matmul with respect to its activations."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..core.problems import InputGradient
from ..core.tensor import FP4Tensor
from ..core.torch_internals import is_any_autocast_enabled
from . import decoding
from .matmul import groups


def input_gradient(
    problem: InputGradient, dequantize: Callable[[FP4Tensor, torch.dtype], torch.Tensor] = decoding.dequantize
) -> torch.Tensor:
    """Dequantizes one matrix at a time for torch's own matmul, so that memory stays bounded."""
    gradient, w, offsets = problem.gradient, problem.w, problem.offsets
    # Most CPUs only emulate 16-bit matmuls.
    dtype = torch.promote_types(gradient.dtype, torch.float32) if gradient.is_cpu else gradient.dtype

    def product(rows: torch.Tensor, matrix: FP4Tensor) -> torch.Tensor:
        return rows.to(dtype) @ dequantize(matrix, dtype)

    is_cast = is_any_autocast_enabled()
    with torch.autocast(gradient.device.type, enabled=False) if is_cast else contextlib.nullcontext():
        if offsets is None and w.ndim == 2:
            return product(gradient, w).to(problem.result_dtype).contiguous()
        result = gradient.new_zeros(problem.result_shape, dtype=problem.result_dtype)
        parts: Any = enumerate(range(len(w))) if offsets is None else groups(offsets, len(gradient))
        if parts is None:
            return result.fill_(torch.nan)
        for matrix, rows in parts:
            result[rows] = product(gradient[rows], w[matrix])
    return result
