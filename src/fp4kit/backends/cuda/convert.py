"""Plans quantize and dequantize."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ...core.formats import FORMATS, MX_RULE_CARRY, NVFP4
from ...core.plans import Explanation, Plan, SelfTest
from ...core.problems import Dequantization, Quantization
from ...core.tensor import FP4Tensor
from ...runtime import memory
from ...runtime.device import gpu_facts
from ..common import abi, conversions
from ..common.conversions import extent, matrices
from ..common.counting import ceil_div
from .jit.compiler import Kernel
from .jit.driver import Launch
from .launch import structs

_THREADS = 256
_AMAX_THREADS = 1024
_MAX_PARTIAL_MAXIMA = 128  # kernels/quantize/global_scale.cuh repeats this.
# In a tensor of at least this size, a thread takes several rows. The threads then still fill the GPU, and a
# last, partial group of rows wastes little.
_LARGE_ELEMENTS = 1 << 23
_LARGE_ROWS = 16


def plan_dequantization(problem: Dequantization) -> Plan[Dequantization, torch.Tensor]:
    q, dtype = problem.q, problem.dtype
    shape, device = q.shape, q.device
    source = matrices(q)
    target = abi.Operand(kind=abi.KINDS[dtype])
    eights = extent(shape, 8)
    launch = Launch(
        Kernel.of("dequantize"),
        device,
        (source, target, eights),
        (*source.pointers, target.values),
        blocks=ceil_div(eights.size, _THREADS),
        threads=_THREADS,
    )
    allocate = memory.allocator(shape, dtype, device)

    def run(problem: Dequantization) -> torch.Tensor:
        result = allocate()
        launch(*abi.tensors(problem.q), result)
        return result

    explanation = Explanation("cuda", "dequantize", "one pass over any layout", (str(launch),))
    return Plan(run, explanation, _self_test(Kernel.of("dequantize"), device, plan_dequantization))


def quantize_kernel(
    kind: abi.Kind, format: abi.Kind, large: bool = False, least_squares: bool = False
) -> Kernel:
    rows = _max_rows_per_thread(kind, format) if large else 1
    return Kernel.of("quantize", kind=kind, format=format, rows=rows, least_squares=least_squares)


def quantize_kernels() -> Iterator[Kernel]:
    for kinds in itertools.product(abi.FLOAT_KINDS, abi.FP4_KINDS):
        yield from (quantize_kernel(*kinds, large) for large in (False, True))
        yield quantize_kernel(*kinds, least_squares=True)


def _max_rows_per_thread(kind: abi.Kind, format: abi.Kind) -> int:
    """NVFP4's blocks are short, so a thread takes as many as make 128 bytes of x."""
    return 1 if format is abi.Kind.MXFP4 else 2 if kind is abi.Kind.FLOAT32 else 4


def plan_quantization(problem: Quantization) -> Plan[Quantization, FP4Tensor]:
    rows = extent(problem.x.shape, 1).rows
    large = problem.x.numel() >= _LARGE_ELEMENTS and rows >= _LARGE_ROWS
    return _plan_quantization(problem, large and problem.rule != "mse")


def _plan_quantization(problem: Quantization, large: bool) -> Plan[Quantization, FP4Tensor]:
    x, format, rule = problem.x, problem.format, problem.rule
    global_scale, scale_layout = problem.global_scale, problem.scale_layout
    spec = FORMATS[format]
    device = x.device
    allocate = conversions.quantization_allocator(problem)
    q = allocate(global_scale)
    real = extent(x.shape, spec.block)
    padded = extent(q.scales.shape, 1)
    kinds = abi.KINDS[x.dtype], abi.KINDS[format]
    kernel = quantize_kernel(*kinds, large, least_squares=rule == "mse")
    rows_per_thread = _max_rows_per_thread(*kinds) if large else 1
    amax = _amax_launch(x) if spec is NVFP4 and global_scale is None else None
    partial_count = _partial_count(x)
    new_partial_maxima = memory.allocator((partial_count,), torch.float32, device)
    arguments = structs.Quantization(
        x=matrices(x),
        q=matrices(q),
        groups=abi.Extent(padded.batches, ceil_div(padded.rows, rows_per_thread), padded.columns),
        padded_rows=padded.rows,
        rows=real.rows,
        blocks=real.columns,
        partial_count=partial_count,
        rule_carry=MX_RULE_CARRY.get(rule or "even", MX_RULE_CARRY["even"]),  # "mse" starts from "even".
        padding_byte=conversions.padding_byte(scale_layout),
    )
    launch = Launch(
        kernel,
        device,
        (arguments,),
        (arguments.x.values, *arguments.q.pointers, arguments.partial_maxima),
        blocks=ceil_div(arguments.groups.size, _THREADS),
        threads=_THREADS,
    )

    def run(problem: Quantization) -> FP4Tensor:
        q = allocate(problem.global_scale)
        partial_maxima = None
        if amax is not None:
            partial_maxima = new_partial_maxima()
            amax(problem.x, partial_maxima)
        launch(problem.x, q.codes, q.scales, q.global_scale, partial_maxima)
        return q

    launches = tuple(str(step) for step in (amax, launch) if step)
    self_test = _self_test(kernel, device, partial(_plan_quantization, large=large))
    return Plan(
        run, Explanation("cuda", "quantize", f"writes {scale_layout} scales directly", launches), self_test
    )


def _self_test(
    kernel: Kernel, device: torch.device, plan: Callable[[Any], Plan[Any, Any]]
) -> SelfTest | None:
    return None if gpu_facts(device).is_hopper else SelfTest(kernel, conversions.SELF_TEST_SIZES, plan)


def _amax_launch(x: torch.Tensor) -> Launch:
    source = matrices(x)
    partial_maxima = abi.Strided()
    return Launch(
        Kernel.of("amax", kind=abi.KINDS[x.dtype]),
        x.device,
        (source, partial_maxima, extent(x.shape, NVFP4.block)),
        (source.values, partial_maxima),
        blocks=_partial_count(x),
        threads=_AMAX_THREADS,
    )


def _partial_count(x: torch.Tensor) -> int:
    return min(_MAX_PARTIAL_MAXIMA, ceil_div(x.numel(), NVFP4.block * _AMAX_THREADS))
