"""Plans a `LinearList`, whose GEMMs share the two launches of kernels/listed_gemm.py.

In this file, `native` chooses the kernels for FP4 tensor cores.
"""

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
from ..common.linear_lists import ENTRY_TENSORS, ListPlan
from ..common.linear_plans import Runner
from . import arguments, config, gemm, signs
from .arguments import EntrySizes, Stride
from .compiler import Kernel, constants
from .config import PROMOTE_K
from .launch import Launch

_DEQUANTIZE_BLOCK_M = 16
_DEQUANTIZE_BLOCK_K = 256
_SELF_TEST_SIZES = Sizes(131, 144, PROMOTE_K + 192)


class _Pass(NamedTuple):
    """One of the two launches: its kernel, and how many programs it gives an entry."""

    kernel: Kernel
    programs: Callable[[abi.LinearArgs], int]


def plan_list(problem: LinearList, native: bool) -> ListPlan:
    if native and gpu_facts(problem.device).is_amd:
        raise Declined("scaled MFMA takes only MXFP4")
    for linear, args in zip(problem, linear_lists.describe(problem), strict=True):
        if args.k % 64 or not all(_is_readable(q, args.k) for q in (args.x, *gemm.weights(linear, args))):
            raise Declined("K must be a multiple of 64, with aligned codes and scales in the cuBLAS layout")
        if args.n % 8 or not args.out.rows_aligned(16, 2):
            raise Declined("the outputs must lie in aligned runs of 16 bytes")
    return _plan(problem, native, linear_lists.capacity(len(problem)))


def kernels(gpu: GpuFacts, native: bool) -> Iterator[Kernel]:
    """Yields every kernel that `plan_list` can ask for."""
    for capacity in () if native and gpu.is_amd else linear_lists.CAPACITIES:
        yield from (each.kernel for each in _passes(gpu, native, capacity))


def _is_readable(q: abi.Operand, k: int) -> bool:
    layouts = q.code_layout == Layout.PLAIN and q.scale_layout == Layout.CUBLAS
    dense_scales = (q.scales.data, q.scales.row, q.scales.column) == (0, k // 16, 1)
    return layouts and dense_scales and gemm.has_aligned_codes(q, k)


def _passes(gpu: GpuFacts, native: bool, capacity: int) -> tuple[_Pass, _Pass]:
    """Returns the passes in the order in which they run."""
    tile = config.list_tile(gpu, native)
    # In a rehearsal, decoded tiles fill the shared memory.
    stages = 2 if native and gpu.rehearses else tile.stages

    def gemm_pass(name: str, **values: int) -> _Pass:
        all_values = constants(capacity=capacity, **values)
        kernel = Kernel("listed_gemm", name, all_values, tile.warps, stages, tile.registers)
        return _Pass(kernel, lambda args: ceil_div(args.m, tile.block_m) * ceil_div(args.n, tile.block_n))

    if native:
        matmul = gemm_pass("listed_gemm", block_k=tile.block_k, rehearsal=gpu.rehearses)
        values = constants(capacity=capacity, block=signs.BLOCK)
        repair = Kernel("listed_gemm", "repair_list_signs", values, registers=signs.REGISTERS)
        return matmul, _Pass(repair, signs.programs_per_gemm)

    values = constants(capacity=capacity, block_m=_DEQUANTIZE_BLOCK_M, block_k=_DEQUANTIZE_BLOCK_K)
    dequantize = _Pass(
        Kernel("listed_gemm", "dequantize_list", values),
        lambda args: ceil_div(args.m, _DEQUANTIZE_BLOCK_M) * ceil_div(args.k, _DEQUANTIZE_BLOCK_K),
    )
    matmul = gemm_pass(
        "listed_decoding_gemm",
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
        promote_k=PROMOTE_K,
    )
    return dequantize, matmul


def _plan(problem: LinearList, native: bool, capacity: int) -> ListPlan:
    device = problem.device
    passes = _passes(gpu_facts(device), native, capacity)

    def prepare(entries: list[abi.LinearArgs]) -> tuple[Runner, list[Launch]]:
        x_bytes = (2 * args.m * args.k for args in entries)
        *workspace_offsets, workspace_bytes = itertools.accumulate(x_bytes, initial=0)
        new_workspace = None if native else memory.allocator((workspace_bytes,), torch.uint8, device)
        # Copies of the first entry fill the kernel's list. They start after the last program, so none runs.
        spare = capacity - len(entries)
        launches = []
        for each in passes:
            *first_programs, programs = itertools.accumulate(map(each.programs, entries), initial=0)
            used = map(_entry_sizes, entries, workspace_offsets, first_programs)
            unused = [_entry_sizes(entries[0], 0, programs)] * spare
            launches.append(Launch(each.kernel, device, programs, (*used, *unused)))

        def runner(*tensors: torch.Tensor) -> None:
            workspace = None if new_workspace is None else new_workspace()
            shared = (arguments.address(workspace),)
            flat = arguments.addresses(tensors)
            used = [flat[at : at + ENTRY_TENSORS] + shared for at in range(0, len(flat), ENTRY_TENSORS)]
            addresses = (*used, *used[:1] * spare)
            for launch in launches:
                launch(addresses)

        return runner, launches

    backend, name = ("triton-fp4", "listed_gemm") if native else ("triton", "listed_decoding_gemm")
    (kernel,) = (each.kernel for each in passes if each.kernel.name == name)
    self_test = SelfTest(kernel, _SELF_TEST_SIZES, partial(_plan, native=native, capacity=capacity))
    return linear_lists.plan(linear_lists.describe(problem), prepare, backend, name, self_test)


def _entry_sizes(args: abi.LinearArgs, workspace_offset: int, first_program: int) -> EntrySizes:
    projection, _ = args.projections
    return EntrySizes(
        x_stride=args.x.values.row,
        w_stride=projection.weights.values.row,
        out_stride=args.out.row,
        workspace_offset=Stride(workspace_offset),
        m=args.m,
        n=args.n,
        k=args.k,
        first_program=first_program,
    )
