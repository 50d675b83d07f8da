"""Sets up the kernels before and after an MXFP4 matmul on FP8 tensor cores. They are in kernels/fp8/."""

import itertools
from collections.abc import Iterator

import torch

from ...common import abi
from ...common.abi import Kind, Layout
from ...common.counting import ceil_div
from ..jit.compiler import Kernel
from ..jit.driver import Launch
from . import generic_launches
from .structs import Fp8Fallback, Fp8Schedule, Fp8Workspace

_X_KINDS = Kind.MXFP4, Kind.BFLOAT16, Kind.FLOAT16, Kind.FLOAT32
_SCALE_ALIGNMENTS = {Layout.PLAIN: (16, 4), Layout.CUBLAS: (4,), Layout.AITER: ()}
_MAX_PREPARE_WARPS = 16
_FALLBACK_CTAS = 127  # This is a prime, so that the tiles of one lossy row spread over all CTAs.

# These two mirror workspace.cuh and convert_x.cuh.
_ROWS_PER_FLAG = 8
_WARP_BUFFER_BYTES = 1168


def padded_k(k: int) -> int:
    return 128 * ceil_div(k, 128)


def workspace(p: abi.LinearArgs, gated: bool) -> Fp8Workspace:
    """Lays out one uint8 tensor, which need not be zeroed. `memory` has the strides of x in FP8."""
    tokens = p.batches * p.m
    rows = p.batches * p.n
    pitch = padded_k(p.k)
    layout = Fp8Workspace(memory=abi.Strided(0, p.m * pitch, pitch, 1))
    end = tokens * pitch

    def reserve(size: int, alignment: int = 16) -> int:
        nonlocal end
        start = end + -end % alignment
        end = start + size
        return int(start)

    layout.token_scales = reserve(4 * tokens)
    for projection in range(1 + gated):
        layout.row_scales[projection] = reserve(4 * rows)
        layout.max_scales[projection] = reserve(rows)
    layout.lossy_tokens = reserve(tokens)
    for projection in range(1 + gated):
        layout.lossy_rows[projection] = reserve(_row_groups(p), alignment=1)
    layout.flags_end = end
    return layout


def prepare(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    """The launch takes the tensors of `p.pointers`, and then the workspace."""
    p = abi.LinearArgs.from_buffer_copy(p)
    layout = workspace(p, gated)
    kind = Kind(p.x.kind)
    warp_loads = ceil_div(p.k, 32 * 32 * _blocks_per_thread(kind))
    passes = ceil_div(warp_loads, _MAX_PREPARE_WARPS)
    warps = max(2, ceil_div(warp_loads, passes))
    scan_ctas = ceil_div(_row_groups(p), warps)
    schedule = Fp8Schedule(
        row_groups=_row_groups(p),
        scan_ends=(scan_ctas, (1 + gated) * scan_ctas),
        scale_alignments=tuple(_scale_alignment(projection.weights, p.k) for projection in p.projections),
        passes=passes,
    )
    return Launch(
        _prepare_kernel(kind, _is_aligned(p.x), passes == 1),
        device,
        (p, layout, schedule),
        (*p.pointers, layout.memory),
        blocks=schedule.scan_ends[1] + p.batches * p.m,
        threads=32 * warps,
        shared_bytes=warps * _WARP_BUFFER_BYTES,
    )


def fallback(p: abi.LinearArgs, gated: bool, device: torch.device) -> Launch:
    """The launch takes the same tensors as that of `prepare`."""
    p = abi.LinearArgs.from_buffer_copy(p)
    layout = workspace(p, gated)
    tiles = generic_launches.tile_count(p, gated)
    return Launch(
        Kernel.of("fp8_fallback"),
        device,
        (p, layout, Fp8Fallback(tiles, gated)),
        (*p.pointers, layout.memory),
        blocks=min(tiles, _FALLBACK_CTAS),
        threads=generic_launches.THREADS,
    )


def kernels() -> Iterator[Kernel]:
    """Yields every kernel that `prepare` and `fallback` can launch."""
    yield Kernel.of("fp8_fallback")
    yield from itertools.starmap(_prepare_kernel, itertools.product(_X_KINDS, (True, False), (True, False)))


def _prepare_kernel(kind: Kind, aligned: bool, one_pass: bool) -> Kernel:
    return Kernel.of(
        "fp8_prepare",
        kind=kind,
        blocks_per_thread=_blocks_per_thread(kind),
        aligned=aligned,
        one_pass=one_pass,
    )


def _blocks_per_thread(kind: Kind) -> int:
    """One block of codes is too little work to pay for a thread's setup, whereas one of floats is enough."""
    return 2 if kind is Kind.MXFP4 else 1


def _is_aligned(x: abi.Operand) -> bool:
    if x.kind != Kind.MXFP4:
        return bool(x.vectorized)
    plain = x.code_layout == x.scale_layout == Layout.PLAIN
    return bool(plain and x.values.rows_aligned(16) and x.scales.rows_aligned(1))


def _scale_alignment(w: abi.Operand, k: int) -> int:
    alignments = _SCALE_ALIGNMENTS[Layout(w.scale_layout)]
    return next((each for each in alignments if k // 32 % each == 0 and w.scales.rows_aligned(each)), 1)


def _row_groups(p: abi.LinearArgs) -> int:
    return int(p.batches * ceil_div(p.n, _ROWS_PER_FLAG))
