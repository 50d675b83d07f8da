"""Plans the input gradient of a grouped GEMM: kernels/input_gradient_gemm.py."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from ...core.plans import Explanation, Plan, SelfTest, Sizes
from ...core.problems import InputGradient, Linear, Projection
from ...runtime import memory
from ...runtime.device import GpuFacts, gpu_facts
from ..common import abi, linear_plans
from ..common.abi import FLOAT_KINDS, FP4_KINDS, Kind
from ..common.counting import ceil_div, max_m_tiles
from ..common.interface import NeedsCopy
from . import arguments, gemm
from .compiler import Kernel, constants
from .launch import Launch


class _Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    registers: int = 255  # With fewer, more programs share an SM, and decode while others multiply.


_HOPPER_TILE = _Tile(128, 64, 128, 8, 3, 128)  # It was tuned on an H100.
_HOPPER_ROUNDING_TILE = _Tile(128, 64, 128, 4, 3)  # Rounding the weights takes more registers.
_PORTABLE_TILE = _Tile(64, 32, 128, 4, 2)  # It fits the registers and the shared memory of every chip.
# With a BLOCK_N of 16, Triton 3.6 would compile a 16-bit dot to mma.sync instructions that give a wrong sum.
_UNALIGNED_TILE = _Tile(64, 32, 64, 4, 2)
_FLOAT32_TILE = _Tile(32, 16, 64, 4, 2)


def plan_input_gradient(problem: InputGradient) -> Plan[InputGradient, torch.Tensor]:
    args = linear_plans.describe(_as_linear(problem))
    if args.x.values.column != problem.gradient.element_size():
        raise NeedsCopy
    w = args.projections[0].weights
    aligned = args.x.vectorized and args.n % 8 == 0 and gemm.has_aligned_codes(w, args.k)
    gpu = gpu_facts(problem.device)
    return _plan(problem, _kernel(gpu, Kind(w.kind), Kind(args.x.kind), aligned, problem.has_row_scales))


def kernels(gpu: GpuFacts) -> Iterator[Kernel]:
    traits = itertools.product(FP4_KINDS, FLOAT_KINDS, (False, True), (False, True))
    yield from dict.fromkeys(_kernel(gpu, *each) for each in traits)


def _kernel(gpu: GpuFacts, format: Kind, kind: Kind, aligned: bool, row_scales: bool) -> Kernel:
    aligned = bool(aligned) and kind is not Kind.FLOAT32
    rounded = row_scales or (format is Kind.MXFP4 and kind is Kind.FLOAT16)
    tile = _PORTABLE_TILE if aligned else _FLOAT32_TILE if kind is Kind.FLOAT32 else _UNALIGNED_TILE
    if aligned and gpu.is_hopper:
        tile = _HOPPER_ROUNDING_TILE if rounded else _HOPPER_TILE
    values = constants(
        format=format,
        kind=kind,
        aligned=aligned,
        rounded=rounded,
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
    )
    return Kernel(
        "input_gradient_gemm", "input_gradient_gemm", values, tile.warps, tile.stages, tile.registers
    )


def _plan(problem: InputGradient, kernel: Kernel) -> Plan[InputGradient, torch.Tensor]:
    args, size = linear_plans.describe(_as_linear(problem)), problem.result_dtype.itemsize
    args.out, args.out_kind = abi.Strided(row=args.k * size, column=size), abi.KINDS[problem.result_dtype]
    block_m, block_n, block_k = (dict(kernel.constants)[f"BLOCK_{axis}"] for axis in "MNK")
    programs = max_m_tiles(args.m, args.batches + 1, block_m) * ceil_div(args.k, block_k)
    launch = Launch(kernel, problem.device, programs, arguments.geometry(args))
    allocate = memory.allocator(problem.result_shape, problem.result_dtype, problem.device)

    def run(problem: InputGradient) -> torch.Tensor:
        result = allocate()
        launch(arguments.gemm_addresses(_as_linear(problem), result), arguments.address(problem.offsets))
        return result

    explanation = Explanation("triton", kernel.name, "it reads the offsets on the device", (str(launch),))
    sizes = Sizes(block_m + 3, 2 * block_n + 16, block_k + 64)
    return Plan(run, explanation, SelfTest(kernel, sizes, partial(_plan, kernel=kernel)))


def _as_linear(problem: InputGradient) -> Linear:
    """The kernel takes the arguments of the other GEMMs, with the gradient as x."""
    return Linear(problem.gradient, Projection(problem.w), offsets=problem.offsets)
