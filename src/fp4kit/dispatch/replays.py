"""Repeats the launches of an inference call for the later calls that are like it.

A server's long prefill runs in no CUDA graph, so the host sets its pace. A replay needs no problem, no views
of the weights and no plan, and so it takes much less host time than a call does.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..backends.common import abi, dry_run
from ..backends.cuda.jit import driver
from ..backends.cuda.jit.replay import Recorder, Replay
from ..core.plans import Plan
from ..core.problems import Linear, MoE, operands
from ..core.torch_internals import tensor_guards_work
from . import guards, routing

_MAX_KEYS = 1024
_MAX_REPLAYS = 8  # One key has several for tensors of other kinds, and for other streams.


class Replays:
    """A problem's tensors must be the call's `tensors`, or views of them.

    `name` must tell apart the ways of making those views, and all the options.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[tuple[guards.Guard, Replay], ...]] = {}

    def run(self, name: Hashable, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Returns None unless it has recorded a call like this one."""
        for accepts, replay in self._plans.get(_key(name, tensors), ()):
            if accepts(*tensors) and guards.are_aligned(addresses := [*map(torch.Tensor.data_ptr, tensors)]):
                guards.check_storages(tensors, addresses)
                if (result := replay(addresses)) is not None:
                    return result
        return None

    def record(
        self, name: Hashable, tensors: Sequence[torch.Tensor], problem: Linear | MoE, plan: Plan[Any, Any]
    ) -> torch.Tensor:
        """Runs the problem's eager plan, and keeps its launches if they are all that it does."""
        key = _key(name, tensors)
        known = self._plans.get(key, ())
        is_wanted = plan.only_launches and not plan.provisional and len(known) < _MAX_REPLAYS
        if not is_wanted or (recorder := _recorder(tensors, problem)) is None:
            return plan.run(problem)  # type: ignore[no-any-return]
        result, replay = recorder.run(lambda: plan.run(problem))
        if len(self._plans) >= _MAX_KEYS:
            self._plans.clear()
        self._plans[key] = *known, (guards.guard(tensors), replay)
        return result


def _key(name: Hashable, tensors: Sequence[torch.Tensor]) -> Hashable:
    """The guards compare all the tensors. These two shapes only keep the guards of one key few."""
    shapes = tensors[0].shape, tensors[1].shape
    return name, routing.forced.get(), torch.is_grad_enabled(), len(tensors), shapes


def _recorder(tensors: Sequence[torch.Tensor], problem: Linear | MoE) -> Recorder | None:
    if dry_run.is_active() or problem.out is not None or not tensor_guards_work():
        return None
    if driver.primary_stream(tensors[0].get_device()) is None:
        return None
    if not guards.are_aligned(own.data_ptr() for own in tensors):
        return None
    # If tensors overlap, a view's address does not say which of them it will follow in a later call.
    recorder = Recorder(tensors)
    views = [view for operand in operands(problem) for view in abi.tensors(operand) if view is not None]
    return recorder if all(len(recorder.inputs_holding(view)) == 1 for view in views) else None
