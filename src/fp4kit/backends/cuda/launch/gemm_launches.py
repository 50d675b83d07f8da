"""Sets up kernels/gemm/gemm.cu, with the launches before and after it that its config needs."""

import ctypes
from collections.abc import Callable

import torch

from ....runtime import memory
from ...common import abi
from ...common.counting import ceil_div
from ...common.linear_plans import Runner
from ..heuristics.config import Decoding, Shape, XSource
from ..heuristics.gemm_config import GemmConfig
from ..jit.compiler import Kernel
from ..jit.driver import Launch, Pointer, TensorMap
from ..variants import Variant
from . import fp8_launches
from .structs import Divisor, Fp8Scales, GemmSchedule
from .tensor_maps import code_maps, x_map

# A runner, and the launches that it makes, for `explain`.
Launches = tuple[Runner, tuple[Launch, ...]]
# This sets up a matmul for an x that an earlier launch prepares. It gets `p`, that x's strides and columns,
# and in FP8 the strides of the scales. Its runner takes that x last, followed by any scales.
Matmul = Callable[[abi.LinearArgs, abi.Strided | None, int, Fp8Scales | None], Launches]

# These are the places of x, w and up's w among a runner's tensors. Each has its values there, then its
# scales, and then its global scale.
X, W, UP = 0, 3, 7

INTERLEAVE_THREADS = 256
BAND_TOKENS = 1024  # So many tokens stay in L2 while all N passes.
_MAX_REDUCE_CTAS = 528


def gemm(
    p: abi.LinearArgs, shape: Shape, variant: Variant, config: GemmConfig, device: torch.device
) -> Launches:
    matmul = _Gemm(shape, variant, config, device)
    return after_preparing_x(p, shape.batches, variant, config.decoding, device, matmul.launches)


class _Gemm:
    """The matmul itself, on activations that are ready for TMA."""

    def __init__(self, shape: Shape, variant: Variant, config: GemmConfig, device: torch.device) -> None:
        self.variant = variant
        self.config = config
        self.device = device
        self.schedule = _schedule(shape, config)

    def launches(
        self, p: abi.LinearArgs, prepared_x: abi.Strided | None, columns: int, fp8: Fp8Scales | None
    ) -> Launches:
        """This is a `Matmul`. Its runner first takes the tensors of `p.pointers`."""
        config, tile = self.config, self.config.tile
        kernel = self.variant.gemm_kernel(tile, config.decoding)
        maps = TensorMap.storage(3)
        x_source = p.x.values if prepared_x is None else prepared_x
        x = x_map(maps, 0, x_source, (columns, p.m, p.batches), config.tiling.tile_m)
        pointers: list[Pointer] = [*p.pointers]
        codes = code_maps(maps, 1, p, self.variant, tile)
        aliases: list[tuple[int, Pointer]] = [*zip((W, UP), codes, strict=False)]
        if prepared_x is None:
            aliases.append((X, x))
        else:
            pointers.append(x)
        if fp8 is not None:
            self.schedule.fp8 = fp8
            pointers += [self.schedule.fp8.tokens, self.schedule.fp8.rows]

        reduce = self._reduce_launch(kernel, p) if config.workspace_bytes else None
        if reduce is not None:
            pointers.append(self.schedule.partials)
        launch = Launch(
            kernel,
            self.device,
            (maps, p, self.schedule),
            pointers,
            aliases=aliases,
            blocks=config.workers * config.tiling.ctas_per_worker,
            threads=tile.threads,
            shared_bytes=tile.shared_bytes,
            cluster=config.split_k * config.tiling.ctas_per_worker,
            then=reduce,
        )
        if reduce is None:
            return launch, (launch,)
        new_partials = memory.allocator((config.workspace_bytes,), torch.uint8, self.device)
        return lambda *tensors: launch(*tensors, new_partials()), (launch, reduce)

    def _reduce_launch(self, kernel: Kernel, p: abi.LinearArgs) -> Launch:
        tiling = self.config.tiling
        warpgroups = self.config.stream_k_tiles * tiling.ctas_per_worker * tiling.tile.consumer_warpgroups
        fragments_per_cta = ceil_div(tiling.acc_fragments, max(1, _MAX_REDUCE_CTAS // warpgroups))
        arguments = p, self.schedule, ctypes.c_int(fragments_per_cta)
        blocks = warpgroups * ceil_div(tiling.acc_fragments, fragments_per_cta)
        return Launch(kernel, self.device, arguments, (), blocks=blocks, threads=128, function="gemm_reduce")


def _schedule(shape: Shape, config: GemmConfig) -> GemmSchedule:
    tiling = config.tiling
    band_m_tiles = min(BAND_TOKENS // tiling.wgmma_n, tiling.m_tiles)
    # A divisor that the kernel will not use is 1, as it cannot be 0.
    return GemmSchedule(
        k_tiles=Divisor.of(tiling.k_tiles),
        batch_tiles=Divisor.of(tiling.m_tiles * tiling.n_tiles),
        band_tiles=Divisor.of(band_m_tiles * tiling.n_tiles),
        band_m_tiles=Divisor.of(band_m_tiles),
        last_band_m_tiles=Divisor.of(tiling.m_tiles % band_m_tiles or band_m_tiles),
        stream_k_workers=Divisor.of(config.stream_k_workers or 1),
        stream_k_iterations=Divisor.of(config.stream_k_tiles * tiling.k_tiles or 1),
        tiles=tiling.count,
        full_bands=tiling.m_tiles // band_m_tiles,
        stream_k_tiles=config.stream_k_tiles,
        tile_m=tiling.tile_m,
        shorter_tiles=-shape.m % tiling.m_tiles,
        split_k=Divisor.of(config.split_k),
        plain_output=shape.plain_output,
        multicast=tiling.multicast,
    )


def after_preparing_x(
    p: abi.LinearArgs,
    batches: int,
    variant: Variant,
    decoding: Decoding,
    device: torch.device,
    matmul: Matmul,
) -> Launches:
    """Puts the launch before a matmul that its decoding needs, if any. `batches` counts those of x."""
    if decoding is Decoding.IN_ORDER:
        return matmul(p, None, p.k, None)
    if decoding is Decoding.INTERLEAVED:
        return _after_interleaving_x(p, batches, variant.source, device, matmul)
    prepare = fp8_launches.Preparation(p, batches, variant.gated, variant.fp8_kind, device)
    multiply, launches = matmul(p, prepare.x, prepare.columns, prepare.scales)
    return lambda *tensors: multiply(*tensors, *prepare(tensors)), (prepare.launch, *launches)


def _after_interleaving_x(
    p: abi.LinearArgs, batches: int, source: XSource, device: torch.device, matmul: Matmul
) -> Launches:
    columns = interleaved_columns(p.k)
    x = abi.Operand.from_buffer_copy(p.x)
    interleaved = abi.Strided(0, 2 * columns * p.m, 2 * columns, 2)
    extent = abi.Extent(batches, p.m, columns // 8)
    new_x = memory.allocator((batches, p.m, columns), torch.int16, device)
    interleave = Launch(
        Kernel.of("interleave_x", x_source=source),
        device,
        (x, interleaved, extent, ctypes.c_int(p.k)),
        (*x.pointers, interleaved),
        blocks=ceil_div(extent.size, INTERLEAVE_THREADS),
        threads=INTERLEAVE_THREADS,
    )
    multiply, launches = matmul(p, interleaved, columns, None)

    def run(*tensors: torch.Tensor | None) -> None:
        interleaved_x = new_x()
        interleave(*tensors[X:W], interleaved_x)
        multiply(*tensors, interleaved_x)

    return run, (interleave, *launches)


def interleaved_columns(k: int) -> int:
    return 64 * ceil_div(k, 64)
