"""Plans the steps before and after a layer's products."""

from enum import IntEnum

import torch

from ...core.plans import Explanation, Plan
from ...core.problems import Permute, Permuted, Unpermute
from ..common import abi, linear_plans, permute_plans
from ..common.counting import ceil_div
from ..common.interface import Declined, NeedsCopy
from .grouped import require_hopper
from .jit import driver
from .jit.compiler import Kernel
from .jit.driver import Launch
from .launch import structs

_GATHERING_THREADS, _COMBINING_THREADS = 512, 128  # mirrored in kernels/gather.cu and combine.cu
COMBINED_COLUMNS = 1, 4


class Copy(IntEnum):
    """How kernels/gather.cu copies a tensor's rows."""

    NOTHING = 0
    BYTES = 1
    VECTORS = 2
    PERMUTED_VECTORS = 3


def plan_permute(problem: Permute, permutes: bool = False) -> Plan[Permute, Permuted]:
    """If it `permutes`, 16-bit tokens come out in the order of `Decoding.PERMUTED`."""
    x, ids, experts = problem.x, problem.ids, problem.experts
    gpu, routing = require_hopper(ids.device), permute_plans.describe(ids, experts)
    block_tokens, count_bytes = (
        ceil_div(routing.tokens, driver.capacity(ids.device).multiprocessors),
        8 * (experts + 1),
    )
    if count_bytes + 8 * _GATHERING_THREADS > gpu.shared_bytes or routing.top_k > _GATHERING_THREADS:
        raise Declined("the experts, or a token's choices of them, are too many")
    if 4 * x.shape[-1] * _GATHERING_THREADS >= 2**31:
        raise Declined("the tokens are too long")
    if not ids.is_contiguous():
        raise NeedsCopy
    g = structs.Permute(
        routing,
        tuple(_part(source, size, permutes) for source, size in permute_plans.sources(x)),
        block_tokens=block_tokens,
        chunk_tokens=_GATHERING_THREADS // routing.top_k,
    )
    sources, targets = [part.source for part in g.parts], [part.target for part in g.parts]
    launch = Launch(
        Kernel.of("gather", id_bytes=routing.id_bytes),
        ids.device,
        (g,),
        (g.slots.ids, g.offsets, g.positions, *sources, *targets),
        blocks=ceil_div(routing.tokens, block_tokens),
        threads=_GATHERING_THREADS,
        shared_bytes=count_bytes,
    )
    explanation = Explanation("cuda", "gather", "a counting sort", (str(launch),))
    return permute_plans.permute_plan(problem, launch, explanation, None)


def _part(source: abi.Strided, row_bytes: int, permutes: bool) -> structs.Part:
    if not row_bytes:
        return structs.Part(copy=Copy.NOTHING)
    if not permutes and (source.data | source.row | row_bytes) % 16:
        return structs.Part(source, units=structs.Divisor.of(row_bytes), copy=Copy.BYTES)
    copy = Copy.PERMUTED_VECTORS if permutes else Copy.VECTORS
    return structs.Part(source, units=structs.Divisor.of(row_bytes // 16), copy=copy)


def plan_unpermute(problem: Unpermute) -> Plan[Unpermute, torch.Tensor]:
    values, ids, weights = problem.values, problem.ids, problem.weights
    experts, dtype = problem.experts, problem.result_dtype
    require_hopper(ids.device)
    columns, out = values.shape[-1], linear_plans.output(problem, 0)
    own_columns = COMBINED_COLUMNS[columns % 4 == 0 and out.rows_aligned(16, dtype.itemsize)]
    token_blocks = ceil_div(columns, own_columns * _COMBINING_THREADS)
    c = structs.Unpermute(
        slots=permute_plans.describe(ids, experts),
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
        threads=_COMBINING_THREADS,
    )
    explanation = Explanation("cuda", "combine", "one pass", (str(launch),))
    return permute_plans.unpermute_plan(problem, launch, explanation, None)
