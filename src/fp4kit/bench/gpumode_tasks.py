"""The GPU MODE tasks as workloads, with the tuples and the data of the tasks' own generators.

Sizes are named as in `linear`, with [m, k] activations and [n, k] weights. The GEMV task calls n its M.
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
    c = _output(operands.device, batch, n, m)
    problem = Linear(b[:, :m], Projection(a), epilogue=Epilogue(c.dtype), out=c.mT)
    b_parts = _task_parts(b)
    return Workload(problem, (a,), lambda a: _task_call(gpumode.nvfp4_gemv, c, _task_parts(a), b_parts))


def nvfp4_gemm(operands: Operands, m: int, n: int, k: int) -> Workload:
    return _gemm(gpumode.nvfp4_gemm, *(operands.nvfp4((1, rows, k), 0xFF, 4, whole=True) for rows in (m, n)))


def nvfp4_dual_gemm(operands: Operands, m: int, n: int, k: int) -> Workload:
    # The mask keeps the sign, and magnitudes up to 1.5.
    a, b1, b2 = (operands.nvfp4((1, rows, k), 0xBB, 1, whole=False) for rows in (m, n, n))
    return _gemm(gpumode.nvfp4_dual_gemm, a, b1, b2)


def nvfp4_group_gemm(operands: Operands, sizes: Sequence[tuple[int, int, int]]) -> Workload:
    """Each group has its own m, n and k."""
    draw = partial(operands.nvfp4, code_mask=0xBB, scales_below=3, whole=True, least=1)
    xs = [draw((1, m, k)) for m, _, k in sizes]
    weights = [draw((1, n, k)) for _, n, k in sizes]
    outputs = [_output(operands.device, 1, m, n) for m, n, _ in sizes]

    def bind(*weights: FP4Tensor) -> Call:
        tensors, plain, blocked = [], [], []
        for x, w, c in zip(xs, weights, outputs, strict=True):
            (a, sfa, sfa_b), (b, sfb, sfb_b) = _task_parts(x), _task_parts(w)
            tensors.append((a, b, c.permute(1, 2, 0)))
            plain.append((sfa.cpu(), sfb.cpu()))
            blocked.append((sfa_b, sfb_b))
        return partial(gpumode.nvfp4_group_gemm, (tensors, plain, blocked, [(*size, 1) for size in sizes]))

    problem = LinearList(
        Linear(_blocked(x[0]), Projection(_blocked(w[0])), epilogue=Epilogue(c.dtype), out=c[0])
        for x, w, c in zip(xs, weights, outputs, strict=True)
    )
    return Workload(problem, tuple(weights), bind)


def mxfp4_mm(operands: Operands, m: int, n: int, k: int) -> Workload:
    a = operands.gaussian(m, k)
    b = operands.quantized("mxfp4", n, k, scale_layout="aiter")
    unquantized = a.new_zeros(()).expand(n, k)  # The task may use only the shape of this tensor.

    def bind(b: FP4Tensor) -> Call:
        shuffled = layouts.to_aiter_codes(b.codes)
        return partial(gpumode.mxfp4_mm, (a, unquantized, b.codes.view(_F4), shuffled.view(_F4), b.scales))

    problem = Linear(a, Projection(b), prologue=Prologue("mxfp4"), epilogue=Epilogue(torch.bfloat16))
    return Workload(problem, (b,), bind)


def _gemm(task: Callable[..., torch.Tensor], a: FP4Tensor, *bs: FP4Tensor) -> Workload:
    c = _output(a.device, 1, a.shape[1], bs[0].shape[1])
    a_parts = _task_parts(a)
    # The problem must have the scale layout that the task picks on this device.
    x, w, *up = (_blocked(q) if gpumode._reads_blocked_scales(q.device) else q for q in (a, *bs))
    problem = Linear(x, Projection(w), Projection(up[0]) if up else None, epilogue=Epilogue(c.dtype), out=c)
    return Workload(problem, bs, lambda *bs: _task_call(task, c, a_parts, *map(_task_parts, bs)))


def _output(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float16, device=device)


def _blocked(q: FP4Tensor) -> FP4Tensor:
    return FP4Tensor(q.codes, layouts.to_cublas_scales(q.scales), q.format, scale_layout="cublas")


def _task_parts(q: FP4Tensor) -> tuple[torch.Tensor, ...]:
    """Returns the codes, plain scales and blocked scales of an [L, rows, K] tensor, with L as last axis."""
    tiles = layouts.to_cublas_scales(q.scales)
    blocked = tiles.view(tiles.shape[0], tiles.shape[1] // 128, -1, 32, 4, 4)
    return q.codes.view(_F4).permute(1, 2, 0), q.scales.permute(1, 2, 0), blocked.permute(3, 4, 1, 5, 2, 0)


def _task_call(task: Callable[..., torch.Tensor], c: torch.Tensor, *parts: tuple[torch.Tensor, ...]) -> Call:
    codes, scales, blocked = zip(*parts, strict=True)
    return partial(task, (*codes, *scales, *blocked, c.permute(1, 2, 0)))
