"""Plans the GEMM that runs on every GPU: kernels/decoding_gemm.py, or at large M kernels/panel_gemm.py."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from ...core.plans import Explanation, Plan, SelfTest
from ...core.problems import Linear
from ...core.tensor import FP4Tensor
from ...runtime import memory
from ...runtime.device import GpuFacts, gpu_facts
from ..common import abi, linear_plans, slow_kernels
from ..common.abi import FLOAT_KINDS, FP4_KINDS, Kind
from ..common.counting import m_bucket
from ..common.interface import Declined, NeedsCopy, NeedsQuantizedX
from ..common.linear_plans import LinearPlan
from . import arguments, config, convert, gemm, panels
from .compiler import Kernel, constants
from .config import GENERAL_TILE, Tile
from .gemm import Choice, GemmLaunches
from .launch import Launch


def plan_linear(problem: Linear) -> LinearPlan:
    if problem.prologue.activations is not None:
        raise NeedsQuantizedX
    args = linear_plans.describe(problem)
    weights = gemm.weights(problem, args)
    if len({(w.code_layout, w.scale_layout, w.values.column, w.scales.column) for w in weights}) > 1:
        raise Declined("gate and up are in different layouts")
    x_is_fp4 = isinstance(problem.x, FP4Tensor)
    if not (x_is_fp4 or args.x.vectorized):
        raise NeedsCopy

    gpu = gpu_facts(problem.device)
    shape = gemm.shape(problem, args)
    format = abi.KINDS[problem.w.format]
    kind = Kind.BFLOAT16 if x_is_fp4 else Kind(args.x.kind)
    aligned_codes = all(gemm.has_aligned_codes(w, args.k) for w in weights)
    large_m = m_bucket(args.m)[-1] >= config.PANEL_MIN_M and not problem.grouped
    if large_m and aligned_codes and shape.aligned_out and _decodes_to(format, kind):
        chosen = config.choose_for_panels(shape, gpu)
        kernel = panels.gemm_kernel(kind, problem.gated, chosen.tile)
    else:
        tiles = _fast_tiles(gpu, format, kind, problem.grouped) if aligned_codes else ()
        chosen = config.choose(tiles or [GENERAL_TILE], shape, gpu)
        kernel = _kernel(format, kind, problem.gated, problem.grouped, chosen.tile)
    return _plan(problem, Choice(kernel, chosen))


def kernels(gpu: GpuFacts) -> Iterator[Kernel]:
    """Yields every kernel that `plan_linear` can ask for, except those that convert.py lists."""
    for format, kind, gated in itertools.product(FP4_KINDS, FLOAT_KINDS, (False, True)):
        for grouped in (False, True) if gated else (False,):
            tiles = *_fast_tiles(gpu, format, kind, grouped), GENERAL_TILE
            yield from (_kernel(format, kind, gated, grouped, tile) for tile in tiles)
        if _decodes_to(format, kind):
            yield panels.decode_kernel(format, kind, gated)
            yield from (panels.gemm_kernel(kind, gated, tile) for tile in config.panel_tiles(gpu))
    yield from map(gemm.reduce_kernel, (False, True))


def _decodes_to(format: Kind, kind: Kind) -> bool:
    """Whether `kind` is a 16-bit type that holds all the values of `format`."""
    return kind is Kind.BFLOAT16 or (kind is Kind.FLOAT16 and format is Kind.NVFP4)


def _fast_tiles(gpu: GpuFacts, format: Kind, kind: Kind, grouped: bool) -> tuple[Tile, ...]:
    if kind is Kind.FLOAT32:
        return config.float32_tiles(gpu)
    tiles = config.grouped_decoding_tiles if grouped else config.decoding_tiles
    return tiles(gpu, two_dots=not _decodes_to(format, kind))


def _kernel(format: Kind, kind: Kind, gated: bool, grouped: bool, tile: Tile) -> Kernel:
    values = constants(
        format=format,
        kind=kind,
        gated=gated or grouped,  # A grouped kernel finds out at run time.
        grouped=grouped,
        aligned_codes=tile is not GENERAL_TILE,
        aligned_out=tile.aligned_out,
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
        promote_k=config.PROMOTE_K,
    )
    unused = gemm.unused_pointers(grouped)
    return Kernel(
        "decoding_gemm", "decoding_gemm", values, tile.warps, tile.stages, tile.registers, unused=unused
    )


def _plan(problem: Linear, choice: Choice) -> LinearPlan:
    args = linear_plans.describe(problem)
    x_shape = args.batches if problem.batch_axes else 1, args.m, args.k
    dequantize = None
    if isinstance(problem.x, FP4Tensor):
        # Without its global scale, x is exact in bfloat16. The GEMM's epilogue applies that scale.
        dequantize = _dequantize_unscaled(args.x, abi.Extent(*x_shape), problem.device)
        dense = abi.Strided(batch=2 * args.m * args.k * problem.batch_axes, row=2 * args.k, column=2)
        args.x = abi.Operand(dense, global_scale=args.x.global_scale, kind=Kind.BFLOAT16)
    in_panels = choice.kernel.name == "panel_gemm"
    matmul = (panels.PanelLaunches if in_panels else GemmLaunches)(problem, args, choice)
    new_x = memory.allocator(x_shape, torch.bfloat16, problem.device)
    new_result = gemm.result_allocator(problem)

    def run(problem: Linear) -> torch.Tensor:
        out = new_result() if problem.out is None else problem.out
        dequantized = None
        if dequantize is not None:
            assert isinstance(problem.x, FP4Tensor)
            dequantized = new_x()
            unscaled = arguments.address(problem.x.codes), arguments.address(problem.x.scales), 0
            dequantize(convert.addresses(dequantized, unscaled))
        matmul(arguments.gemm_addresses(problem, out, dequantized), problem.offsets)
        return out

    sizes = linear_plans.sizes(args)
    if choice.config.tile is GENERAL_TILE:
        reason = "codes that are not in aligned runs of 16 bytes take a slow tile"
        slow_kernels.warn(problem, reason)
    elif in_panels:
        reason = f"at {sizes}, it pays to decode each weight once, a panel of rows at a time"
    else:
        reason = f"at {sizes}, these tiles are predicted to be quickest"
    launches = tuple(str(launch) for launch in (dequantize, *matmul.launches) if launch)
    small = choice.for_self_test()
    self_test = SelfTest(choice.kernel, choice.self_test_sizes(), partial(_plan, choice=small), small)
    return Plan(run, Explanation("triton", choice.kernel.name, reason, launches), self_test)


def _dequantize_unscaled(x: abi.Operand, extent: abi.Extent, device: torch.device) -> Launch:
    unscaled = abi.Operand.from_buffer_copy(x)
    unscaled.global_scale = abi.Strided()
    return convert.dequantize_launch(unscaled, Kind.BFLOAT16, extent, device)
