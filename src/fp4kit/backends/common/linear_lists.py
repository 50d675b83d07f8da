"""The parts of planning a `LinearList` that no kernel changes."""

import operator
from collections.abc import Callable, Sequence

import torch

from ...core.plans import Explanation, Plan, SelfTest
from ...core.problems import Linear, LinearList
from ...core.tensor import FP4Tensor
from . import abi, linear_plans
from .interface import Declined, NeedsCopy, NeedsOwnResult

ListPlan = Plan[LinearList, list[torch.Tensor]]
# A preparer sets up the launches for some entries of a list. For each entry in turn, its runner takes the
# codes and scales of x, those of w, and the output.
Preparer = Callable[[list[abi.LinearArgs]], tuple[linear_plans.Runner, Sequence[object]]]

# A kernel's arguments have a fixed size, so it is compiled for these numbers of entries.
CAPACITIES = 8, 32
ENTRY_TENSORS = 5  # A runner takes so many tensors for each entry.


def describe(problem: LinearList) -> list[abi.LinearArgs]:
    try:
        return [linear_plans.describe(entry) for entry in problem]
    except (NeedsCopy, NeedsOwnResult):
        raise Declined("an entry needs a copy") from None


def capacity(count: int) -> int:
    return next((each for each in CAPACITIES if each >= count), CAPACITIES[-1])


def plan(
    ps: list[abi.LinearArgs], prepare: Preparer, backend: str, kernel: str, self_test: SelfTest | None
) -> ListPlan:
    # The largest tiles come first, so that the last wave has the smallest.
    order = sorted(range(len(ps)), key=lambda at: (ps[at].k, ps[at].m), reverse=True)
    parts = []
    for start in range(0, len(order), CAPACITIES[-1]):
        members = order[start : start + CAPACITIES[-1]]
        places = (at * ENTRY_TENSORS + own for at in members for own in range(ENTRY_TENSORS))
        parts.append((operator.itemgetter(*places), *prepare([ps[at] for at in members])))

    def launch(*tensors: torch.Tensor | None) -> None:
        for pick, runner, _ in parts:
            runner(*pick(tensors))

    def run(problem: LinearList) -> list[torch.Tensor]:
        launch(*[tensor for entry in problem for tensor in _tensors(entry)])
        return [entry.out for entry in problem if entry.out is not None]

    launches = tuple(str(each) for _, _, launches in parts for each in launches)
    explanation = Explanation(backend, kernel, "the matmuls share their launches", launches)
    return Plan(run, explanation, self_test, launch=launch)


def _tensors(entry: Linear) -> tuple[torch.Tensor | None, ...]:
    assert isinstance(entry.x, FP4Tensor)
    return entry.x.codes, entry.x.scales, entry.w.codes, entry.w.scales, entry.out
