"""The parts of planning a `Permute` or an `Unpermute` that no kernel changes."""

import math
from collections.abc import Callable

import torch

from ...core.plans import Explanation, Plan, SelfTest
from ...core.problems import Permute, Permuted, Unpermute
from ...core.tensor import FP4Tensor
from ...runtime import memory
from . import abi
from .interface import Declined, NeedsCopy
from .linear_plans import MAX_SIZE, Runner

_Parts = tuple[torch.Tensor | None, ...]


def describe(ids: torch.Tensor, experts: int) -> abi.Routing:
    if max(ids.numel(), experts) >= MAX_SIZE:
        raise Declined(f"the slots or experts are {MAX_SIZE} or more")
    if not experts:
        raise Declined("there are no experts")
    sizes = ids.element_size(), math.prod(ids.shape[:-1]), ids.shape[-1], experts
    return abi.Routing(abi.strided(ids, ids.shape, 0), *sizes)


def sources(x: torch.Tensor | FP4Tensor) -> list[tuple[abi.Strided, int]]:
    """The strides and the bytes per token of x's values, scales and global scale. An absent one has 0."""
    values, scales, global_scale = _parts(x)
    return [
        _rows(values),
        _rows(scales),
        (abi.per_row(global_scale, x.shape, 0), 4 * (global_scale is not None)),
    ]


def permuted_allocator(problem: Permute) -> Callable[[torch.Tensor | FP4Tensor], Permuted]:
    """A function from the tokens to an unfilled result."""
    x, ids, experts = problem.x, problem.ids, problem.experts
    count, device = ids.numel(), ids.device
    new_offsets, new_positions = (memory.allocator((n,), torch.int32, device) for n in (experts, count))
    new_values, *new_scales = (
        memory.allocator((count, part.shape[-1]), part.dtype, device)
        for part in _parts(x)[:2]
        if part is not None
    )
    new_global_scale = memory.allocator((count,), torch.float32, device)

    def allocate(x: torch.Tensor | FP4Tensor) -> Permuted:
        if isinstance(x, torch.Tensor):
            return Permuted(new_values(), new_offsets(), new_positions())
        global_scale = x.global_scale
        if global_scale is not None and global_scale.dim():
            global_scale = global_scale.view(()) if global_scale.numel() == 1 else new_global_scale()
        tokens = FP4Tensor._unchecked(new_values(), new_scales[0](), x.format, global_scale)
        return Permuted(tokens, new_offsets(), new_positions())

    return allocate


def permute_plan(
    problem: Permute, runner: Runner, explanation: Explanation, self_test: SelfTest | None
) -> Plan[Permute, Permuted]:
    """The runner takes the ids, offsets and positions, then the three `sources`, then their three targets."""
    allocate = permuted_allocator(problem)

    def run(problem: Permute) -> Permuted:
        result, given = allocate(problem.x), _parts(problem.x)
        values, scales, global_scale = abi.tensors(result.tokens)
        targets = values, scales, None if given[2] is None else global_scale
        runner(problem.ids, result.offsets, result.positions, *given, *targets)
        return result

    return Plan(run, explanation, self_test)


def unpermute_plan(
    problem: Unpermute, runner: Runner, explanation: Explanation, self_test: SelfTest | None
) -> Plan[Unpermute, torch.Tensor]:
    """The runner takes the values, ids, weights, positions and output."""
    allocate = memory.allocator(problem.result_shape, problem.result_dtype, problem.ids.device)

    def run(problem: Unpermute) -> torch.Tensor:
        result = allocate() if problem.out is None else problem.out
        runner(problem.values, problem.ids, problem.weights, problem.positions, result)
        return result

    return Plan(run, explanation, self_test)


def _parts(x: torch.Tensor | FP4Tensor) -> _Parts:
    """The tensors of x that differ from token to token, with None in place of the others."""
    values, scales, global_scale = abi.tensors(x)
    return values, scales, None if global_scale is None or global_scale.numel() == 1 else global_scale


def _rows(part: torch.Tensor | None) -> tuple[abi.Strided, int]:
    if part is None:
        return abi.Strided(), 0
    rows = abi.strided(part, part.shape, 0)
    if rows.column != part.itemsize:
        raise NeedsCopy
    return rows, part.shape[-1] * part.itemsize
