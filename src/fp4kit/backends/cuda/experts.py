"""Plans the layers of experts that take less than their general steps."""

import math
from typing import Any

import torch

from ...problems import Combination, Explanation, Gathering, Mixture, Plan, Product
from ...runtime import memory
from ...tensor import FP4Tensor
from .. import abi, composites, products, slots
from ..interface import Declined
from . import driver, grouped, grouped_config, launches
from .config import Shape
from .driver import Launch
from .grouped import require_hopper
from .slots import plan_combination, plan_gathering
from .traits import scales_end_on_words, tensor_core_obstacle, variant_of


def plan_mixture(problem: Mixture) -> Plan[Mixture, torch.Tensor]:
    require_hopper(problem.ids.device)
    try:
        return _slot_by_slot(problem)
    except Declined:
        return _permuting_on_the_way(problem)


def _permuting_on_the_way(problem: Mixture) -> Plan[Mixture, torch.Tensor]:
    """Each product gets the quicker decoding without a pass of its own over its tokens."""
    x, (experts, inner, k) = problem.x, problem.gate.shape
    if isinstance(x, FP4Tensor) or x.itemsize != 2 or problem.activations or k % 64 or inner % 64:
        raise Declined("only whole batches of 16-bit tokens are permuted")
    if x.dtype == torch.float16 and "mxfp4" in (problem.gate.format, problem.down.format):
        raise Declined("a row that leaves its window is repaired from tokens in order")
    permutes_hidden = grouped_config.gains_by_permuted_outputs(problem.ids.numel(), experts)

    def plan(step: Gathering | Product | Combination) -> Plan[Any, Any]:
        if isinstance(step, Gathering):
            return plan_gathering(step, permutes=True)
        if isinstance(step, Combination):
            return plan_combination(step)
        if step.up is not None:
            return grouped.plan_on_permuted_tokens(step, permutes_hidden)
        return grouped.plan_on_permuted_tokens(step) if permutes_hidden else grouped.plan_product(step)

    return composites.mixture(problem, plan)


def _slot_by_slot(problem: Mixture) -> Plan[Mixture, torch.Tensor]:
    x, ids, device = problem.x, problem.ids, problem.ids.device
    (experts, inner, _), count, top_k = problem.gate.shape, ids.numel(), ids.shape[-1]
    if isinstance(x, FP4Tensor) or problem.activations == "nvfp4":
        raise Declined("slot_gemv takes no FP4 tokens")
    if not grouped_config.suits_slot_gemv(count // top_k, top_k, experts, driver.capacity(device)):
        raise Declined("tokens are likely to share experts")
    new_hidden = memory.allocator((count, inner), x.dtype, device)
    new_values = memory.allocator((count, problem.down.shape[1]), torch.float32, device)
    dtype = problem.result_dtype

    def steps(m: Mixture, hidden: torch.Tensor, values: torch.Tensor) -> tuple[Product, Product, Combination]:
        return (
            Product(m.x, m.gate, m.gate_bias, m.up, m.up_bias, m.activations, None, hidden, gating=m.gating),
            Product(hidden, m.down, m.down_bias, None, None, m.activations, torch.float32, values),
            Combination(values, m.ids, m.weights, None, experts, dtype, m.out),
        )

    first, second, third = steps(problem, new_hidden(), new_values())
    expand, contract = _slot_gemv(first, ids, top_k), _slot_gemv(second, ids, 1)
    combine = plan_combination(third)

    def run(m: Mixture) -> torch.Tensor:
        first, second, third = steps(m, new_hidden(), new_values())
        expand(*products.tensors(first, first.out), m.ids)
        contract(*products.tensors(second, second.out), m.ids)
        return combine.run(third)

    reason = (
        f"with {count // top_k} tokens, few experts are chosen twice, so each slot is a product of its own"
    )
    return Plan(
        run,
        Explanation("cuda", "slot_gemv", reason, (str(expand), str(contract), *combine.explanation.launches)),
    )


def _slot_gemv(problem: Product, ids: torch.Tensor, slots_per_source: int) -> Launch:
    """`problem.out` has a row for each slot."""
    if obstacle := tensor_core_obstacle(problem):
        raise Declined(obstacle)
    if not _may_read_whole_words(problem):
        raise Declined("the scales must end on an aligned word")
    assert problem.out is not None
    # Any offsets make it describe the experts as a grouped product's.
    p, device = products.describe(problem._replace(offsets=ids.new_empty(0), out=None)), ids.device
    p.tokens, p.out = ids.numel(), abi.strided(problem.out, problem.out.shape, 0)
    variant = variant_of(problem, p, require_hopper(device))
    shape = Shape(
        p.tokens, 1, p.rows, p.k, 1 + variant.gated, variant.source, gemv_slot_bytes=variant.gemv_slot_bytes
    )
    if (chosen := grouped_config.choose_for_slots(shape, driver.capacity(device))) is None:
        raise Declined("a token must fit shared memory")
    return launches.slot_gemv(p, variant, chosen, slots.describe(ids, p.batches), slots_per_source, device)


def _may_read_whole_words(problem: Product) -> bool:
    """An interleaved gate's scales may end within a word, whose rest is the up projection's last row."""
    if problem.up is None:
        return scales_end_on_words(problem)
    gate, up = problem.w.scales, problem.up.scales
    interleaved = (
        gate.dim() == 3
        and gate.stride() == up.stride() == (2 * math.prod(gate.shape[1:]), 2 * gate.shape[2], 1)
        and (up.data_ptr() - gate.data_ptr() - gate.shape[2]) % 16 == 0  # all that a plan knows of addresses
    )
    return scales_end_on_words(problem._replace(w=problem.up) if interleaved else problem)
