"""The cases of `fp4kit check`: every op on one device, against the reference computed on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from ..core.formats import FORMATS
from ..core.problems import GATINGS, Dequantization, Linear, Projection, Prologue, Quantization
from ..core.tensor import FP4Tensor
from ..reference.verify import reason
from . import experts, tasks, workloads
from .models import ExpertLayer
from .operands import Operands
from .verification import verify
from .workloads import Workload

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Sizes that fill no tile. K is an odd multiple of 64, as in real layers.
_FEW, _MANY, _N, _K = 3, 200, 328, 576
_BATCH = 3
_VENDOR_N, _VENDOR_K = 384, 1024  # whole tiles of the vendors' layouts
_EXPERTS, _TOP_K, _INNER = 6, 3, 192
_OFFSETS = (0, 1, 140, 140, 157, 190)  # with empty groups, and rows that are left over
_GROUP_SIZES = ((40, 384, 1024), (200, 128, 256), (1, 256, 512))


class Case(NamedTuple):
    op: str
    variant: str
    tokens: int
    build: Callable[[Operands], Workload]

    def __str__(self) -> str:
        return f"{self.op} {self.variant}, M = {self.tokens}"


@dataclass
class Outcome:
    case: Case
    kernel: str = ""
    error_share: float | None = None  # None from an op that is bit-exact
    failure: str | None = None


def cases() -> list[Case]:
    return [
        _quantize("nvfp4", "bf16", _MANY, "nearest", "plain"),
        _quantize("nvfp4", "fp16", _FEW, "nearest", "cublas"),
        _quantize("nvfp4", "fp32", _MANY, "mse", "plain"),
        _quantize("mxfp4", "bf16", _MANY, "even", "plain"),
        _quantize("mxfp4", "bf16", _FEW, "floor", "aiter"),
        _quantize("mxfp4", "fp16", _MANY, "ceil", "cublas"),
        _quantize("mxfp4", "fp32", _FEW, "rceil", "plain"),
        _quantize("mxfp4", "bf16", _MANY, "mse", "aiter"),
        _dequantize("nvfp4", "fp32", "cublas"),
        _dequantize("mxfp4", "bf16", "plain"),
        *(
            _product("linear", x, format, tokens)
            for format in FORMATS
            for x in ("bf16", "fp16", format)
            for tokens in (_FEW, _MANY)
        ),
        _product("linear", "fp32", "nvfp4", _FEW),
        _product("linear", "fp32", "mxfp4", _MANY),
        _product("linear", "bf16", "nvfp4", _MANY, quantized=True),
        _product("linear", "bf16", "mxfp4", _FEW, quantized=True),
        _product("linear", "bf16", "nvfp4", _FEW, bias=True, batch=(_BATCH,)),
        _product("linear", "bf16", "mxfp4", _MANY, bias=True, batch=(_BATCH,)),
        _product("linear", "nvfp4", "nvfp4", _MANY, bias=True, layout="cublas"),
        _product("linear", "mxfp4", "mxfp4", _MANY, layout="cublas"),
        _product("linear", "mxfp4", "mxfp4", _MANY, layout="aiter"),
        _product("swiglu", "bf16", "nvfp4", _FEW),
        _product("swiglu", "bf16", "nvfp4", _MANY, bias=True),
        _product("swiglu", "fp16", "mxfp4", _FEW, bias=True),
        _product("swiglu", "bf16", "mxfp4", _MANY, quantized=True),
        _grouped("bf16", "nvfp4", bias=True),
        _grouped("fp16", "mxfp4"),
        _grouped("nvfp4", "nvfp4"),
        _grouped("bf16", "nvfp4", quantized=True),
        _grouped("bf16", "mxfp4", quantized=True),
        *(
            _moe("bf16", format, gating, tokens)
            for format in FORMATS
            for gating in GATINGS
            for tokens in (1, _MANY)
        ),
        _moe("fp16", "mxfp4", "swiglu", _FEW),
        _moe("nvfp4", "nvfp4", "swiglu", _MANY),
        _moe("mxfp4", "mxfp4", "gpt-oss", _FEW),
        _task(tasks.nvfp4_gemv, 1, batch=_BATCH),
        _task(tasks.nvfp4_gemm, 128),
        _task(tasks.nvfp4_dual_gemm, 256),
        Case(
            "gpumode",
            "nvfp4_group_gemm",
            sum(m for m, _, _ in _GROUP_SIZES),
            partial(tasks.nvfp4_group_gemm, sizes=_GROUP_SIZES),
        ),
        _task(tasks.mxfp4_mm, 4),
        _task(tasks.mxfp4_mm, 256),
    ]


def run(case: Case, device: torch.device) -> Outcome:
    outcome = Outcome(case)
    try:
        workload = case.build(Operands(device))
        outcome.kernel = workloads.kernel_name(workload.explain())
        outcome.error_share = verify(workload, torch.device("cpu"))
    except Exception as error:
        outcome.failure = reason(error)
    return outcome


def _quantize(format: str, dtype: str, tokens: int, rule: str, layout: str) -> Case:
    def build(operands: Operands) -> Workload:
        # Rows of very different sizes reach many scales, the subnormal ones too.
        x = operands.gaussian(tokens, _K) * torch.exp2(-16 * operands.uniform(tokens, 1))
        return workloads.quantization(Quantization(x.to(_DTYPES[dtype]), format, rule, None, layout))

    return Case("quantize", f"{dtype} to {format}, {rule}{_layout_suffix(layout)}", tokens, build)


def _dequantize(format: str, dtype: str, layout: str) -> Case:
    def build(operands: Operands) -> Workload:
        q = operands.quantized(format, _MANY, _K, scale_layout=layout)
        return workloads.dequantization(Dequantization(q, _DTYPES[dtype]))

    return Case("dequantize", f"{format} to {dtype}{_layout_suffix(layout)}", _MANY, build)


def _product(
    op: str,
    x_type: str,
    format: str,
    tokens: int,
    *,
    quantized: bool = False,
    bias: bool = False,
    batch: tuple[int, ...] = (),
    layout: str = "plain",
) -> Case:
    """`x_type` names a dtype or a format. Every NVFP4 operand has a global scale."""

    def build(operands: Operands) -> Workload:
        n, k = (_N, _K) if layout == "plain" else (_VENDOR_N, _VENDOR_K)
        x = _tokens(operands, x_type, *batch, tokens, k, layout=layout)
        w, up = (operands.quantized(format, *batch, n, k, scale_layout=layout) for _ in range(2))
        w_bias, up_bias = (operands.gaussian(*batch, n) if bias else None for _ in range(2))
        problem = Linear(x, Projection(w, w_bias), prologue=Prologue(format if quantized else None))
        return workloads.linear(problem._replace(up=Projection(up, up_bias)) if op == "swiglu" else problem)

    variant = _operand_types(x_type, format, quantized) + ", bias" * bias + ", batched" * bool(batch)
    return Case(op, variant + _layout_suffix(layout), tokens, build)


def _grouped(x_type: str, format: str, *, quantized: bool = False, bias: bool = False) -> Case:
    def build(operands: Operands) -> Workload:
        x, w = _tokens(operands, x_type, _MANY, _K), experts.matrices(operands, format, _EXPERTS, _N, _K)
        offsets = torch.tensor(_OFFSETS, dtype=torch.int32, device=operands.device)
        w_bias, activations = operands.gaussian(_EXPERTS, _N) if bias else None, format if quantized else None
        return workloads.linear(
            Linear(x, Projection(w, w_bias), prologue=Prologue(activations), offsets=offsets)
        )

    return Case("grouped_linear", _operand_types(x_type, format, quantized) + ", bias" * bias, _MANY, build)


def _moe(x_type: str, format: str, gating: str, tokens: int) -> Case:
    """No case quantizes the hidden values: a last bit of theirs can change a code, which no bound covers."""
    as_gpt_oss = gating == "gpt-oss"
    layer = ExpertLayer(
        _EXPERTS, _TOP_K, _K, _INNER, format, gating, interleaved=as_gpt_oss, biased=as_gpt_oss
    )

    def build(operands: Operands) -> Workload:
        x = _tokens(operands, x_type, tokens, _K)
        return experts.workload(operands, layer, x, experts.weights(operands, layer))

    return Case("moe", f"{_operand_types(x_type, format)}, {gating}", tokens, build)


def _tokens(operands: Operands, x_type: str, *shape: int, layout: str = "plain") -> torch.Tensor | FP4Tensor:
    if x_type in _DTYPES:
        return operands.gaussian(*shape, dtype=_DTYPES[x_type])
    return operands.quantized(x_type, *shape, scale_layout=layout)


def _operand_types(x_type: str, format: str, quantized: bool = False) -> str:
    return f"{x_type} to {format} x {format}" if quantized else f"{x_type} x {format}"


def _task(task: Callable[..., Workload], tokens: int, **options: int) -> Case:
    return Case(
        "gpumode", task.__name__, tokens, partial(task, m=tokens, n=_VENDOR_N, k=_VENDOR_K, **options)
    )


def _layout_suffix(layout: str) -> str:
    return "" if layout == "plain" else f", {layout}"
