"""Sets up kernels/panel_gemm.py: two launches for each panel, which all share one workspace."""

from collections.abc import Sequence

import torch

from ...core.problems import Linear
from ...runtime import memory
from ..common import abi
from ..common.abi import Kind
from ..common.counting import ceil_div
from . import arguments
from .arguments import Schedule
from .compiler import Kernel, constants
from .config import RUN_K, Tile
from .launch import Launch
from .tiled import Choice, shape

_DECODED_ROWS, _DECODED_K = 16, 256


class PanelProduct:
    def __init__(self, problem: Linear, p: abi.LinearArgs, choice: Choice) -> None:
        (kernel, config), device, sizes = choice, problem.w.device, shape(problem, p)
        decoding = decoding_kernel(abi.KINDS[problem.w.format], Kind(p.x.kind), problem.gated)
        geometry, rows, steps = arguments.geometry(p), config.panel_rows(sizes), ceil_div(p.k, _DECODED_K)
        self.launches: list[Launch] = []
        for first_row in range(0, p.n, rows):
            panel = sizes._replace(rows=min(rows, p.n - first_row))
            fixed = geometry, Schedule(1, config.band, first_row, panel.rows)
            programs = p.batches * ceil_div(panel.rows, _DECODED_ROWS) * steps
            self.launches.append(Launch(decoding, device, programs, *fixed))
            self.launches.append(Launch(kernel, device, config.programs(panel), *fixed))
        lines = p.batches * min(rows, p.n) * sizes.projections
        self._new_panel = memory.allocator((lines, 2 * steps * _DECODED_K), torch.uint8, device)

    def __call__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        """`tensors` are those of `abi.LinearArgs.pointers`."""
        panel = self._new_panel()
        addresses = arguments.addresses((*tensors, panel))
        for launch in self.launches:
            launch(addresses)


def decoding_kernel(format: Kind, kind: Kind, gated: bool) -> Kernel:
    values = constants(format=format, kind=kind, gated=gated, rows=_DECODED_ROWS, step_k=_DECODED_K)
    return Kernel("panel_gemm", "decode_panel", values)


def product_kernel(kind: Kind, gated: bool, tile: Tile) -> Kernel:
    values = constants(
        kind=kind,
        gated=gated,
        tokens=tile.tokens,
        lines=tile.lines,
        step_k=tile.step_k,
        run_k=0 if tile.one_run_k else RUN_K,
        panel_step_k=_DECODED_K,
    )
    return Kernel("panel_gemm", "panel_gemm", values, tile.warps, tile.stages, tile.registers)
