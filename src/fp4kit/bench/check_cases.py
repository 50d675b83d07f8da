"""The cases of `fp4kit check`, which runs every op on one device against the reference on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ..core.formats import FORMATS, FP8
from ..core.problems import GATINGS, Dequantization, Linear, Projection, Prologue, Quantization
from ..reference.verify import reason
from ..runtime.device import is_gpu
from . import gpumode_tasks, moe, workloads
from .model_layers import MoELayer
from .operands import Operands
from .verification import verify
from .workloads import Workload

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# None of these sizes fills a tile. K is an odd multiple of 64, as in real layers.
_FEW, _MANY, _N, _K = 3, 200, 328, 576
_BATCH = 3
# Hopper takes its FP8 kernels only for large matmuls. On a CPU, those cases keep the usual N and K.
_FP8_M, _FP8_N, _FP8_K, _FP8_INNER = 1000, 2056, 3136, 448
_FP8_OFFSETS = (1, 540, 540, 990)
_VENDOR_N, _VENDOR_K = 384, 1024  # The vendors' layouts need whole tiles.
_EXPERTS, _TOP_K, _INNER = 6, 3, 192
_OFFSETS = (0, 1, 140, 140, 157, 190)  # Some groups are empty, and the last rows are in no group.
_GROUP_SIZES = ((40, 384, 1024), (200, 128, 256), (1, 256, 512))


class Case(NamedTuple):
    op: str
    variant: str
    m: int
    build: Callable[[Operands], Workload]

    def __str__(self) -> str:
        return f"{self.op} {self.variant}, M = {self.m}"


class Outcome(NamedTuple):
    case: Case
    kernel: str
    error_share: float | None = None  # It is None if the op is bit-exact, or failed.
    failure: str | None = None
    in_fp8: bool = False


def cases() -> list[Case]:
    group_gemm = partial(gpumode_tasks.nvfp4_group_gemm, sizes=_GROUP_SIZES)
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
        *(_linear("linear", x, w, m) for w in FORMATS for x in ("bf16", "fp16", w) for m in (_FEW, _MANY)),
        _linear("linear", "fp32", "nvfp4", _FEW),
        _linear("linear", "fp32", "mxfp4", _MANY),
        _linear("linear", "bf16", "nvfp4", _MANY, activations="nvfp4"),
        _linear("linear", "bf16", "mxfp4", _FEW, activations="mxfp4"),
        _linear("linear", "bf16", "nvfp4", _FEW, bias=True, batch=(_BATCH,)),
        _linear("linear", "bf16", "mxfp4", _MANY, bias=True, batch=(_BATCH,)),
        _linear("linear", "nvfp4", "nvfp4", _MANY, bias=True, layout="cublas"),
        _linear("linear", "mxfp4", "mxfp4", _MANY, layout="cublas"),
        _linear("linear", "mxfp4", "mxfp4", _MANY, layout="aiter"),
        _linear("linear", "bf16", "nvfp4", _FP8_M, activations=FP8),
        _linear("linear", "fp16", "mxfp4", _FP8_M, activations=FP8, bias=True),
        _linear("linear", "fp32", "mxfp4", _FP8_M, activations=FP8),
        _linear("swiglu", "bf16", "nvfp4", _FEW),
        _linear("swiglu", "bf16", "nvfp4", _MANY, bias=True),
        _linear("swiglu", "fp16", "mxfp4", _FEW, bias=True),
        _linear("swiglu", "bf16", "mxfp4", _MANY, activations="mxfp4"),
        _linear("swiglu", "bf16", "nvfp4", _FP8_M, activations=FP8, bias=True),
        _linear("swiglu", "bf16", "mxfp4", _FP8_M, activations=FP8),
        _linear("grouped_linear", "bf16", "nvfp4", _MANY, bias=True),
        _linear("grouped_linear", "fp16", "mxfp4", _MANY),
        _linear("grouped_linear", "nvfp4", "nvfp4", _MANY),
        _linear("grouped_linear", "bf16", "nvfp4", _MANY, activations="nvfp4"),
        _linear("grouped_linear", "bf16", "mxfp4", _MANY, activations="mxfp4"),
        _linear("grouped_linear", "bf16", "nvfp4", _FP8_M, activations=FP8),
        _linear("grouped_linear", "bf16", "mxfp4", _FP8_M, activations=FP8, bias=True),
        *(_moe("bf16", format, gating, m) for format in FORMATS for gating in GATINGS for m in (1, _MANY)),
        _moe("fp16", "mxfp4", "swiglu", _FEW),
        _moe("nvfp4", "nvfp4", "swiglu", _MANY),
        _moe("mxfp4", "mxfp4", "gpt-oss", _FEW),
        _moe("bf16", "nvfp4", "swiglu", _FP8_M, fp8=True),
        _moe("bf16", "mxfp4", "gpt-oss", _FP8_M, fp8=True),
        _task(gpumode_tasks.nvfp4_gemv, 1, batch=_BATCH),
        _task(gpumode_tasks.nvfp4_gemm, 128),
        _task(gpumode_tasks.nvfp4_dual_gemm, 256),
        Case("gpumode", "nvfp4_group_gemm", sum(m for m, _, _ in _GROUP_SIZES), group_gemm),
        _task(gpumode_tasks.mxfp4_mm, 4),
        _task(gpumode_tasks.mxfp4_mm, 256),
    ]


def run(case: Case, device: torch.device) -> Outcome:
    kernel = ""
    try:
        workload = case.build(Operands(device))
        explanation = workload.explain()
        kernel = workloads.kernel_name(explanation)
        return Outcome(case, kernel, verify(workload, torch.device("cpu")), in_fp8=explanation.in_fp8)
    except Exception as error:
        return Outcome(case, kernel, failure=reason(error))


def _quantize(format: str, dtype: str, m: int, rule: str, layout: str) -> Case:
    def build(operands: Operands) -> Workload:
        # Rows of very different magnitudes reach many scales, including the subnormal ones.
        x = operands.gaussian(m, _K) * torch.exp2(-16 * operands.uniform(m, 1))
        return workloads.of(Quantization(x.to(getattr(torch, _DTYPES[dtype])), format, rule, None, layout))

    return Case("quantize", f"{dtype} to {format}, {rule}{_layout_suffix(layout)}", m, build)


def _dequantize(format: str, dtype: str, layout: str) -> Case:
    def build(operands: Operands) -> Workload:
        q = operands.quantized(format, _MANY, _K, scale_layout=layout)
        return workloads.of(Dequantization(q, getattr(torch, _DTYPES[dtype])))

    return Case("dequantize", f"{format} to {dtype}{_layout_suffix(layout)}", _MANY, build)


def _linear(
    op: str,
    x_type: str,
    format: str,
    m: int,
    *,
    activations: str | None = None,
    bias: bool = False,
    batch: tuple[int, ...] = (),
    layout: str = "plain",
) -> Case:
    """`x_type` names a dtype or a format."""

    def build(operands: Operands) -> Workload:
        n, k = (_N, _K) if layout == "plain" else (_VENDOR_N, _VENDOR_K)
        ends: tuple[int, ...] = _OFFSETS
        if activations == FP8 and is_gpu(operands.device):
            n, k, ends = _FP8_N, _FP8_K, _FP8_OFFSETS
        x = operands.activations(_DTYPES.get(x_type, x_type), *batch, m, k, scale_layout=layout)
        prologue = Prologue.of(activations)
        if op == "grouped_linear":
            w = moe.matrices(operands, format, len(ends), n, k)
            projection = Projection(w, operands.gaussian(len(ends), n) if bias else None)
            offsets = torch.tensor(ends, dtype=torch.int32, device=operands.device)
            return workloads.of(Linear(x, projection, prologue=prologue, offsets=offsets))
        weights = [operands.quantized(format, *batch, n, k, scale_layout=layout) for _ in range(2)]
        projection, up = (Projection(w, operands.gaussian(*batch, n) if bias else None) for w in weights)
        return workloads.of(Linear(x, projection, up if op == "swiglu" else None, prologue))

    types = f"{x_type} to {activations} x {format}" if activations else f"{x_type} x {format}"
    return Case(op, types + ", bias" * bias + ", batched" * bool(batch) + _layout_suffix(layout), m, build)


def _moe(x_type: str, format: str, gating: str, m: int, fp8: bool = False) -> Case:
    """No case has FP4 hidden values, since their last bit can change a code, which no bound covers."""
    gpt_oss = gating == "gpt-oss"

    def build(operands: Operands) -> Workload:
        k, inner = (_FP8_K, _FP8_INNER) if fp8 and is_gpu(operands.device) else (_K, _INNER)
        layer = MoELayer(_EXPERTS, _TOP_K, k, inner, format, gating, interleaved=gpt_oss, biased=gpt_oss)
        x = operands.activations(_DTYPES.get(x_type, x_type), m, k)
        weights = moe.weights(operands, layer)
        return moe.workload(operands, layer, x, weights, prologue=Prologue(fp8_activations=fp8))

    return Case("moe", f"{x_type}{' to fp8' * fp8} x {format}, {gating}", m, build)


def _task(task: Callable[..., Workload], m: int, **options: int) -> Case:
    return Case("gpumode", task.__name__, m, partial(task, m=m, n=_VENDOR_N, k=_VENDOR_K, **options))


def _layout_suffix(layout: str) -> str:
    return "" if layout == "plain" else f", {layout}"
