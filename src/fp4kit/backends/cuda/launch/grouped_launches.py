"""Sets up kernels/grouped_gemm.cu and grouped_generic.cu."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ....runtime import memory
from ...common import abi, linear_lists
from ...common.counting import ceil_div, most_token_tiles
from ...common.interface import Declined
from ...common.linear_plans import Runner
from ..heuristics import grouped_config
from ..heuristics.config import Decoding, Output
from ..heuristics.gemm_config import GemmTile
from ..jit import driver
from ..jit.compiler import Kernel
from ..jit.driver import Launch, Slot, TensorMap
from ..variants import LISTED, Variant
from . import structs
from .gemm_launches import STAGING_THREADS, UP, W, X, code_map, staged_columns, staging_first, token_map
from .gemv_launches import GENERIC_TILE

_CACHE_LINE = 128


def generic(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    offsets, blocks = abi.Strided(), _most_tiles(p, GENERIC_TILE, GENERIC_TILE // (1 + gated))
    arguments = p, offsets, ctypes.c_int(gated)
    return Launch(
        Kernel.of("grouped_generic"), device, arguments, (*p.pointers, offsets), blocks=blocks, threads=256
    )


def gemm(
    p: abi.LinearArgs,
    variant: Variant,
    tile: GemmTile,
    decoding: Decoding,
    output: Output,
    device: torch.device,
    come_permuted: bool,
    permutes_out: bool,
) -> tuple[Runner, tuple[Launch, ...]]:
    """Unless the tokens `come_permuted`, a first launch stages those that the decoding needs so."""

    def prepare(
        p: abi.LinearArgs, staged: abi.Strided | None, columns: int
    ) -> tuple[Runner, tuple[Launch, ...]]:
        widths, projections = len(tile.widths), 1 + variant.gated
        groups: Any = structs.groups_of(1)((p,), count=p.batches)
        # Steps share the cache lines of rows that do not start on one.
        straddles = p.projections[0].weights.values.row % _CACHE_LINE > 0
        groups.reads_weights_again = straddles or p.m > p.batches * tile.tokens * 3 // 4
        groups.permutes_out = permutes_out
        maps = TensorMap.storage(widths + projections)
        slots: list[Slot] = [*groups.products[0].pointers, groups.device_offsets]
        mirrors: list[tuple[int, Slot]] = [
            (at, code_map(maps, widths + i, p, i, variant, tile))
            for i, at in enumerate((W, UP)[:projections])
        ]
        if staged is None:
            mirrors += _token_maps(maps, X, p.x.values, columns, p.m, tile)
        else:
            mirrors += _token_maps(maps, len(slots), staged, columns, p.m, tile)
            slots.append(groups.staged)
        most_tiles = _most_tiles(p, tile.tokens, tile.lines // projections)
        kernel = variant.grouped_kernel(tile, decoding, output)
        launch = _product(kernel, tile, most_tiles, device, (maps, groups), slots, mirrors)
        return launch, (launch,)

    if come_permuted or decoding is Decoding.IN_ORDER:
        return prepare(p, None, p.k)
    return staging_first(p, 1, variant.source, device, prepare)


def listed(
    ps: Sequence[abi.LinearArgs], tile: GemmTile, device: torch.device
) -> tuple[Runner, tuple[Launch, ...]]:
    capacity = linear_lists.capacity(len(ps))
    offsets = tuple(itertools.accumulate(p.m for p in ps))
    columns, widths = staged_columns(max(p.k for p in ps)), len(tile.widths)
    staged = abi.Strided(0, 0, 2 * columns, 2)
    groups: Any = structs.groups_of(capacity)(tuple(ps), staged, listed_offsets=offsets, count=len(ps))
    groups.reads_weights_again = any(p.m > tile.tokens for p in ps)

    maps, mirrors = TensorMap.storage(widths + capacity), []
    slots: list[Slot] = []
    for index, p in enumerate(groups.products[: len(ps)]):
        w = p.projections[0].weights
        mirrors.append((len(slots) + 2, code_map(maps, widths + index, p, 0, LISTED, tile)))
        slots += [p.x.values, p.x.scales, w.values, w.scales, p.out]
    mirrors += _token_maps(maps, len(slots), staged, columns, offsets[-1], tile)

    kernel = LISTED.grouped_kernel(tile, Decoding.PERMUTED, Output.PLAIN_16_BITS, capacity)
    tiles = sum(ceil_div(p.m, tile.tokens) * ceil_div(p.n, tile.lines) for p in ps)
    multiply = _product(kernel, tile, tiles, device, (maps, groups), (), ())
    staging = Launch(
        kernel,
        device,
        (groups,),
        (*slots, groups.staged),
        mirrors=mirrors,
        blocks=ceil_div(max(p.m for p in ps) * columns // 8, STAGING_THREADS),
        layers=len(ps),
        threads=STAGING_THREADS,
        function="stage_listed_tokens",
        then=multiply,
    )
    new_tokens = memory.allocator((offsets[-1], columns), torch.int16, device)
    return lambda *tensors: staging(*tensors, new_tokens()), (staging, multiply)


def _most_tiles(p: abi.LinearArgs, tile_tokens: int, tile_rows: int) -> int:
    tiles = most_token_tiles(p.m, p.batches, tile_tokens) * ceil_div(p.n, tile_rows)
    if tiles >= 2**31:
        raise Declined(f"{tiles} tiles are too many for one launch")
    return tiles


def _token_maps(
    maps: ctypes.Array[Any], slot: int, tokens: abi.Strided, columns: int, rows: int, tile: GemmTile
) -> list[tuple[int, TensorMap]]:
    return [
        (slot, token_map(maps, i, tokens, (columns, rows, 1), width)) for i, width in enumerate(tile.widths)
    ]


def _product(
    kernel: Kernel,
    tile: GemmTile,
    most_tiles: int,
    device: torch.device,
    arguments: Sequence[Any],
    slots: Sequence[Slot],
    mirrors: Sequence[tuple[int, Slot]],
) -> Launch:
    return Launch(
        kernel,
        device,
        arguments,
        slots,
        mirrors=mirrors,
        blocks=grouped_config.blocks(most_tiles, driver.capacity(device)),
        threads=128 * (tile.warpgroups + 1),
        shared_bytes=tile.shared_bytes + grouped_config.TILE_LIST_BYTES,
    )
