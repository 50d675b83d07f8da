"""What the planners of all the Triton GEMMs share: a problem's shape, and the launches with split-K."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...core.plans import Sizes
from ...core.problems import Linear
from ...runtime import memory
from ..common import abi
from ..common.counting import ceil_div
from ..common.interface import NeedsOwnResult
from . import arguments
from .arguments import Schedule
from .compiler import Kernel, constants
from .config import PROMOTE_K, Config, Shape
from .launch import Launch

_REDUCE_BLOCK_M = 4
_REDUCE_BLOCK_N = 128


class Choice(NamedTuple):
    kernel: Kernel
    config: Config

    def for_self_test(self) -> "Choice":
        """Returns the same kernels, with only as much split-K and as large a panel as a small problem has."""
        config = self.config
        small = config._replace(split_k=min(config.split_k, 2), max_panel_rows=config.tile.block_n)
        return Choice(self.kernel, small)

    def self_test_sizes(self, whole_steps: bool = False) -> Sizes:
        """Returns sizes that reach past one tile and one promotion, and by default end within a step."""
        tile = self.config.tile
        return Sizes(tile.block_m + 3, tile.block_n + 16, PROMOTE_K + (256 if whole_steps else 192))


class GemmLaunches:
    """Launches decoding_gemm, blackwell_gemm or mfma_gemm, and with split-K the reduction after it."""

    def __init__(self, problem: Linear, args: abi.LinearArgs, choice: Choice) -> None:
        config = choice.config
        device = problem.device
        sizes = shape(problem, args)
        fixed = arguments.geometry(args), Schedule(config.split_k, config.group_size_m, first_n=0, n=args.n)
        self._gemm = Launch(choice.kernel, device, config.programs(sizes), *fixed)
        self._reduce = None
        self.launches = [self._gemm]
        if config.split_k > 1:
            programs = args.batches * ceil_div(args.m, _REDUCE_BLOCK_M) * ceil_div(args.n, _REDUCE_BLOCK_N)
            self._reduce = Launch(reduce_kernel(problem.gated), device, programs, *fixed)
            self._new_partials = memory.allocator((config.partial_bytes(sizes),), torch.uint8, device)
            self.launches.append(self._reduce)

    def __call__(
        self, addresses: tuple[Any, ...], offsets: torch.Tensor | None, descriptors: tuple[Any, ...] = ()
    ) -> None:
        """`addresses` come from `arguments.gemm_addresses`."""
        partials = None if self._reduce is None else self._new_partials()
        partials_address = arguments.address(partials)
        self._gemm(addresses, partials_address, arguments.address(offsets), descriptors=descriptors)
        if self._reduce is not None:
            self._reduce(addresses, partials_address)


def unused_pointers(grouped: bool) -> tuple[str, ...]:
    """A grouped GEMM never splits K, and any other GEMM has no offsets."""
    return ("partials",) if grouped else ("offsets",)


def reduce_kernel(gated: bool) -> Kernel:
    values = constants(gated=gated, block_m=_REDUCE_BLOCK_M, block_n=_REDUCE_BLOCK_N)
    return Kernel("epilogue", "split_k_reduce", values)


def shape(problem: Linear, args: abi.LinearArgs) -> Shape:
    """Raises NeedsOwnResult unless the output's rows are contiguous."""
    size = problem.result_dtype.itemsize
    if args.out.column != size:
        raise NeedsOwnResult
    return Shape(
        batches=1 if problem.grouped else args.batches,
        m=args.m,
        n=args.n,
        k=args.k,
        projections=len(problem.projections),
        aligned_out=args.n % 8 == 0 and args.out.rows_aligned(16, size),
        float32_out=problem.result_dtype == torch.float32,
        groups=args.batches if problem.grouped else 0,
    )


def weights(problem: Linear, args: abi.LinearArgs) -> list[abi.Operand]:
    """Returns the weights of each projection that the problem has."""
    return [projection.weights for projection in args.projections[: len(problem.projections)]]


def has_aligned_codes(q: abi.Operand, k: int) -> bool:
    """Whether the codes lie in aligned runs of 16 bytes, which is ALIGNED_CODES in kernels/loads.py."""
    return k % 32 == 0 and q.values.rows_aligned(16)


def result_allocator(problem: Linear) -> Callable[[], torch.Tensor]:
    return memory.allocator(problem.result_shape, problem.result_dtype, problem.device)
