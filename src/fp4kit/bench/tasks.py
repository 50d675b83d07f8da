"""The GPU MODE tasks as workloads, with the tuples and the data of the tasks' own generators.

Every shape here is that of `linear`: m tokens and n rows of weights. The GEMV task calls n its M.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from .. import gpumode, layouts
from ..core.problems import Epilogue, Linear, LinearList, Projection, Prologue
from ..core.tensor import FP4Tensor
from .operands import Operands
from .workloads import Call, Workload

_F4 = torch.float4_e2m1fn_x2
_GEMV_VECTOR_ROWS = 128


def nvfp4_gemv(operands: Operands, m: int, n: int, k: int, batch: int = 1) -> Workload:
    a, b = (operands.nvfp4((batch, rows, k), 0x03, 3, whole=True) for rows in (n, _GEMV_VECTOR_ROWS))
    c = _output(operands, batch, n, m)
    problem = Linear(b[:, :m], Projection(a), epilogue=Epilogue(c.dtype), out=c.mT)
    b_parts = _task_parts(b)
    return Workload(problem, (a,), lambda a: _task_call(gpumode.nvfp4_gemv, c, _task_parts(a), b_parts))


def nvfp4_gemm(operands: Operands, m: int, n: int, k: int, batch: int = 1) -> Workload:
    a, b = (operands.nvfp4((batch, rows, k), 0xFF, 4, whole=True) for rows in (m, n))
    c, a_parts = _output(operands, batch, m, n), _task_parts(a)
    problem = Linear(_as_read(a), Projection(_as_read(b)), epilogue=Epilogue(c.dtype), out=c)
    return Workload(problem, (b,), lambda b: _task_call(gpumode.nvfp4_gemm, c, a_parts, _task_parts(b)))


def nvfp4_dual_gemm(operands: Operands, m: int, n: int, k: int, batch: int = 1) -> Workload:
    # The mask keeps the sign, and sizes up to 1.5.
    a, b1, b2 = (operands.nvfp4((batch, rows, k), 0xBB, 1, whole=False) for rows in (m, n, n))
    c, a_parts = _output(operands, batch, m, n), _task_parts(a)

    def bind(b1: FP4Tensor, b2: FP4Tensor) -> Call:
        return _task_call(gpumode.nvfp4_dual_gemm, c, a_parts, _task_parts(b1), _task_parts(b2))

    problem = Linear(
        _as_read(a), Projection(_as_read(b1)), Projection(_as_read(b2)), epilogue=Epilogue(c.dtype), out=c
    )
    return Workload(problem, (b1, b2), bind)


def nvfp4_group_gemm(operands: Operands, sizes: Sequence[tuple[int, int, int]]) -> Workload:
    """Each group has its own m, n and k."""
    draw = partial(operands.nvfp4, code_mask=0xBB, scales_below=3, whole=True, least=1)
    tokens, weights = [draw((1, m, k)) for m, _, k in sizes], [draw((1, n, k)) for _, n, k in sizes]
    outputs = [_output(operands, 1, m, n) for m, n, _ in sizes]

    def bind(*weights: FP4Tensor) -> Call:
        tensors, plain, blocked = [], [], []
        for x, w, c in zip(tokens, weights, outputs, strict=True):
            (a, sfa, sfa_b), (b, sfb, sfb_b) = _task_parts(x), _task_parts(w)
            tensors.append((a, b, c.permute(1, 2, 0)))
            plain.append((sfa.cpu(), sfb.cpu()))
            blocked.append((sfa_b, sfb_b))
        return partial(gpumode.nvfp4_group_gemm, (tensors, plain, blocked, [(*size, 1) for size in sizes]))

    problem = LinearList(
        Linear(_blocked(x[0]), Projection(_blocked(w[0])), epilogue=Epilogue(c.dtype), out=c[0])
        for x, w, c in zip(tokens, weights, outputs, strict=True)
    )
    return Workload(problem, tuple(weights), bind)


def mxfp4_mm(operands: Operands, m: int, n: int, k: int) -> Workload:
    a, b = operands.gaussian(m, k), operands.quantized("mxfp4", n, k, scale_layout="aiter")
    unquantized = a.new_zeros(()).expand(n, k)  # the task allows the use of its shape only

    def bind(b: FP4Tensor) -> Call:
        shuffled = layouts.to_aiter_codes(b.codes)
        return partial(gpumode.mxfp4_mm, (a, unquantized, b.codes.view(_F4), shuffled.view(_F4), b.scales))

    problem = Linear(a, Projection(b), prologue=Prologue("mxfp4"), epilogue=Epilogue(torch.bfloat16))
    return Workload(problem, (b,), bind)


def _output(operands: Operands, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float16, device=operands.device)


def _as_read(q: FP4Tensor) -> FP4Tensor:
    """With the scales that the GEMM tasks pick on this device."""
    return _blocked(q) if gpumode._reads_blocked_scales(q.device) else q


def _blocked(q: FP4Tensor) -> FP4Tensor:
    return FP4Tensor(q.codes, layouts.to_cublas_scales(q.scales), q.format, scale_layout="cublas")


def _task_parts(q: FP4Tensor) -> tuple[torch.Tensor, ...]:
    """Codes, plain scales and blocked scales of [L, rows, K], each with L last in shape."""
    tiles = layouts.to_cublas_scales(q.scales)
    blocked = tiles.view(tiles.shape[0], tiles.shape[1] // 128, -1, 32, 4, 4)
    return q.codes.view(_F4).permute(1, 2, 0), q.scales.permute(1, 2, 0), blocked.permute(3, 4, 1, 5, 2, 0)


def _task_call(task: Callable[..., torch.Tensor], c: torch.Tensor, *parts: tuple[torch.Tensor, ...]) -> Call:
    codes, scales, blocked = zip(*parts, strict=True)
    return partial(task, (*codes, *scales, *blocked, c.permute(1, 2, 0)))
