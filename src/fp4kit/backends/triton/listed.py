"""Plans lists of products: kernels/listed_gemm.py."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from ...core.plans import SelfTest, Sizes
from ...core.problems import LinearList
from ...runtime import memory
from ...runtime.device import GpuFacts, gpu_facts
from ..common import abi, linear_lists
from ..common.abi import Layout
from ..common.counting import ceil_div
from ..common.interface import Declined
from ..common.linear_lists import ListPlan
from ..common.linear_plans import Runner
from . import arguments, config, signs, tiled
from .arguments import ListedAddresses, ListedSizes, Stride
from .compiler import Kernel, constants
from .config import RUN_K
from .launch import Launch

_EXPANDED_TOKENS, _EXPANDED_K = 16, 256
_TENSORS = len(ListedAddresses._fields) - 1  # of each product
_SELF_TEST_SIZES = Sizes(131, 144, RUN_K + 192)


class _Step(NamedTuple):
    kernel: Kernel
    programs: Callable[[abi.LinearArgs], int]


def plan_list(problem: LinearList, native: bool) -> ListPlan:
    if native and gpu_facts(problem.device).is_amd:
        raise Declined("scaled MFMA takes only MXFP4")
    for p in linear_lists.describe(problem):
        if p.k % 64 or not all(_suits(q, p.k) for q in (p.x, p.projections[0].weights)):
            raise Declined("K must be a multiple of 64, with aligned codes and scales in the cuBLAS layout")
        if p.n % 8 or not p.out.rows_aligned(16, 2):
            raise Declined("the outputs must lie in aligned runs of 16 bytes")
    return _plan(problem, native, linear_lists.capacity(len(problem)))


def kernels(gpu: GpuFacts, native: bool) -> Iterator[Kernel]:
    """All that `plan_list` can ask for."""
    for capacity in () if native and gpu.is_amd else linear_lists.CAPACITIES:
        yield from (step.kernel for step in _steps(gpu, native, capacity))


def _suits(q: abi.Operand, k: int) -> bool:
    layouts = q.code_layout == Layout.PLAIN and q.scale_layout == Layout.CUBLAS
    dense_scales = (q.scales.data, q.scales.row, q.scales.column) == (0, k // 16, 1)
    return layouts and dense_scales and tiled.has_aligned_codes(q, k)


def _steps(gpu: GpuFacts, native: bool, capacity: int) -> tuple[_Step, _Step]:
    tile = config.listed_tile(gpu, native)

    def kernel(name: str, options: tuple[int, int, int | None] = (4, 1, None), **values: int) -> Kernel:
        """The options are its warps, stages and registers."""
        return Kernel("listed_gemm", name, constants(capacity=capacity, **values), *options)

    def tiles(p: abi.LinearArgs) -> int:
        return ceil_div(p.m, tile.tokens) * ceil_div(p.n, tile.lines)

    def expanded_tiles(p: abi.LinearArgs) -> int:
        return ceil_div(p.m, _EXPANDED_TOKENS) * ceil_div(p.k, _EXPANDED_K)

    options = tile.warps, 2 if native and gpu.rehearses else tile.stages, tile.registers
    if native:
        multiply = kernel("listed_gemm", options, step_k=tile.step_k, rehearsal=gpu.rehearses)
        repair = kernel("repair_listed_signs", (4, 1, signs.REGISTERS), strip=signs.STRIP)
        return _Step(multiply, tiles), _Step(repair, signs.strips)
    expand = kernel("expand_listed_tokens", tokens=_EXPANDED_TOKENS, step_k=_EXPANDED_K)
    multiply = kernel(
        "listed_decoding_gemm",
        options,
        tokens=tile.tokens,
        lines=tile.lines,
        step_k=tile.step_k,
        run_k=RUN_K,
    )
    return _Step(expand, expanded_tiles), _Step(multiply, tiles)


def _plan(problem: LinearList, native: bool, capacity: int) -> ListPlan:
    device = problem.device
    steps = _steps(gpu_facts(device), native, capacity)

    def prepare(ps: list[abi.LinearArgs]) -> tuple[Runner, list[Launch]]:
        *expanded, workspace_bytes = itertools.accumulate((2 * p.m * p.k for p in ps), initial=0)
        new_workspace = None if native else memory.allocator((workspace_bytes,), torch.uint8, device)
        launches, spare = [], capacity - len(ps)
        for kernel, programs in steps:
            *firsts, end = itertools.accumulate(map(programs, ps), initial=0)
            unused = [_sizes(ps[0], 0, end)] * spare  # they start after the last program
            launches.append(Launch(kernel, device, end, (*map(_sizes, ps, expanded, firsts), *unused)))

        def runner(*tensors: torch.Tensor) -> None:
            workspace = None if new_workspace is None else new_workspace()
            flat = arguments.addresses((*tensors, workspace))
            used = [flat[at : at + _TENSORS] + flat[-1:] for at in range(0, len(tensors), _TENSORS)]
            addresses = (*used, *used[:1] * spare)
            for launch in launches:
                launch(addresses)

        return runner, launches

    backend, name = ("triton-fp4", "listed_gemm") if native else ("triton", "listed_decoding_gemm")
    self_test = SelfTest(
        steps[not native].kernel, _SELF_TEST_SIZES, partial(_plan, native=native, capacity=capacity)
    )
    return linear_lists.plan(linear_lists.describe(problem), prepare, backend, name, self_test)


def _sizes(p: abi.LinearArgs, expanded: int, first_program: int) -> ListedSizes:
    pitches = p.x.values.row, p.projections[0].weights.values.row, p.out.row
    return ListedSizes(*pitches, Stride(expanded), p.m, p.n, p.k, first_program)
