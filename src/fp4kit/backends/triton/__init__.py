"""Private: the three back ends that need Triton, which is imported only when one of their kernels first runs.

    "triton"      portable.py   decodes the weights, and so runs on any GPU
    "triton-fp4"  native.py     uses FP4 tensor cores
    "cublas"      vendor.py     calls the vendor's GEMM, and needs Triton to repair negative scales

A planner checks a problem, picks a tile from config.py, describes a kernel of kernels/ for compiler.py, and
builds its arguments with arguments.py. docs/triton.md gives an overview.
"""

import importlib.util
from collections.abc import Iterator
from functools import partial

from ...core.problems import (
    Dequantization,
    InputGradient,
    Linear,
    LinearList,
    Permute,
    Quantization,
    Unpermute,
)
from ...runtime.device import BLACKWELL, GpuFacts
from ..common.interface import Backend, for_gpus
from . import convert, input_gradient, linear_list, moe_permute, native, portable, vendor
from .compiler import Kernel


def catalog(gpu: GpuFacts) -> Iterator[Kernel]:
    """Yields every kernel that the planners can ask for on this GPU."""
    yield from portable.kernels(gpu)
    yield from linear_list.kernels(gpu, native=False)
    yield from input_gradient.kernels(gpu)
    yield from convert.kernels()
    yield from moe_permute.kernels()
    if _native_obstacle(gpu) is None:
        yield from native.kernels(gpu)
        yield from linear_list.kernels(gpu, native=True)


def portable_obstacle(gpu: GpuFacts) -> str | None:
    if not gpu.is_amd and gpu.capability < 80:
        return f"{gpu.architecture} has no bfloat16 tensor cores"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def _native_obstacle(gpu: GpuFacts) -> str | None:
    if gpu.architecture not in (*BLACKWELL, "gfx950"):
        return f"there are no kernels for FP4 tensor cores on {gpu.architecture}"
    return portable_obstacle(gpu)


def _vendor_obstacle(gpu: GpuFacts) -> str | None:
    if gpu.real_architecture not in BLACKWELL:
        return f"cuBLAS's FP4 GEMMs are not used on {gpu.real_architecture}"
    return portable_obstacle(gpu)


VENDOR = Backend("cublas", for_gpus(_vendor_obstacle), {Linear: vendor.plan_linear}, vendor.reluctance)
NATIVE = Backend(
    "triton-fp4",
    for_gpus(_native_obstacle),
    {Linear: native.plan_linear, LinearList: partial(linear_list.plan_list, native=True)},
)
PORTABLE = Backend(
    "triton",
    for_gpus(portable_obstacle),
    {
        Linear: portable.plan_linear,
        LinearList: partial(linear_list.plan_list, native=False),
        InputGradient: input_gradient.plan_input_gradient,
        Permute: moe_permute.plan_permute,
        Unpermute: moe_permute.plan_unpermute,
        Quantization: convert.plan_quantization,
        Dequantization: convert.plan_dequantization,
    },
)
