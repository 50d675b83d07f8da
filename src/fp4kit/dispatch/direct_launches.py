"""Repeats a plan's launches on a caller's own tensors, where making views of them would cost too much.

A kernel needs only addresses. So if each tensor of a problem is a view that starts where the caller's tensor
does, later calls with tensors of the same kind need neither the views nor the problem.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..backends.common import abi, linear_plans
from ..core.plans import Plan
from ..core.problems import Linear
from ..core.torch_internals import tensor_guards_work
from ..runtime.contexts import current_share
from . import guards, routing

_MAX_ENTRIES = 256
_MAX_CHECKED = 1024
_is_nested = operator.attrgetter("is_nested")


class _Entry(NamedTuple):
    accepts: guards.Guard
    launch: Callable[..., None]
    spans: list[int]
    are_outputs: list[bool]
    outputs_of: Callable[[Sequence[Any]], Any]  # It gives one tensor, or a tuple of several.


class DirectLaunches:
    """`name` must tell apart all that a plan depends on, besides what a guard sees of the tensors."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _Entry] = {}
        # Checking the addresses is the slowest step, and they recur, as torch's allocator reuses its memory.
        # These have passed, each with its entry's guard, which stands for the tensors' spans.
        self._checked: set[tuple[guards.Guard, tuple[int, ...]]] = set()

    def run(self, name: Hashable, tensors: Sequence[Any]) -> bool:
        """Returns whether the call was like one that it remembers, and so is done."""
        if not self._plans or (found := _key_and_addresses(name, tensors)) is None:
            return False
        key, addresses = found
        entry = self._plans.get(key)
        if not (entry and entry.accepts(*tensors)):
            return False
        if (entry.accepts, addresses) not in self._checked:
            guards.check_storages(tensors, addresses)
            if not (guards.are_aligned(addresses) and _lie_apart(addresses, entry.spans, entry.are_outputs)):
                return False
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            self._checked.add((entry.accepts, addresses))
        torch.autograd.graph.increment_version(entry.outputs_of(tensors))
        entry.launch(*tensors)
        return True

    def remember(
        self, name: Hashable, tensors: Sequence[Any], matmuls: Iterable[Linear], plan: Plan[Any, Any]
    ) -> None:
        """`tensors` are those that the matmuls' own are views of, in the order of `Plan.launch`."""
        if plan.launch is None or plan.provisional or not tensor_guards_work():
            return
        if (found := _key_and_addresses(name, tensors)) is None:
            return
        key, addresses = found
        views, are_outputs = _tensors_of(matmuls)
        # The lists differ if a tensor had to be copied, or was cut into several, as a batched group's are.
        if tuple(view.data_ptr() for view in views) != addresses or not guards.are_aligned(addresses):
            return
        if len(self._plans) >= _MAX_ENTRIES:
            self._plans.clear()
        spans = [*map(abi.span, views)]
        outputs_of = operator.itemgetter(*itertools.compress(itertools.count(), are_outputs))
        self._plans[key] = _Entry(guards.guard(tensors), plan.launch, spans, are_outputs, outputs_of)


def outputs_lie_apart(matmuls: Iterable[Linear]) -> bool:
    """Whether no output overlaps another tensor. One launch reads and writes them in no fixed order."""
    tensors, are_outputs = _tensors_of(matmuls)
    return _lie_apart([tensor.data_ptr() for tensor in tensors], map(abi.span, tensors), are_outputs)


def _tensors_of(matmuls: Iterable[Linear]) -> tuple[list[torch.Tensor], list[bool]]:
    """Returns them in the order of `Plan.launch`, and for each whether it is an output."""
    tensors: list[torch.Tensor] = []
    are_outputs: list[bool] = []
    for matmul in matmuls:
        assert matmul.out is not None
        inputs = [tensor for tensor in linear_plans.tensors(matmul, None) if tensor is not None]
        tensors += *inputs, matmul.out
        are_outputs += [False] * len(inputs) + [True]
    return tensors, are_outputs


def _lie_apart(addresses: Iterable[int], spans: Iterable[int], are_outputs: Iterable[bool]) -> bool:
    end_of_all = end_of_outputs = 0
    for start, span, is_output in sorted(zip(addresses, spans, are_outputs, strict=True)):
        if start < (end_of_all if is_output else end_of_outputs):
            return False
        if start + span > end_of_all:
            end_of_all = start + span
        if is_output:
            end_of_outputs = start + span
    return True


def _key_and_addresses(name: Hashable, tensors: Sequence[Any]) -> tuple[Hashable, tuple[int, ...]] | None:
    """Returns None unless all are ordinary tensors."""
    if not tensors or not guards.ORDINARY_TYPES.issuperset(map(type, tensors)):
        return None
    if any(map(_is_nested, tensors)):  # TensorGuards would abort the process.
        return None
    try:
        addresses = tuple(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:  # A tensor has no plain memory.
        return None
    first, last = tensors[0], tensors[-1]
    share = current_share(first.get_device()) if first.is_cuda else None
    # A key has only one guard, so these counts let calls of several shapes take turns.
    counts = len(tensors), first.numel(), last.numel()
    return (name, routing.forced.get(), torch.is_grad_enabled(), share, counts), addresses
