"""Sets up kernels/gemm/gemm.cu, with the launches before and after it that its config needs."""

import ctypes
from collections.abc import Callable, Sequence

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
from .structs import Divisor, GemmSchedule
from .tensor_maps import code_map, x_map

# A runner, and the launches that it makes, for `explain`.
Launches = tuple[Runner, tuple[Launch, ...]]
# A pointer into a workspace, and its offset there.
_Part = tuple[Pointer, int]

# These are the places of x, w and up's w among a runner's tensors. Each has its values there, then its
# scales, and then its global scale.
X, W, UP = 0, 3, 7
_GLOBAL_SCALES = X + 2, W + 2, UP + 2

INTERLEAVE_THREADS = 256
_BAND_TOKENS = 1024  # So many tokens stay in L2 while all N passes.
_MAX_REDUCE_CTAS = 528


def gemm(
    p: abi.LinearArgs, shape: Shape, variant: Variant, config: GemmConfig, device: torch.device
) -> Launches:
    matmul = _Gemm(shape, variant, config, device)
    if config.decoding is Decoding.IN_ORDER:
        return matmul.launches(p, None, p.k)
    if config.decoding is Decoding.INTERLEAVED:
        return after_interleaving_x(p, shape.batches, variant.source, device, matmul.launches)
    return _in_fp8(matmul, p)


class _Gemm:
    """The matmul itself, on activations that are ready for TMA."""

    def __init__(self, shape: Shape, variant: Variant, config: GemmConfig, device: torch.device) -> None:
        self.variant = variant
        self.config = config
        self.device = device
        self.schedule = _schedule(shape, config)

    def launches(
        self, p: abi.LinearArgs, prepared_x: abi.Strided | None, columns: int, parts: Sequence[_Part] = ()
    ) -> Launches:
        """The runner takes the tensors of `p.pointers`.

        If an earlier launch prepares x, it then takes the workspace that starts with `prepared_x`, whose rows
        have `columns` values. `parts` are further pointers into that workspace.
        """
        config, tile = self.config, self.config.tile
        kernel = self.variant.gemm_kernel(tile, config.decoding)
        maps = TensorMap.storage(3)
        x_source = p.x.values if prepared_x is None else prepared_x
        x = x_map(maps, 0, x_source, (columns, p.m, p.batches), config.tiling.tile_m)
        pointers: list[Pointer] = [*p.pointers]
        aliases: list[tuple[int, Pointer]] = [
            (W, code_map(maps, 1, p, 0, self.variant, tile)),
            (UP, code_map(maps, 2, p, 1, self.variant, tile)),
        ]
        if prepared_x is None:
            aliases.append((X, x))
        else:
            aliases += [(len(pointers), _Offset(*part)) for part in parts]
            pointers.append(x)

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


class _Offset:
    """A pointer that lies `offset` bytes into the tensor that it is given."""

    def __init__(self, pointer: Pointer, offset: int) -> None:
        self._pointer = pointer
        self._offset = offset

    @property
    def data(self) -> int:
        return self._pointer.data - self._offset

    @data.setter
    def data(self, address: int) -> None:
        self._pointer.data = address + self._offset


def _schedule(shape: Shape, config: GemmConfig) -> GemmSchedule:
    tiling = config.tiling
    band_m_tiles = min(_BAND_TOKENS // tiling.wgmma_n, tiling.m_tiles)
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


def _in_fp8(matmul: _Gemm, p: abi.LinearArgs) -> Launches:
    gated, device = matmul.variant.gated, matmul.device
    layout = fp8_launches.workspace(p, gated)
    prepare = fp8_launches.prepare(p, gated, device)
    fallback = fp8_launches.fallback(p, gated, device)
    new_workspace = memory.allocator((layout.size,), torch.uint8, device)

    # gemm reads the row scales that fp8_prepare has computed in place of the operands' global scales.
    in_fp8 = abi.LinearArgs.from_buffer_copy(p)
    in_fp8.x.global_scale = abi.Strided(0, 4 * p.m, 4, 4)
    parts: list[_Part] = [(in_fp8.x.global_scale, layout.token_scales)]
    for index, projection in enumerate(in_fp8.projections[: 1 + gated]):
        projection.weights.global_scale = abi.Strided(0, 4 * p.n, 4, 4)
        matmul.schedule.max_scales[index] = abi.Strided(0, p.n, 1, 1)
        parts.append((projection.weights.global_scale, layout.row_scales[index]))
        parts.append((matmul.schedule.max_scales[index], layout.max_scales[index]))
    multiply, launches = matmul.launches(in_fp8, layout.memory, fp8_launches.padded_k(p.k), parts)

    def run(*tensors: torch.Tensor | None) -> None:
        workspace = new_workspace()
        prepare(*tensors, workspace)
        multiply(*[None if at in _GLOBAL_SCALES else tensor for at, tensor in enumerate(tensors)], workspace)
        fallback(*tensors, workspace)

    return run, (prepare, *launches, fallback)


def after_interleaving_x(
    p: abi.LinearArgs,
    batches: int,
    source: XSource,
    device: torch.device,
    matmul: Callable[[abi.LinearArgs, abi.Strided, int], Launches],
) -> Launches:
    """Puts a launch of interleave_x before a matmul.

    `matmul` gets `p`, the strides of the interleaved x, and its columns. Its runner takes that tensor last.
    """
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
    multiply, launches = matmul(p, interleaved, columns)

    def run(*tensors: torch.Tensor | None) -> None:
        interleaved_x = new_x()
        interleave(*tensors[X:W], interleaved_x)
        multiply(*tensors, interleaved_x)

    return run, (interleave, *launches)


def interleaved_columns(k: int) -> int:
    return 64 * ceil_div(k, 64)
