"""Sets up kernels/gemm.cu, with the launches before and after it that its config needs."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....runtime import memory
from ...common import abi
from ...common.abi import Layout
from ...common.counting import ceil_div
from ...common.linear_plans import Runner
from ..heuristics.config import Decoding, Shape, TokenSource
from ..heuristics.gemm_config import GemmConfig, GemmTile
from ..jit.compiler import Kernel
from ..jit.driver import Launch, Slot, TensorMap
from ..variants import Variant
from . import folding
from .structs import Divisor, GemmSchedule

X, W, UP = 0, 3, 7  # where their values are among a runner's tensors; scales and global scales follow
_Part = tuple[Slot, int]  # and its offset
# From a product, its staged tokens if any and their columns, to a runner that takes those tokens last.
Prepare = Callable[[abi.LinearArgs, abi.Strided | None, int], tuple[Runner, tuple[Launch, ...]]]

STAGING_THREADS = 256
_BAND_TOKENS = 1024  # so many stay in L2 while all rows pass
_SUMMING_BLOCKS = 528


def gemm(
    p: abi.LinearArgs, shape: Shape, variant: Variant, config: GemmConfig, device: torch.device
) -> tuple[Runner, tuple[Launch, ...]]:
    plan = {Decoding.IN_ORDER: _in_order, Decoding.PERMUTED: _permuted, Decoding.FOLDED: _folded}
    return plan[config.decoding](_Gemm(shape, variant, config, device), p)


class _Gemm:
    """The product itself, on tokens that are ready for TMA."""

    def __init__(self, shape: Shape, variant: Variant, config: GemmConfig, device: torch.device) -> None:
        self.shape, self.variant, self.config, self.device = shape, variant, config, device
        self.schedule = self._schedule()

    def prepare(
        self, p: abi.LinearArgs, staged: abi.Strided | None, columns: int, parts: Sequence[_Part] = ()
    ) -> tuple[Runner, tuple[Launch, ...]]:
        """The runner takes `p`'s tensors, then that of the `staged` tokens, if any, in which `parts` lie."""
        config, device, maps = self.config, self.device, TensorMap.storage(3)
        kernel = self.variant.gemm_kernel(config.tile, config.decoding)
        source, sizes = p.x.values if staged is None else staged, (columns, p.m, p.batches)
        tokens = token_map(maps, 0, source, sizes, self.schedule.most_tokens)
        slots: list[Slot] = [*p.pointers]
        mirrors = [
            (at, code_map(maps, 1 + i, p, i, self.variant, config.tile)) for i, at in enumerate((W, UP))
        ]
        if staged is None:
            mirrors.append((X, tokens))
        else:
            slots.append(_Workspace(tokens, parts) if parts else tokens)
        summing = self._summing(kernel, p) if config.leaves_partial_sums else None
        if summing is not None:
            slots.append(self.schedule.partial_sums)
        launch = Launch(
            kernel,
            device,
            (maps, p, self.schedule),
            slots,
            mirrors=mirrors,
            blocks=config.blocks * config.tiling.height,
            threads=128 * (config.tile.warpgroups + 1),
            shared_bytes=config.tile.shared_bytes,
            cluster=config.cluster * config.tiling.height,
            then=summing,
        )
        if summing is None:
            return launch, (launch,)
        new_sums = memory.allocator((config.partial_bytes,), torch.uint8, device)
        return lambda *tensors: launch(*tensors, new_sums()), (launch, summing)

    def _schedule(self) -> GemmSchedule:
        shape, config, tiling = self.shape, self.config, self.config.tiling
        token_tiles, row_tiles = tiling.token_tiles, tiling.row_tiles
        width = min(_BAND_TOKENS // tiling.width, token_tiles)
        return GemmSchedule(
            steps=Divisor.of(tiling.steps),
            batch_tiles=Divisor.of(token_tiles * row_tiles),
            band_tiles=Divisor.of(width * row_tiles),
            band_width=Divisor.of(width),
            last_band_width=Divisor.of(token_tiles % width or width),
            sharing_blocks=Divisor.of(config.sharing_blocks or 1),
            shared_steps=Divisor.of(config.shared_tiles * tiling.steps or 1),
            tiles=tiling.count,
            full_bands=token_tiles // width,
            shared_tiles=config.shared_tiles,
            most_tokens=tiling.most_tokens,
            shorter_tiles=-shape.tokens % token_tiles,
            cluster=Divisor.of(config.cluster),
            plain_output=shape.plain_output,
            in_pairs=tiling.paired,
        )

    def _summing(self, kernel: Kernel, p: abi.LinearArgs) -> Launch:
        tiling = self.config.tiling
        octets, warpgroups = tiling.octets, self.config.shared_tiles * tiling.height * tiling.tile.warpgroups
        octets_per_block = ceil_div(octets, max(1, _SUMMING_BLOCKS // warpgroups))
        arguments = p, self.schedule, ctypes.c_int(octets_per_block)
        blocks = warpgroups * ceil_div(octets, octets_per_block)
        return Launch(kernel, self.device, arguments, (), blocks=blocks, threads=128, function="gemm_sum")


def _in_order(gemm: _Gemm, p: abi.LinearArgs) -> tuple[Runner, tuple[Launch, ...]]:
    return gemm.prepare(p, None, p.k)


def _permuted(gemm: _Gemm, p: abi.LinearArgs) -> tuple[Runner, tuple[Launch, ...]]:
    return staging_first(p, gemm.shape.batches, gemm.variant.source, gemm.device, gemm.prepare)


def _folded(gemm: _Gemm, p: abi.LinearArgs) -> tuple[Runner, tuple[Launch, ...]]:
    gated, device = gemm.variant.gated, gemm.device
    layout = folding.workspace(p, gated)
    fold, repair = folding.fold(p, gated, device), folding.repair(p, gated, device)
    new_workspace = memory.allocator((layout.size,), torch.uint8, device)

    # To the product, the rows' factors are their global scales.
    folded = abi.LinearArgs.from_buffer_copy(p)
    folded.x.global_scale = abi.Strided(0, 4 * p.m, 4, 4)
    parts: list[_Part] = [(folded.x.global_scale, layout.token_factors)]
    for index, projection in enumerate(folded.projections[: 1 + gated]):
        projection.weights.global_scale = abi.Strided(0, 4 * p.n, 4, 4)
        gemm.schedule.references[index] = abi.Strided(0, p.n, 1, 1)
        parts.append((projection.weights.global_scale, layout.row_factors[index]))
        parts.append((gemm.schedule.references[index], layout.references[index]))
    multiply, launches = gemm.prepare(folded, layout.memory, folding.folded_k(p.k), parts)
    replaced = X + 2, W + 2, UP + 2

    def run(*tensors: torch.Tensor | None) -> None:
        workspace = new_workspace()
        fold(*tensors, workspace)
        multiply(*[None if at in replaced else tensor for at, tensor in enumerate(tensors)], workspace)
        repair(*tensors, workspace)

    return run, (fold, *launches, repair)


class _Workspace:
    """A slot for a tensor that starts with the tokens, and whose later parts have slots of their own."""

    def __init__(self, tokens: Slot, parts: Sequence[_Part]) -> None:
        self._parts = ((tokens, 0), *parts)

    @property
    def data(self) -> int:
        return self._parts[0][0].data

    @data.setter
    def data(self, address: int) -> None:
        for slot, offset in self._parts:
            slot.data = address + offset


def staging_first(
    p: abi.LinearArgs, batches: int, source: TokenSource, device: torch.device, prepare: Prepare
) -> tuple[Runner, tuple[Launch, ...]]:
    columns = staged_columns(p.k)
    x, staged = abi.Operand.from_buffer_copy(p.x), abi.Strided(0, 2 * columns * p.m, 2 * columns, 2)
    extent = abi.Extent(batches, p.m, columns // 8)
    new_tokens = memory.allocator((batches, p.m, columns), torch.int16, device)
    staging = Launch(
        Kernel.of("stage_tokens", source=source),
        device,
        (x, staged, extent, ctypes.c_int(p.k)),
        (*x.pointers, staged),
        blocks=ceil_div(extent.size, STAGING_THREADS),
        threads=STAGING_THREADS,
    )
    multiply, launches = prepare(p, staged, columns)

    def run(*tensors: torch.Tensor | None) -> None:
        tokens = new_tokens()
        staging(*tensors[X:W], tokens)
        multiply(*tensors, tokens)

    return run, (staging, *launches)


def staged_columns(k: int) -> int:
    return 64 * ceil_div(k, 64)


def token_map(
    maps: ctypes.Array[Any], index: int, tokens: abi.Strided, sizes: tuple[int, int, int], box_tokens: int
) -> TensorMap:
    """`sizes` are the columns, tokens and batches."""
    return TensorMap(
        maps,
        index,
        element_size=tokens.column,
        sizes=sizes,
        strides=(tokens.row, tokens.batch),
        box=(128 // tokens.column, box_tokens),
        swizzle=128,
    )


def code_map(
    maps: ctypes.Array[Any], index: int, p: abi.LinearArgs, projection: int, variant: Variant, tile: GemmTile
) -> TensorMap:
    values, pitch = p.projections[projection].weights.values, tile.step_k // 2
    aiter = variant.code_layout is Layout.AITER
    # Aiter interleaves 16 rows, so they are one row to TMA, in elements wide enough for a box to span it.
    merged, element_size = (16, 8) if aiter else (1, 1)
    return TensorMap(
        maps,
        index,
        element_size=element_size,
        sizes=(merged * p.k // 2 // element_size, p.n // merged, p.batches),
        strides=(merged * values.row, values.batch),
        box=(merged * pitch // element_size, tile.lines // (1 + variant.gated) // merged),
        swizzle=0 if aiter else pitch,
    )
