"""Entry points for the GPU MODE kernel tasks, each a drop-in for a submission's `custom_kernel`.

In the NVFP4 tasks the batch axis L is last in shape and slowest in memory, and the float16 output `c` is
filled and returned. They pass each scale tensor both plain and blocked; the plain one is read.
"""

from collections.abc import Sequence

import torch

from .arguments import check_tensor
from .formats import CODE_DTYPES, FLOAT_DTYPES, NVFP4
from .functional import linear, swiglu
from .tensor import FP4Tensor

__all__ = ["mxfp4_mm", "nvfp4_dual_gemm", "nvfp4_gemm", "nvfp4_gemv"]


def nvfp4_gemv(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(a, b, sfa, sfb, sfa_b, sfb_b, c)`: `c[M, 1, L] = a b[0]^T`. Further rows of `b` are padding."""
    a, b, sfa, sfb, _, _, c = _unpack(data, "a, b, sfa, sfb, sfa_b, sfb_b, c")
    matrix, vector = _nvfp4("a", a, "sfa", sfa), _nvfp4("b", b, "sfb", sfb, rows=1)
    linear(vector, matrix, out_dtype=torch.float16, out=_batch_first("c", c, (torch.float16,)).mT)
    return c


def nvfp4_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(a, b, sfa, sfb, sfa_b, sfb_b, c)`: `c[M, N, L] = a b^T`."""
    a, b, sfa, sfb, _, _, c = _unpack(data, "a, b, sfa, sfb, sfa_b, sfb_b, c")
    x, w = _nvfp4("a", a, "sfa", sfa), _nvfp4("b", b, "sfb", sfb)
    linear(x, w, out_dtype=torch.float16, out=_batch_first("c", c, (torch.float16,)))
    return c


def nvfp4_dual_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(a, b1, b2, sfa, sfb1, sfb2, sfa_b, sfb1_b, sfb2_b, c)`: `c = silu(a b1^T) * (a b2^T)`."""
    a, b1, b2, sfa, sfb1, sfb2, _, _, _, c = _unpack(
        data, "a, b1, b2, sfa, sfb1, sfb2, sfa_b, sfb1_b, sfb2_b, c"
    )
    x, gate, up = _nvfp4("a", a, "sfa", sfa), _nvfp4("b1", b1, "sfb1", sfb1), _nvfp4("b2", b2, "sfb2", sfb2)
    swiglu(x, gate, up, out_dtype=torch.float16, out=_batch_first("c", c, (torch.float16,)))
    return c


def mxfp4_mm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(A, B, B_q, B_shuffle, B_scale_sh)`: a new bfloat16 `[M, N]`, A quantized to MXFP4 times `B_q^T`."""
    a, _, b_q, _, b_scale_sh = _unpack(data, "A, B, B_q, B_shuffle, B_scale_sh")
    check_tensor("A", a, FLOAT_DTYPES)
    w = FP4Tensor(b_q, b_scale_sh, "mxfp4", scale_layout="aiter")
    return linear(a, w, activations="mxfp4", out_dtype=torch.bfloat16)


def _unpack(data: Sequence[torch.Tensor], names: str) -> Sequence[torch.Tensor]:
    if not isinstance(data, tuple | list):
        raise TypeError(f"data must be the tuple ({names}), got {type(data).__name__}")
    if len(data) != names.count(",") + 1:
        raise ValueError(f"data must be the tuple ({names}), got {len(data)} entries")
    return data


def _batch_first(argument: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype]) -> torch.Tensor:
    check_tensor(argument, tensor, dtypes)
    if tensor.dim() != 3:
        raise ValueError(f"{argument} must have shape [rows, columns, L], got {tuple(tensor.shape)}")
    return tensor.permute(2, 0, 1)


def _nvfp4(
    codes_name: str, codes: torch.Tensor, scales_name: str, scales: torch.Tensor, rows: int | None = None
) -> FP4Tensor:
    codes = _batch_first(codes_name, codes, CODE_DTYPES)
    scales = _batch_first(scales_name, scales, (NVFP4.scale_dtype, torch.uint8))
    if rows is not None:
        codes, scales = codes[:, :rows], scales[:, :rows]
    try:
        return FP4Tensor(codes, scales, "nvfp4")
    except ValueError as error:
        raise ValueError(f"{codes_name} and {scales_name}, with L moved first: {error}") from None
