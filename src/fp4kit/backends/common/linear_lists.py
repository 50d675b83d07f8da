"""The parts of planning a list of products that no kernel changes."""

from collections.abc import Callable, Sequence

import torch

from ...core.plans import Explanation, Plan, SelfTest
from ...core.problems import Linear, LinearList
from ...core.tensor import FP4Tensor
from . import abi, linear_plans
from .interface import Declined, NeedsCopy, NeedsOwnResult

ListPlan = Plan[LinearList, list[torch.Tensor]]
# Sets up the launches for some products. Its runner takes, for each in turn, the codes and scales of x, those
# of w, and the output.
Preparer = Callable[[list[abi.LinearArgs]], tuple[linear_plans.Runner, Sequence[object]]]

CAPACITIES = 8, 32  # products in a launch, whose arguments have a fixed size


def describe(problem: LinearList) -> list[abi.LinearArgs]:
    try:
        return [linear_plans.describe(product) for product in problem]
    except (NeedsCopy, NeedsOwnResult):
        raise Declined("a product needs a copy") from None


def capacity(count: int) -> int:
    return next((each for each in CAPACITIES if each >= count), CAPACITIES[-1])


def plan(
    ps: list[abi.LinearArgs], prepare: Preparer, backend: str, kernel: str, self_test: SelfTest | None
) -> ListPlan:
    # The largest tiles first, so that the last round has the smallest.
    order = sorted(range(len(ps)), key=lambda at: (ps[at].k, ps[at].m), reverse=True)
    parts = []
    for start in range(0, len(order), CAPACITIES[-1]):
        members = order[start : start + CAPACITIES[-1]]
        parts.append((members, *prepare([ps[at] for at in members])))

    def run(problem: LinearList) -> list[torch.Tensor]:
        for members, runner, _ in parts:
            runner(*[tensor for at in members for tensor in _tensors(problem[at])])
        return [product.out for product in problem if product.out is not None]

    launches = tuple(str(launch) for _, _, launches in parts for launch in launches)
    return Plan(run, Explanation(backend, kernel, "the products share their launches", launches), self_test)


def _tensors(product: Linear) -> tuple[torch.Tensor | None, ...]:
    assert isinstance(product.x, FP4Tensor)
    return product.x.codes, product.x.scales, product.w.codes, product.w.scales, product.out
