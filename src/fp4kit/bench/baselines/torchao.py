"""The baseline of `quantize` on a CPU: torchao's quantizers, in eager mode."""

from functools import partial

import torch

from ... import reference
from ...core.problems import Quantization
from ...reference.verify import WrongResult
from ..timing import Timer, Timing

_CHECKED_ROWS = 64
# torchao's NVFP4 divides in another order, which moves some ties, so this only catches a wrong set-up.
_MAX_DIFFERING_SHARE = 0.02


def time(problem: Quantization, timer: Timer) -> Timing:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    if problem.format == "nvfp4":
        call = partial(nvfp4_quantize, problem.x, 16, problem.global_scale)
    else:
        call = partial(to_mx, problem.x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    _, codes = call()
    expected = reference.quantize(
        problem.x[:_CHECKED_ROWS], problem.format, problem.rule, problem.global_scale
    )
    differing = float((codes.view(torch.uint8)[:_CHECKED_ROWS] != expected.codes).float().mean())
    if differing > _MAX_DIFFERING_SHARE:
        raise WrongResult(f"{differing:.1%} of its code bytes differ")
    return timer(lambda index: call, problem.x.nbytes)
