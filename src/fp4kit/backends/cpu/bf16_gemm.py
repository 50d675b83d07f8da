"""The GEMM for bfloat16 tokens on CPUs with AMX or AVX-512 BF16, which is kernels/bf16_gemm.c."""

import torch

from ...core.problems import Linear
from ..common import abi, linear_plans
from ..common.counting import ceil_div
from . import compiler, structs, variants
from .calls import Call

# These are the largest sizes of a tile. Its accumulators and a chunk of its tokens then fit in L2 together.
BLOCK_M, BLOCK_N = 256, 256
PACK_BYTES = 8 << 20  # This limits the buffer of packed tokens.
# AMX rounds a sum once for every 32 columns, and the contract's 2^-13 allows for 2048 roundings in all.
MAX_K = 56 * 1024
_STRIP_M, _K_STEP, _BF16_NR = 16, 32, 32  # kernels/bf16_operands.h explains them.


def unit_for(problem: Linear) -> variants.Bf16Unit | None:
    """Returns the CPU's BF16 unit, if it suits the problem and the compiler knows it."""
    x = problem.x
    if not isinstance(x, torch.Tensor) or x.dtype != torch.bfloat16 or x.shape[-1] > MAX_K:
        return None
    variant = variants.chosen()
    unit = variant.bf16_unit
    if unit is None or problem.m < unit.min_m:
        return None
    return unit if compiler.can_build("bf16_gemm", variant.using(unit)) else None


class Bf16Gemm:
    """In a grouped GEMM, it computes only the groups of `unit.min_m` rows or more."""

    def __init__(self, problem: Linear, args: abi.LinearArgs, unit: variants.Bf16Unit) -> None:
        row_bytes = 2 * ceil_div(args.k, _K_STEP) * _K_STEP
        strips = ceil_div(args.m, _STRIP_M)
        # Each group that is large enough for this kernel may end in a strip that it does not fill.
        groups = min(args.batches, args.m // unit.min_m)
        all_strips = strips + groups if problem.grouped else strips * args.batches
        pack_m = _STRIP_M * min(all_strips, PACK_BYTES // (_STRIP_M * row_bytes))
        block_m = min(BLOCK_M, _STRIP_M * strips, pack_m)
        self._packed_bytes = pack_m * row_bytes
        acc_n = min(BLOCK_N, _BF16_NR * ceil_div(args.n, _BF16_NR))
        self._acc_bytes = 4 * len(problem.projections) * block_m * acc_n

        arguments = structs.Bf16Gemm(
            args,
            offsets=abi.Strided(column=4),
            packed=abi.Strided(row=row_bytes, column=2),
            acc=abi.Strided(batch=self._acc_bytes, column=4),
            pack_m=pack_m,
            block_m=block_m,
            block_n=BLOCK_N,
            min_m=unit.min_m,
        )
        pointers = *arguments.linear.pointers, arguments.offsets, arguments.packed, arguments.acc
        elements = (1 if problem.grouped else args.batches) * args.m * args.n * args.k // _STRIP_M
        variant = variants.chosen().using(unit)
        self._call = Call("bf16_gemm", "bf16_gemm", arguments, pointers, elements, variant)

    def __str__(self) -> str:
        return str(self._call)

    def __call__(self, problem: Linear, out: torch.Tensor) -> None:
        threads = self._call.threads()
        # The scratch is one allocation, which malloc keeps for the next call.
        size = self._packed_bytes + threads * self._acc_bytes
        scratch = torch.empty(size // 4, dtype=torch.float32, device="cpu")
        tensors = linear_plans.tensors(problem, out)
        no_offsets = (None,) if problem.offsets is None else ()
        self._call(*tensors, *no_offsets, scratch, scratch[self._packed_bytes // 4 :], acc_threads=threads)
