"""Sets up kernels/moe/grouped_gemm.cu and grouped_generic.cu."""

import ctypes
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ....runtime import memory
from ...common import abi, linear_lists
from ...common.counting import ceil_div, max_m_tiles
from ...common.interface import Declined
from ..heuristics import grouped_config
from ..heuristics.config import Decoding, Output
from ..heuristics.gemm_config import GemmTile
from ..jit import driver
from ..jit.compiler import Kernel
from ..jit.driver import Launch, Pointer, TensorMap
from ..variants import LISTED, Variant
from . import generic_launches, structs
from .fp8_launches import Preparation
from .gemm_launches import INTERLEAVE_THREADS, UP, Launches, W, X, after_preparing_x, interleaved_columns
from .moe_launches import shares_cache_lines
from .structs import Fp8Scales
from .tensor_maps import code_maps, x_map


def generic(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    offsets = abi.Strided()
    return Launch(
        Kernel.of("grouped_generic"),
        device,
        (p, offsets, ctypes.c_int(gated)),
        (*p.pointers, offsets),
        blocks=_max_tiles(p, generic_launches.TILE, generic_launches.TILE // (1 + gated)),
        threads=generic_launches.THREADS,
    )


def gemm(
    p: abi.LinearArgs,
    variant: Variant,
    tile: GemmTile,
    decoding: Decoding,
    output: Output,
    device: torch.device,
) -> Launches:
    matmul = partial(_matmul, variant, tile, decoding, output, device)
    return after_preparing_x(p, 1, variant, decoding, device, matmul)


def moe_gate_and_up(
    p: abi.LinearArgs,
    tokens: int,
    variant: Variant,
    tile: GemmTile,
    interleaves_out: bool,
    device: torch.device,
    prepare: Preparation | None = None,
) -> Launches:
    """`p.m` counts the slots. After the offsets, the runner takes moe_permute's order and its rows of x.

    In 16 bits, a tile that gathers takes x as it is stored, with `tokens` rows. Any other takes moe_permute's
    copies in its place. In FP8, the runner takes x as it is stored, and then what `prepare` has made, after
    moe_permute has sorted the token scales and, unless the tile gathers, the tokens.
    """

    def matmul(_: abi.LinearArgs, x: abi.Strided | None, columns: int, fp8: Fp8Scales | None) -> Launches:
        options = variant, tile, tile.decodings[-1], Output.PLAIN_16_BITS, device
        return _matmul(*options, p, x, columns, fp8, in_moe=True, interleaves_out=interleaves_out)

    if prepare is not None:
        return matmul(p, prepare.x, prepare.columns, prepare.scales)
    if tile.gathers_x:
        stored = abi.LinearArgs(x=p.x, m=tokens, k=p.k)
        return after_preparing_x(stored, 1, variant, Decoding.INTERLEAVED, device, matmul)
    p = abi.LinearArgs.from_buffer_copy(p)
    p.x.values = abi.Strided(0, 0, 2 * p.k, 2)
    return matmul(p, None, p.k, None)


def moe_down(
    p: abi.LinearArgs,
    variant: Variant,
    tile: GemmTile,
    decoding: Decoding,
    output: Output,
    device: torch.device,
) -> Launches:
    """Gate and up have left x in the order that a decoding to 16 bits needs, or in order for FP8.

    After the offsets, the runner takes moe_permute's order, and None in place of its rows of x.
    """
    matmul = partial(_matmul, variant, tile, decoding, output, device, in_moe=True)
    return after_preparing_x(p, 1, variant, decoding if tile.fp8 else Decoding.IN_ORDER, device, matmul)


def _matmul(
    variant: Variant,
    tile: GemmTile,
    decoding: Decoding,
    output: Output,
    device: torch.device,
    p: abi.LinearArgs,
    interleaved_x: abi.Strided | None,
    columns: int,
    fp8: Fp8Scales | None,
    in_moe: bool = False,
    interleaves_out: bool = False,
) -> Launches:
    # A group with several tiles along M reads its weights again.
    has_large_groups = p.m > p.batches * tile.block_m * 3 // 4
    args: Any = structs.grouped_args(1)(
        problems=(p,),
        interleaved_x=interleaved_x or abi.Strided(),
        groups=p.batches,
        reads_weights_again=shares_cache_lines(p, tile.block_k) or has_large_groups,
        interleaves_out=interleaves_out,
    )
    x_maps = 0 if tile.gathers_x else len(tile.wgmma_ns)
    projections = 1 + variant.gated
    maps = TensorMap.storage(x_maps + projections)
    pointers: list[Pointer] = [*args.problems[0].pointers, args.device_offsets]
    if in_moe:
        pointers += [args.order, args.x_rows]
    codes = code_maps(maps, x_maps, p, variant, tile)
    aliases: list[tuple[int, Pointer]] = [*zip((W, UP), codes, strict=False)]
    x_at, x = X, p.x.values
    if interleaved_x is not None:
        x_at, x = len(pointers), interleaved_x
        pointers.append(args.interleaved_x)
    if fp8 is not None:
        args.fp8 = fp8
        pointers += [args.fp8.tokens, args.fp8.rows]
    if not tile.gathers_x:
        aliases += _x_aliases(maps, x_at, x, columns, p.m, tile)
    max_tiles = _max_tiles(p, tile.block_m, tile.block_n // projections)
    kernel = variant.grouped_kernel(tile, decoding, output)
    launch = _grouped_launch(kernel, tile, output, max_tiles, device, (maps, args), pointers, aliases)
    return launch, (launch,)


def listed(ps: Sequence[abi.LinearArgs], tile: GemmTile, device: torch.device) -> Launches:
    """Runs unrelated matmuls in two launches, which share their arguments: one expands x, one multiplies."""
    max_problems = linear_lists.capacity(len(ps))
    offsets = tuple(itertools.accumulate(p.m for p in ps))
    columns = interleaved_columns(max(p.k for p in ps))
    interleaved_x = abi.Strided(0, 0, 2 * columns, 2)
    args: Any = structs.grouped_args(max_problems)(
        problems=tuple(ps),
        interleaved_x=interleaved_x,
        listed_offsets=offsets,
        groups=len(ps),
        reads_weights_again=any(p.m > tile.block_m for p in ps),
    )

    x_maps = len(tile.wgmma_ns)
    maps = TensorMap.storage(x_maps + max_problems)
    pointers: list[Pointer] = []
    aliases: list[tuple[int, Pointer]] = []
    for index, p in enumerate(args.problems[: len(ps)]):
        w = p.projections[0].weights
        pointers += [p.x.values, p.x.scales]
        aliases.append((len(pointers), code_maps(maps, x_maps + index, p, LISTED, tile)[0]))
        pointers += [w.values, w.scales, p.out]
    aliases += _x_aliases(maps, len(pointers), interleaved_x, columns, offsets[-1], tile)
    pointers.append(args.interleaved_x)

    kernel = LISTED.grouped_kernel(tile, Decoding.INTERLEAVED, Output.PLAIN_16_BITS, max_problems)
    tiles = sum(ceil_div(p.m, tile.block_m) * ceil_div(p.n, tile.block_n) for p in ps)
    multiply = _grouped_launch(kernel, tile, Output.PLAIN_16_BITS, tiles, device, (maps, args), (), ())
    interleave = Launch(
        kernel,
        device,
        (args,),
        pointers,
        aliases=aliases,
        blocks=ceil_div(max(p.m for p in ps) * columns // 8, INTERLEAVE_THREADS),
        blocks_y=len(ps),
        threads=INTERLEAVE_THREADS,
        function="interleave_listed_x",
        then=multiply,
    )
    new_x = memory.allocator((offsets[-1], columns), torch.int16, device)
    return lambda *tensors: interleave(*tensors, new_x()), (interleave, multiply)


def _max_tiles(p: abi.LinearArgs, block_m: int, output_n: int) -> int:
    """The most tiles that any offsets can give."""
    tiles = max_m_tiles(p.m, p.batches, block_m) * ceil_div(p.n, output_n)
    if tiles >= 2**31:
        raise Declined(f"{tiles} tiles are too many for one launch")
    return tiles


def _x_aliases(
    maps: ctypes.Array[Any], at: int, x: abi.Strided, columns: int, m: int, tile: GemmTile
) -> list[tuple[int, TensorMap]]:
    """One descriptor for each wgmma N, all of which take the launch's tensor number `at`."""
    return [(at, x_map(maps, i, x, (columns, m, 1), wgmma_n)) for i, wgmma_n in enumerate(tile.wgmma_ns)]


def _grouped_launch(
    kernel: Kernel,
    tile: GemmTile,
    output: Output,
    max_tiles: int,
    device: torch.device,
    arguments: Sequence[Any],
    pointers: Sequence[Pointer],
    aliases: Sequence[tuple[int, Pointer]],
) -> Launch:
    return Launch(
        kernel,
        device,
        arguments,
        pointers,
        aliases=aliases,
        blocks=grouped_config.grid_size(max_tiles, driver.capacity(device)),
        threads=tile.threads,
        shared_bytes=grouped_config.shared_bytes(tile, output),
    )
