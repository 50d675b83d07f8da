"""A product as the rivals run it, and the first rival: torch's matmul on weights dequantized beforehand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from .. import reference
from ..problems import Product
from ..tensor import FP4Tensor
from .timing import Timer, Timing
from .verification import WrongResult
from .workloads import Call

# Rivals round weights and partial sums to bf16, so the contract is not theirs. This catches a wrong set-up.
_MAX_RELATIVE_ERROR = 0.02


@dataclass(frozen=True)
class Gemm:
    """One weight-only GEMM: a batch, or gate and up, stacked along the rows of w.

    The tokens are bf16 and, of a batch, the first entry's. No rival pays to expand or to quantize them.
    """

    x: torch.Tensor
    w: FP4Tensor
    gated: bool
    expected: torch.Tensor

    @classmethod
    def of(cls, problem: Product) -> "Gemm":
        x = reference.dequantize(problem.x, torch.bfloat16) if isinstance(problem.x, FP4Tensor) else problem.x
        x = x[0] if x.dim() == 3 else x
        parts = [q._plain() for q in (problem.w, problem.up) if q is not None]
        codes = torch.cat([q.codes.view(torch.uint8).flatten(0, -2) for q in parts])
        scales = torch.cat([q.scales.view(torch.uint8).flatten(0, -2) for q in parts])
        w, gated = FP4Tensor(codes, scales, problem.w.format, problem.w.global_scale), problem.up is not None
        y = x.double() @ reference.dequantize(w).double().T
        return cls(x, w, gated, _plain_silu_multiply(y) if gated else y)

    def time(self, timer: Timer, new_matmul: Callable[[], Call], weight_bytes: int) -> Timing:
        """Check a rival's matmul, then time it, with the activation if there is one."""

        def new_call() -> Call:
            matmul = new_matmul()
            if not self.gated:
                return matmul
            activation = _activation(self.x.device)
            return lambda: activation(matmul())

        error = float((new_call()().double() - self.expected).norm() / self.expected.norm())
        if not error <= _MAX_RELATIVE_ERROR:
            raise WrongResult(f"its result is off by {error:.1%}")
        return timer(new_call, weight_bytes)


def time_dense(gemm: Gemm, timer: Timer) -> Timing:
    # Most CPUs only emulate bf16, which would be no rival.
    dtype = torch.bfloat16 if gemm.x.is_cuda else torch.float32
    x, w = gemm.x.to(dtype), reference.dequantize(gemm.w, dtype)
    return gemm.time(timer, lambda: partial(torch.nn.functional.linear, x, w.clone()), w.nbytes)


def _activation(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    if device.type != "cuda":
        return _plain_silu_multiply
    from .silu_multiply import silu_multiply

    return silu_multiply


def _plain_silu_multiply(y: torch.Tensor) -> torch.Tensor:
    gate, up = y.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
