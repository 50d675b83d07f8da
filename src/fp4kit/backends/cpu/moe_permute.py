"""Plans the steps before and after the grouped GEMMs of an MoE layer: kernels/moe_permute.c."""

import torch

from ... import reference
from ...core.plans import Explanation, Plan, Sizes
from ...core.problems import Permute, Permuted, Unpermute
from ..common import abi, linear_plans, permute_plans
from . import structs, variants
from .calls import Call

_SELF_TEST_SIZES = Sizes(29, 1, 288)


def plan_permute(problem: Permute) -> Plan[Permute, Permuted]:
    experts = problem.experts
    copied = tuple(
        structs.CopiedRows(source, bytes=size) for source, size in permute_plans.sources(problem.x)
    )
    args = structs.Permute(permute_plans.describe(problem.ids, experts), copied=copied)
    sources = [rows.source for rows in args.copied]
    targets = [rows.target for rows in args.copied]
    pointers = args.routing.ids, args.offsets, args.positions, *sources, *targets
    call = Call("moe_permute", "moe_permute", args, pointers, problem.ids.numel() * problem.x.shape[-1])

    def runner(ids: torch.Tensor, *others: torch.Tensor | None) -> None:
        reference.check_ids(ids, experts)
        call(ids, *others)

    explanation = Explanation("cpu", "moe_permute", "a counting sort", (str(call),))
    self_test = variants.self_test("moe_permute", _SELF_TEST_SIZES, plan_permute)
    return permute_plans.permute_plan(problem, runner, explanation, self_test)


def plan_unpermute(problem: Unpermute) -> Plan[Unpermute, torch.Tensor]:
    values, weights = problem.values, problem.weights
    args = structs.Unpermute(
        routing=permute_plans.describe(problem.ids, problem.experts),
        values=abi.strided(values, values.shape, 0),
        weights=abi.strided(weights, weights.shape, 0),
        out=linear_plans.output(problem, 0),
        weight_kind=abi.KINDS[weights.dtype],
        out_kind=abi.KINDS[problem.result_dtype],
        n=values.shape[-1],
    )
    pointers = args.values, args.routing.ids, args.weights, args.positions, args.out
    call = Call("moe_permute", "moe_unpermute", args, pointers, values.numel())
    explanation = Explanation("cpu", "moe_unpermute", "one pass", (str(call),))
    self_test = variants.self_test("moe_unpermute", _SELF_TEST_SIZES, plan_unpermute)
    return permute_plans.unpermute_plan(problem, call, explanation, self_test)
