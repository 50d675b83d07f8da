"""Plans the steps before and after a layer's grouped products."""

from typing import Any

import torch

from ... import reference
from ...problems import Combination, Explanation, Gathered, Gathering, Plan, Sizes
from .. import abi, products, slots
from . import structs, variants
from .calls import Call

_TRIAL_SIZES = Sizes(29, 1, 288)


def plan_gathering(problem: Gathering) -> Plan[Gathering, Gathered]:
    x, ids, experts = problem
    parts = tuple(structs.Part(source, bytes=size) for source, size in slots.sources(x))
    g = structs.Gathering(slots.describe(ids, experts), parts=parts)
    sources, targets = [part.source for part in g.parts], [part.target for part in g.parts]
    places = g.slots.ids, g.offsets, g.positions, *sources, *targets
    call = Call("slots", "gather", g, places, ids.numel() * x.shape[-1])

    def run(ids: torch.Tensor, *others: Any) -> None:
        reference.check_ids(ids, experts)
        call(ids, *others)

    explanation = Explanation("cpu", "gather", "a counting sort", (str(call),))
    return slots.gathering_plan(
        problem, run, explanation, variants.trial("gather", _TRIAL_SIZES, plan_gathering)
    )


def plan_combination(problem: Combination) -> Plan[Combination, torch.Tensor]:
    values, ids, weights, _, experts, dtype, _ = problem
    c = structs.Combination(
        slots=slots.describe(ids, experts),
        values=abi.strided(values, values.shape, 0),
        weights=abi.strided(weights, weights.shape, 0),
        out=products.output(problem, 0),
        weight_kind=abi.KINDS[weights.dtype],
        out_kind=abi.KINDS[dtype],
        columns=values.shape[-1],
    )
    call = Call("slots", "combine", c, (c.values, c.slots.ids, c.weights, c.positions, c.out), values.numel())
    explanation = Explanation("cpu", "combine", "one pass", (str(call),))
    return slots.combination_plan(
        problem, call, explanation, variants.trial("combine", _TRIAL_SIZES, plan_combination)
    )
