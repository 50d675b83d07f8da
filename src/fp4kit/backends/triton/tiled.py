"""Sets up any kernel that follows kernels/tiles.py, and the summing of its splits."""

from collections.abc import Callable, Sequence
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
from .config import RUN_K, Config, Shape
from .launch import Launch

_SUMMED_TOKENS, _SUMMED_ROWS = 4, 128


class Choice(NamedTuple):
    kernel: Kernel
    config: Config

    @property
    def self_test(self) -> "Choice":
        """The same kernels, with the splits and panels that a small problem has room for."""
        return Choice(
            self.kernel,
            self.config._replace(splits=min(self.config.splits, 2), panel_lines=self.config.tile.lines),
        )

    def trial_sizes(self, whole_steps: bool = False) -> Sizes:
        tile = self.config.tile
        return Sizes(tile.tokens + 3, tile.lines + 16, RUN_K + (256 if whole_steps else 192))


class TiledProduct:
    def __init__(self, problem: Linear, p: abi.LinearArgs, choice: Choice) -> None:
        (kernel, config), device, sizes = choice, problem.w.device, shape(problem, p)
        fixed = arguments.geometry(p), Schedule(config.splits, config.band, 0, p.n)
        self.launches = [Launch(kernel, device, config.programs(sizes), *fixed)]
        self._new_partials: Callable[[], torch.Tensor] | None = None
        if config.splits > 1:
            programs = p.batches * ceil_div(p.m, _SUMMED_TOKENS) * ceil_div(p.n, _SUMMED_ROWS)
            self.launches.append(Launch(summing_kernel(problem.gated), device, programs, *fixed))
            self._new_partials = memory.allocator((config.partial_bytes(sizes),), torch.uint8, device)

    def __call__(self, tensors: Sequence[torch.Tensor | None], *descriptors: Any) -> None:
        """`tensors` are those that a runner takes."""
        partials = None if self._new_partials is None else self._new_partials()
        addresses = arguments.product_addresses(tensors, partials)
        self.launches[0](addresses, *descriptors)
        if partials is not None:
            self.launches[1](addresses)


def summing_kernel(gated: bool) -> Kernel:
    return Kernel("tiles", "sum_splits", constants(gated=gated, tokens=_SUMMED_TOKENS, rows=_SUMMED_ROWS))


def shape(problem: Linear, p: abi.LinearArgs) -> Shape:
    size = problem.result_dtype.itemsize
    if p.out.column != size:
        raise NeedsOwnResult
    aligned = p.n % 8 == 0 and p.out.rows_aligned(16, size)
    batches, groups = (p.batches, 0) if problem.offsets is None else (1, p.batches)
    return Shape(batches, p.m, p.n, p.k, 1 + (problem.gated), aligned, size == 4, groups)


def weights(problem: Linear, p: abi.LinearArgs) -> list[abi.Operand]:
    return [projection.weights for projection in p.projections[: 1 + (problem.gated)]]


def has_aligned_codes(q: abi.Operand, k: int) -> bool:
    """See kernels/loads.py."""
    return k % 32 == 0 and q.values.rows_aligned(16)
