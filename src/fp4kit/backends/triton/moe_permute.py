"""Plans the steps before and after the grouped GEMMs of an MoE layer: kernels/moe_permute.py."""

from collections.abc import Iterator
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

_CHUNK = 256  # So many slots are ranked together.
_MAX_EXPERTS = 2**22  # An expert's id and a slot's index in its chunk must fit one int32 together.
_RANK_BLOCK = 8
_UNPERMUTE_BLOCK_N = 512
_RANK = Kernel("moe_permute", "rank_slots", constants(chunk=_CHUNK, block=_RANK_BLOCK))
_PERMUTE = Kernel("moe_permute", "moe_permute", constants(chunk=_CHUNK))
# With these sizes, the slots fill more than a chunk, a row takes more than one round of copying, and the rows
# of scales are not aligned.
_SELF_TEST_SIZES = Sizes(100, 0, 2080)


def plan_permute(problem: Permute) -> Plan[Permute, Permuted]:
    if problem.experts > _MAX_EXPERTS or problem.x.shape[-1] >= MAX_SIZE:
        raise Declined("the experts are too many, or the rows too long")
    device = problem.ids.device
    slots = problem.ids.numel()
    chunks = ceil_div(slots, _CHUNK)
    # The kernels' file describes the workspace: a rank for each slot, and a count for each key and chunk.
    keys = problem.experts + 2
    new_workspace = memory.allocator((slots + keys * chunks,), torch.int32, device)
    copied = (arguments.CopiedRows(source.row, size) for source, size in permute_plans.sources(problem.x))
    sizes = arguments.PermuteSizes(_routing(problem), chunks, *copied)
    rank = Launch(_RANK, device, chunks * ceil_div(_CHUNK + keys, _RANK_BLOCK), sizes)
    permute = Launch(_PERMUTE, device, slots + problem.experts, sizes)

    def runner(*tensors: torch.Tensor | None) -> None:
        workspace = new_workspace()
        addresses = arguments.addresses((*tensors, workspace))
        rank(addresses)
        permute(addresses)

    explanation = Explanation("triton", "moe_permute", "a counting sort", (str(rank), str(permute)))
    self_test = SelfTest(_PERMUTE, _SELF_TEST_SIZES, plan_permute)
    return permute_plans.permute_plan(problem, runner, explanation, self_test)


def plan_unpermute(problem: Unpermute) -> Plan[Unpermute, torch.Tensor]:
    out = linear_plans.output(problem, 0)
    size = problem.result_dtype.itemsize
    if out.column != size:
        raise NeedsOwnResult
    return _plan_unpermute(problem, problem.values.shape[-1] % 4 == 0 and out.rows_aligned(16, size))


def kernels() -> Iterator[Kernel]:
    yield from (_RANK, _PERMUTE, _unpermute_kernel(False), _unpermute_kernel(True))


def _plan_unpermute(problem: Unpermute, aligned_out: bool) -> Plan[Unpermute, torch.Tensor]:
    weights = problem.weights
    sizes = arguments.UnpermuteSizes(
        routing=_routing(problem),
        weights=_matrix(abi.strided(weights, weights.shape, 0)),
        weight_kind=abi.KINDS[weights.dtype].value,
        out=arguments.per_row(linear_plans.output(problem, 0), abi.KINDS[problem.result_dtype]),
        n=problem.values.shape[-1],
    )
    programs = sizes.routing.tokens * ceil_div(sizes.n, _UNPERMUTE_BLOCK_N)
    launch = Launch(_unpermute_kernel(aligned_out), problem.ids.device, programs, sizes)

    def runner(*tensors: torch.Tensor | None) -> None:
        launch(arguments.addresses(tensors))

    explanation = Explanation("triton", "moe_unpermute", "one pass", (str(launch),))
    replan = partial(_plan_unpermute, aligned_out=aligned_out)
    self_test = SelfTest(launch.kernel, _SELF_TEST_SIZES._replace(m=9), replan)
    return permute_plans.unpermute_plan(problem, runner, explanation, self_test)


def _unpermute_kernel(aligned_out: bool) -> Kernel:
    values = constants(aligned_out=aligned_out, block_n=_UNPERMUTE_BLOCK_N)
    return Kernel("moe_permute", "moe_unpermute", values)


def _routing(problem: Permute | Unpermute) -> arguments.Routing:
    found = permute_plans.describe(problem.ids, problem.experts)
    return arguments.Routing(_matrix(found.ids), found.id_bytes, found.tokens, found.top_k, found.experts)


def _matrix(tensor: abi.Strided) -> arguments.Matrix:
    return arguments.Matrix(tensor.row, tensor.column)
