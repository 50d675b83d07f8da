"""Plans the steps before and after a layer's grouped products."""

from typing import Any

import torch

from ... import reference
from ...core.plans import Explanation, Plan, Sizes
from ...core.problems import Permute, Permuted, Unpermute
from ..common import abi, linear_plans, permute_plans
from . import structs, variants
from .calls import Call

_SELF_TEST_SIZES = Sizes(29, 1, 288)


def plan_permute(problem: Permute) -> Plan[Permute, Permuted]:
    x, ids, experts = problem.x, problem.ids, problem.experts
    parts = tuple(structs.Part(source, bytes=size) for source, size in permute_plans.sources(x))
    g = structs.Permute(permute_plans.describe(ids, experts), parts=parts)
    sources, targets = [part.source for part in g.parts], [part.target for part in g.parts]
    places = g.slots.ids, g.offsets, g.positions, *sources, *targets
    call = Call("slots", "gather", g, places, ids.numel() * x.shape[-1])

    def run(ids: torch.Tensor, *others: Any) -> None:
        reference.check_ids(ids, experts)
        call(ids, *others)

    explanation = Explanation("cpu", "gather", "a counting sort", (str(call),))
    return permute_plans.permute_plan(
        problem, run, explanation, variants.self_test("gather", _SELF_TEST_SIZES, plan_permute)
    )


def plan_unpermute(problem: Unpermute) -> Plan[Unpermute, torch.Tensor]:
    values, ids, weights = problem.values, problem.ids, problem.weights
    experts, dtype = problem.experts, problem.result_dtype
    c = structs.Unpermute(
        slots=permute_plans.describe(ids, experts),
        values=abi.strided(values, values.shape, 0),
        weights=abi.strided(weights, weights.shape, 0),
        out=linear_plans.output(problem, 0),
        weight_kind=abi.KINDS[weights.dtype],
        out_kind=abi.KINDS[dtype],
        columns=values.shape[-1],
    )
    call = Call("slots", "combine", c, (c.values, c.slots.ids, c.weights, c.positions, c.out), values.numel())
    explanation = Explanation("cpu", "combine", "one pass", (str(call),))
    return permute_plans.unpermute_plan(
        problem, call, explanation, variants.self_test("combine", _SELF_TEST_SIZES, plan_unpermute)
    )
