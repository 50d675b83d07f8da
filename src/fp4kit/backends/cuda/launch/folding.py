"""Sets up the launches before and after an MXFP4 product on FP8 tensor cores: kernels/fold.cu, repair.cu."""

import ctypes
import itertools
from collections.abc import Iterator

import torch

from ...common import abi
from ...common.abi import Kind, Layout
from ...common.counting import ceil_div
from ..jit.compiler import Kernel
from ..jit.driver import Launch

_TOKEN_KINDS = Kind.MXFP4, Kind.BFLOAT16, Kind.FLOAT16, Kind.FLOAT32
_SCALE_WIDTHS = {Layout.PLAIN: (16, 4), Layout.CUBLAS: (4,), Layout.AITER: ()}
_MOST_FOLD_WARPS = 16
_REPAIR_BLOCKS = 127  # a prime, so that the tiles of one wide row spread over all blocks

# These mirror kernels/fold_workspace.cuh, fold_tokens.cuh and generic.cuh.
_ROWS_PER_FLAG = 8
_WARP_EXCHANGE_BYTES = 1168
_TILE, _TILE_THREADS = 64, 256


class Workspace(ctypes.Structure):
    """Offsets into one uint8 tensor of `size` bytes, which starts with the folded tokens.

    Those are [batches, tokens, folded_k(K)] bytes. Factors are float32 and references are bytes, both dense
    as [batch, row] and aligned to 16 bytes. Nothing has to be zeroed.
    """

    _fields_ = (
        ("memory", abi.Strided),
        ("token_factors", ctypes.c_int64),
        ("row_factors", ctypes.c_int64 * 2),
        ("references", ctypes.c_int64 * 2),
        ("wide_tokens", ctypes.c_int64),
        ("wide_rows", ctypes.c_int64 * 2),
        ("flags_end", ctypes.c_int64),
    )

    @property
    def size(self) -> int:
        return 16 * ceil_div(self.flags_end, 16)


class Schedule(ctypes.Structure):
    _fields_ = (
        ("groups", ctypes.c_uint32),
        ("scan_blocks", ctypes.c_uint32 * 2),
        ("scale_widths", ctypes.c_int * 2),
        ("passes", ctypes.c_int),
    )


class Repair(ctypes.Structure):
    _fields_ = (("tiles", ctypes.c_uint32), ("gated", ctypes.c_int))


def folded_k(k: int) -> int:
    return 128 * ceil_div(k, 128)


def workspace(p: abi.LinearArgs, gated: bool) -> Workspace:
    """`memory` is the slot for the tensor, and has the strides of the folded tokens."""
    tokens, rows, pitch = p.batches * p.m, p.batches * p.n, folded_k(p.k)
    layout, end = Workspace(abi.Strided(0, p.m * pitch, pitch, 1)), tokens * pitch

    def reserve(size: int, alignment: int = 16) -> int:
        nonlocal end
        start = end + -end % alignment
        end = start + size
        return int(start)

    layout.token_factors = reserve(4 * tokens)
    for projection in range(1 + gated):
        layout.row_factors[projection], layout.references[projection] = reserve(4 * rows), reserve(rows)
    layout.wide_tokens = reserve(tokens)
    for projection in range(1 + gated):
        layout.wide_rows[projection] = reserve(_row_groups(p), alignment=1)
    layout.flags_end = end
    return layout


def fold(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    """Takes the tensors of `abi.LinearArgs.pointers`, then the workspace."""
    p, layout, kind = abi.LinearArgs.from_buffer_copy(p), workspace(p, gated), Kind(p.x.kind)
    warp_loads = ceil_div(p.k, 32 * 32 * _held_blocks(kind))
    passes = ceil_div(warp_loads, _MOST_FOLD_WARPS)
    warps = max(2, ceil_div(warp_loads, passes))
    scan_blocks = ceil_div(_row_groups(p), warps)
    widths = tuple(_scale_width(projection.weights, p.k) for projection in p.projections)
    schedule = Schedule(_row_groups(p), (scan_blocks, (1 + gated) * scan_blocks), widths, passes)
    return Launch(
        _fold_kernel(kind, _is_aligned(p.x), passes == 1),
        device,
        (p, layout, schedule),
        (*p.pointers, layout.memory),
        blocks=schedule.scan_blocks[1] + p.batches * p.m,
        threads=32 * warps,
        shared_bytes=warps * _WARP_EXCHANGE_BYTES,
    )


def repair(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    """Takes the same tensors as `fold`."""
    p, layout = abi.LinearArgs.from_buffer_copy(p), workspace(p, gated)
    tiles = p.batches * ceil_div(p.m, _TILE) * ceil_div(p.n, _TILE // (1 + gated))
    return Launch(
        Kernel.of("repair"),
        device,
        (p, layout, Repair(tiles, gated)),
        (*p.pointers, layout.memory),
        blocks=min(tiles, _REPAIR_BLOCKS),
        threads=_TILE_THREADS,
    )


def kernels() -> Iterator[Kernel]:
    """All that `fold` and `repair` can launch."""
    yield Kernel.of("repair")
    yield from itertools.starmap(_fold_kernel, itertools.product(_TOKEN_KINDS, (True, False), (True, False)))


def _fold_kernel(kind: Kind, aligned: bool, one_pass: bool) -> Kernel:
    return Kernel.of("fold", kind=kind, held=_held_blocks(kind), aligned=aligned, one_pass=one_pass)


def _held_blocks(kind: Kind) -> int:
    """One block of codes is too little work to pay for a thread's setup."""
    return 2 if kind is Kind.MXFP4 else 1


def _is_aligned(x: abi.Operand) -> bool:
    if x.kind != Kind.MXFP4:
        return bool(x.vectorized)
    plain = x.code_layout == x.scale_layout == Layout.PLAIN
    return bool(plain and x.values.rows_aligned(16) and x.scales.rows_aligned(1))


def _scale_width(w: abi.Operand, k: int) -> int:
    widths = _SCALE_WIDTHS[Layout(w.scale_layout)]
    return next((width for width in widths if k // 32 % width == 0 and w.scales.rows_aligned(width)), 1)


def _row_groups(p: abi.LinearArgs) -> int:
    return int(p.batches * ceil_div(p.n, _ROWS_PER_FLAG))
