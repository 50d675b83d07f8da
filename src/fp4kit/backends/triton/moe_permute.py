"""Plans the steps round a layer's grouped products: kernels/slots.py."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from ...core.plans import Explanation, Plan, SelfTest, Sizes
from ...core.problems import Permute, Permuted, Unpermute
from ...runtime import memory
from ..common import abi, linear_plans, permute_plans
from ..common.counting import ceil_div
from ..common.interface import Declined, NeedsOwnResult
from ..common.linear_plans import MAX_SIZE
from . import arguments
from .compiler import Kernel, constants
from .launch import Launch

CHUNK = 256  # slots that are sorted together
_MOST_SORTED_EXPERTS = 2**22  # an id shares a word with a slot's place in its chunk
_BOUNDS, _COLUMNS = 8, 512
_RANK = Kernel("slots", "rank_slots", constants(chunk=CHUNK, bounds=_BOUNDS))
_GATHER = Kernel("slots", "gather", constants(chunk=CHUNK))
# The slots fill more than a chunk, and the rows more than a step. Rows of scales are not aligned.
_SELF_TEST_SIZES = Sizes(100, 0, 2080)


def plan_permute(problem: Permute) -> Plan[Permute, Permuted]:
    x, ids, experts = problem.x, problem.ids, problem.experts
    new_workspace, chunks = _workspace_allocator(problem), ceil_div(ids.numel(), CHUNK)
    parts = (arguments.Part(source.row, size) for source, size in permute_plans.sources(x))
    g = arguments.Gathering(_slots(ids, experts), chunks, *parts)
    rank = Launch(_RANK, ids.device, chunks * ceil_div(CHUNK + experts + 2, _BOUNDS), g)
    gather = Launch(_GATHER, ids.device, ids.numel() + experts, g)

    def runner(*tensors: torch.Tensor | None) -> None:
        workspace = new_workspace()
        addresses = arguments.addresses((*tensors, workspace))
        rank(addresses)
        gather(addresses)

    explanation = Explanation("triton", "gather", "a counting sort", (str(rank), str(gather)))
    return permute_plans.permute_plan(
        problem, runner, explanation, SelfTest(_GATHER, _SELF_TEST_SIZES, plan_permute)
    )


def _workspace_allocator(problem: Permute) -> Callable[[], torch.Tensor]:
    """For the counting sort. A slot's key is its expert, or the number of experts if it has none.

    It holds each slot's rank in its chunk, then for each key up to `experts + 1` and each chunk, the
    number of its slots with a smaller key.
    """
    x, ids, experts = problem.x, problem.ids, problem.experts
    if experts > _MOST_SORTED_EXPERTS or x.shape[-1] >= MAX_SIZE:
        raise Declined("the experts are too many, or the rows too long")
    counts = (experts + 2) * ceil_div(ids.numel(), CHUNK)
    return memory.allocator((ids.numel() + counts,), torch.int32, ids.device)


def plan_unpermute(problem: Unpermute) -> Plan[Unpermute, torch.Tensor]:
    out, size = linear_plans.output(problem, 0), problem.result_dtype.itemsize
    if out.column != size:
        raise NeedsOwnResult
    return _plan_combination(problem, problem.values.shape[-1] % 4 == 0 and out.rows_aligned(16, size))


def kernels() -> Iterator[Kernel]:
    yield from (_RANK, _GATHER, _combining_kernel(False), _combining_kernel(True))


def _plan_combination(problem: Unpermute, aligned: bool) -> Plan[Unpermute, torch.Tensor]:
    values, ids, weights = problem.values, problem.ids, problem.weights
    experts, dtype = problem.experts, problem.result_dtype
    c = arguments.Combining(
        _slots(ids, experts),
        _matrix(abi.strided(weights, weights.shape, 0)),
        abi.KINDS[weights.dtype].value,
        arguments.per_row(linear_plans.output(problem, 0), abi.KINDS[dtype]),
        values.shape[-1],
    )
    launch = Launch(_combining_kernel(aligned), ids.device, c.slots.tokens * ceil_div(c.columns, _COLUMNS), c)
    explanation = Explanation("triton", "combine", "one pass", (str(launch),))
    self_test = SelfTest(
        launch.kernel, _SELF_TEST_SIZES._replace(m=9), partial(_plan_combination, aligned=aligned)
    )
    return permute_plans.unpermute_plan(
        problem, lambda *tensors: launch(arguments.addresses(tensors)), explanation, self_test
    )


def _combining_kernel(aligned: bool) -> Kernel:
    return Kernel("slots", "combine", constants(aligned=aligned, columns=_COLUMNS))


def _slots(ids: torch.Tensor, experts: int) -> arguments.Slots:
    s = permute_plans.describe(ids, experts)
    return arguments.Slots(_matrix(s.ids), s.id_bytes, s.tokens, s.top_k, s.experts)


def _matrix(tensor: abi.Strided) -> arguments.Matrix:
    return arguments.Matrix(tensor.row, tensor.column)
