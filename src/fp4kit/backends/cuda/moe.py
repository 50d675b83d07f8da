"""Plans the layers of experts that take less than their general steps."""

import math
from typing import Any

import torch

from ...core.plans import Explanation, Plan
from ...core.problems import Epilogue, Linear, MoE, Permute, Unpermute
from ...core.tensor import FP4Tensor
from ...runtime import memory
from ..common import abi, composites, linear_plans, permute_plans
from ..common.interface import Declined
from . import grouped
from .grouped import require_hopper
from .heuristics import grouped_config
from .heuristics.config import Shape
from .jit import driver
from .jit.driver import Launch
from .launch import gemv_launches
from .moe_permute import plan_permute, plan_unpermute
from .traits import scales_end_on_words, tensor_core_obstacle, variant_of


def plan_moe(problem: MoE) -> Plan[MoE, torch.Tensor]:
    require_hopper(problem.ids.device)
    try:
        return _slot_by_slot(problem)
    except Declined:
        return _permuting_on_the_way(problem)


def _permuting_on_the_way(problem: MoE) -> Plan[MoE, torch.Tensor]:
    """Each product gets the quicker decoding without a pass of its own over its tokens."""
    x, (experts, inner, k) = problem.x, problem.gate.w.shape
    if isinstance(x, FP4Tensor) or x.itemsize != 2 or problem.prologue.activations or k % 64 or inner % 64:
        raise Declined("only whole batches of 16-bit tokens are permuted")
    if x.dtype == torch.float16 and "mxfp4" in (problem.gate.w.format, problem.down.w.format):
        raise Declined("a row that leaves its window is repaired from tokens in order")
    permutes_hidden = grouped_config.gains_by_permuted_outputs(problem.ids.numel(), experts)

    def plan(step: Permute | Linear | Unpermute) -> Plan[Any, Any]:
        if isinstance(step, Permute):
            return plan_permute(step, permutes=True)
        if isinstance(step, Unpermute):
            return plan_unpermute(step)
        if step.up is not None:
            return grouped.plan_on_permuted_tokens(step, permutes_hidden)
        return grouped.plan_on_permuted_tokens(step) if permutes_hidden else grouped.plan_linear(step)

    return composites.moe(problem, plan)


def _slot_by_slot(problem: MoE) -> Plan[MoE, torch.Tensor]:
    x, ids, device = problem.x, problem.ids, problem.ids.device
    (experts, inner, _), count, top_k = problem.gate.w.shape, ids.numel(), ids.shape[-1]
    if isinstance(x, FP4Tensor) or problem.prologue.activations == "nvfp4":
        raise Declined("slot_gemv takes no FP4 tokens")
    if not grouped_config.suits_slot_gemv(count // top_k, top_k, experts, driver.capacity(device)):
        raise Declined("tokens are likely to share experts")
    new_hidden = memory.allocator((count, inner), x.dtype, device)
    new_values = memory.allocator((count, problem.down.w.shape[1]), torch.float32, device)
    dtype = problem.result_dtype
    to_hidden = problem.epilogue._replace(out_dtype=None)
    to_float32 = Epilogue(out_dtype=torch.float32)

    def steps(m: MoE, hidden: torch.Tensor, values: torch.Tensor) -> tuple[Linear, Linear, Unpermute]:
        return (
            Linear(m.x, m.gate, m.up, m.prologue, to_hidden, out=hidden),
            Linear(hidden, m.down, None, m.prologue, to_float32, out=values),
            Unpermute(values, m.ids, m.weights, None, experts, dtype, m.out),
        )

    first, second, third = steps(problem, new_hidden(), new_values())
    expand, contract = _slot_gemv(first, ids, top_k), _slot_gemv(second, ids, 1)
    combine = plan_unpermute(third)

    def run(m: MoE) -> torch.Tensor:
        first, second, third = steps(m, new_hidden(), new_values())
        expand(*linear_plans.tensors(first, first.out), m.ids)
        contract(*linear_plans.tensors(second, second.out), m.ids)
        return combine.run(third)

    reason = (
        f"with {count // top_k} tokens, few experts are chosen twice, so each slot is a product of its own"
    )
    return Plan(
        run,
        Explanation("cuda", "slot_gemv", reason, (str(expand), str(contract), *combine.explanation.launches)),
    )


def _slot_gemv(problem: Linear, ids: torch.Tensor, slots_per_source: int) -> Launch:
    """`problem.out` has a row for each slot."""
    if obstacle := tensor_core_obstacle(problem):
        raise Declined(obstacle)
    if not _may_read_whole_words(problem):
        raise Declined("the scales must end on an aligned word")
    assert problem.out is not None
    # Any offsets make it describe the experts as a grouped product's.
    p, device = linear_plans.describe(problem._replace(offsets=ids.new_empty(0), out=None)), ids.device
    p.m, p.out = ids.numel(), abi.strided(problem.out, problem.out.shape, 0)
    variant = variant_of(problem, p, require_hopper(device))
    shape = Shape(
        p.m, 1, p.n, p.k, 1 + variant.gated, variant.source, gemv_slot_bytes=variant.gemv_slot_bytes
    )
    if (chosen := grouped_config.choose_for_slots(shape, driver.capacity(device))) is None:
        raise Declined("a token must fit shared memory")
    return gemv_launches.slot_gemv(
        p, variant, chosen, permute_plans.describe(ids, p.batches), slots_per_source, device
    )


def _may_read_whole_words(problem: Linear) -> bool:
    """An interleaved gate's scales may end within a word, whose rest is the up projection's last row."""
    if problem.up is None:
        return scales_end_on_words(problem)
    gate, up = problem.w.scales, problem.up.w.scales
    interleaved = (
        gate.dim() == 3
        and gate.stride() == up.stride() == (2 * math.prod(gate.shape[1:]), 2 * gate.shape[2], 1)
        and (up.data_ptr() - gate.data_ptr() - gate.shape[2]) % 16 == 0  # all that a plan knows of addresses
    )
    return scales_end_on_words(problem._replace(projection=problem.up) if interleaved else problem)
