"""Plans the steps round a layer's grouped products, and the whole layer for the fewest tokens."""

import math

import torch

from ...problems import Combination, Explanation, Gathered, Gathering, Mixture, Plan, Product
from ...runtime import memory
from ...tensor import FP4Tensor
from .. import abi, products, slots
from ..interface import Declined
from . import driver, grouped_config, launches, structs
from .compiler import Kernel
from .config import Shape, ceil_div
from .driver import Launch
from .grouped import require_hopper
from .traits import scales_end_on_words, tensor_core_obstacle, variant_of

_THREADS = 128  # mirrored in kernels/gather.cu and combine.cu
COMBINED_COLUMNS = 1, 4


def plan_gathering(problem: Gathering) -> Plan[Gathering, Gathered]:
    x, ids, experts = problem
    require_hopper(device := ids.device)
    new_workspace = slots.workspace_allocator(problem)
    parts = tuple(structs.Part(source, bytes=size) for source, size in slots.sources(x))
    g, count = structs.Gathering(slots.describe(ids, experts), parts), ids.numel()
    chunks, kernel = ceil_div(count, slots.CHUNK), Kernel.of("gather")
    gather = Launch(
        kernel, device, (g,), (), blocks=count + ceil_div(experts, _THREADS // 32), threads=_THREADS
    )
    places = (
        *(g.slots.ids, g.offsets, g.positions),
        *(part.source for part in g.parts),
        *(part.target for part in g.parts),
        g.workspace,
    )
    rank = Launch(
        kernel, device, (g,), places, blocks=chunks, threads=slots.CHUNK, function="rank_slots", then=gather
    )
    explanation = Explanation("cuda", "gather", "a counting sort", (str(rank), str(gather)))
    return slots.gathering_plan(problem, lambda *tensors: rank(*tensors, new_workspace()), explanation, None)


def plan_combination(problem: Combination) -> Plan[Combination, torch.Tensor]:
    values, ids, weights, _, experts, dtype, _ = problem
    require_hopper(ids.device)
    columns, out = values.shape[-1], products.output(problem, 0)
    own_columns = COMBINED_COLUMNS[columns % 4 == 0 and out.rows_aligned(16, dtype.itemsize)]
    token_blocks = ceil_div(columns, own_columns * _THREADS)
    c = structs.Combination(
        slots=slots.describe(ids, experts),
        values=abi.strided(values, values.shape, 0),
        weights=abi.strided(weights, weights.shape, 0),
        out=out,
        weight_kind=abi.KINDS[weights.dtype],
        out_kind=abi.KINDS[dtype],
        columns=columns,
        token_blocks=structs.Divisor.of(token_blocks),
    )
    launch = Launch(
        Kernel.of("combine", columns=own_columns),
        ids.device,
        (c,),
        (c.values, c.slots.ids, c.weights, c.positions, c.out),
        blocks=c.slots.tokens * token_blocks,
        threads=_THREADS,
    )
    explanation = Explanation("cuda", "combine", "one pass", (str(launch),))
    return slots.combination_plan(problem, launch, explanation, None)


def plan_mixture(problem: Mixture) -> Plan[Mixture, torch.Tensor]:
    x, ids, device = problem.x, problem.ids, problem.ids.device
    require_hopper(device)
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
        gate.stride() == up.stride() == (2 * math.prod(gate.shape[1:]), 2 * gate.shape[2], 1)
        and (up.data_ptr() - gate.data_ptr() - gate.shape[2]) % 16 == 0  # all that a plan knows of addresses
    )
    return scales_end_on_words(problem._replace(w=problem.up) if interleaved else problem)
