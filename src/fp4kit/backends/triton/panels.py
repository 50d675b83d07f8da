"""Launches kernels/panel_gemm.py. Each panel takes two launches, and all the panels share one workspace."""

from typing import Any

import torch

from ...core.problems import Linear
from ...runtime import memory
from ..common import abi
from ..common.abi import Kind
from ..common.counting import ceil_div
from . import arguments, gemm
from .arguments import Schedule
from .compiler import Kernel, constants
from .config import PROMOTE_K, Tile
from .launch import Launch

_DECODE_BLOCK_N = 16
_DECODE_BLOCK_K = 256


class PanelLaunches:
    """It is called like `gemm.GemmLaunches`."""

    def __init__(self, problem: Linear, args: abi.LinearArgs, choice: gemm.Choice) -> None:
        config = choice.config
        device = problem.device
        shape = gemm.shape(problem, args)
        geometry = arguments.geometry(args)
        decode = decode_kernel(abi.KINDS[problem.w.format], Kind(args.x.kind), problem.gated)
        decode_steps = ceil_div(args.k, _DECODE_BLOCK_K)
        panel_n = config.panel_n(shape)

        self.launches: list[Launch] = []
        for first_n in range(0, args.n, panel_n):
            n = min(panel_n, args.n - first_n)
            schedule = Schedule(split_k=1, group_size_m=config.group_size_m, first_n=first_n, n=n)
            decode_programs = args.batches * ceil_div(n, _DECODE_BLOCK_N) * decode_steps
            gemm_programs = config.programs(shape._replace(n=n))
            self.launches.append(Launch(decode, device, decode_programs, geometry, schedule))
            self.launches.append(Launch(choice.kernel, device, gemm_programs, geometry, schedule))

        rows = args.batches * min(panel_n, args.n) * shape.projections
        row_bytes = 2 * decode_steps * _DECODE_BLOCK_K
        self._new_panel = memory.allocator((rows, row_bytes), torch.uint8, device)

    def __call__(self, addresses: tuple[Any, ...], offsets: torch.Tensor | None) -> None:
        assert offsets is None, "grouped GEMMs take no panels"
        panel = self._new_panel()
        panel_address = arguments.address(panel)
        for launch in self.launches:
            launch(addresses, panel_address)


def decode_kernel(format: Kind, kind: Kind, gated: bool) -> Kernel:
    values = constants(
        format=format, kind=kind, gated=gated, block_n=_DECODE_BLOCK_N, block_k=_DECODE_BLOCK_K
    )
    return Kernel("panel_gemm", "decode_panel", values)


def gemm_kernel(kind: Kind, gated: bool, tile: Tile) -> Kernel:
    values = constants(
        kind=kind,
        gated=gated,
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
        promote_k=0 if tile.max_unpromoted_k else PROMOTE_K,
        decode_block_k=_DECODE_BLOCK_K,
    )
    return Kernel("panel_gemm", "panel_gemm", values, tile.warps, tile.stages, tile.registers)
