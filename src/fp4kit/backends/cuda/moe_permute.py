"""Plans the steps before and after an MoE layer's matmuls. Their kernels are in kernels/moe/."""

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

# The kernels repeat these two.
_PERMUTE_THREADS = 512
_UNPERMUTE_THREADS = 128
UNPERMUTE_COLUMNS = 1, 4  # A thread takes the larger number if the output's alignment allows it.


class Copy(IntEnum):
    """The unit in which moe_permute copies a tensor's rows."""

    NOTHING = 0
    BYTES = 1
    VECTORS = 2
    INTERLEAVED_VECTORS = 3


def plan_permute(problem: Permute, interleaves: bool = False) -> Plan[Permute, Permuted]:
    """With `interleaves`, a 16-bit x also comes out K-interleaved (kernels/gemm/interleave_x.cuh)."""
    x, ids, experts = problem.x, problem.ids, problem.experts
    gpu = require_hopper(ids.device)
    routing = permute_plans.describe(ids, experts)
    histogram_bytes = 8 * (experts + 1)
    if histogram_bytes + 8 * _PERMUTE_THREADS > gpu.shared_bytes or routing.top_k > _PERMUTE_THREADS:
        raise Declined("the experts, or a token's choices of them, are too many")
    if 4 * x.shape[-1] * _PERMUTE_THREADS >= 2**31:
        raise Declined("the tokens are too long")
    if not ids.is_contiguous():
        raise NeedsCopy
    cta_tokens = ceil_div(routing.tokens, driver.capacity(ids.device).multiprocessors)
    args = structs.PermuteArgs(
        routing=routing,
        parts=tuple(_part(source, size, interleaves) for source, size in permute_plans.sources(x)),
        cta_tokens=cta_tokens,
        chunk_tokens=_PERMUTE_THREADS // routing.top_k,
    )
    sources = [part.source for part in args.parts]
    targets = [part.target for part in args.parts]
    launch = Launch(
        Kernel.of("moe_permute", id_bytes=routing.id_bytes),
        ids.device,
        (args,),
        (args.routing.ids, args.offsets, args.positions, *sources, *targets),
        blocks=ceil_div(routing.tokens, cta_tokens),
        threads=_PERMUTE_THREADS,
        shared_bytes=histogram_bytes,
    )
    explanation = Explanation("cuda", "moe_permute", "a counting sort", (str(launch),))
    return permute_plans.permute_plan(problem, launch, explanation, None)


def _part(source: abi.Strided, row_bytes: int, interleaves: bool) -> structs.Part:
    if not row_bytes:
        return structs.Part(copy=Copy.NOTHING)
    if not interleaves and (source.data | source.row | row_bytes) % 16:
        return structs.Part(source, units=structs.Divisor.of(row_bytes), copy=Copy.BYTES)
    copy = Copy.INTERLEAVED_VECTORS if interleaves else Copy.VECTORS
    return structs.Part(source, units=structs.Divisor.of(row_bytes // 16), copy=copy)


def plan_unpermute(problem: Unpermute) -> Plan[Unpermute, torch.Tensor]:
    values, ids, weights = problem.values, problem.ids, problem.weights
    require_hopper(ids.device)
    dtype = problem.result_dtype
    columns = values.shape[-1]
    out = linear_plans.output(problem, 0)
    thread_columns = UNPERMUTE_COLUMNS[columns % 4 == 0 and out.rows_aligned(16, dtype.itemsize)]
    ctas_per_token = ceil_div(columns, thread_columns * _UNPERMUTE_THREADS)
    args = structs.UnpermuteArgs(
        routing=permute_plans.describe(ids, problem.experts),
        values=abi.strided(values, values.shape, 0),
        weights=abi.strided(weights, weights.shape, 0),
        out=out,
        weight_kind=abi.KINDS[weights.dtype],
        out_kind=abi.KINDS[dtype],
        columns=columns,
        ctas_per_token=structs.Divisor.of(ctas_per_token),
    )
    launch = Launch(
        Kernel.of("moe_unpermute", columns=thread_columns),
        ids.device,
        (args,),
        (args.values, args.routing.ids, args.weights, args.positions, args.out),
        blocks=args.routing.tokens * ctas_per_token,
        threads=_UNPERMUTE_THREADS,
    )
    explanation = Explanation("cuda", "moe_unpermute", "one pass", (str(launch),))
    return permute_plans.unpermute_plan(problem, launch, explanation, None)
