"""Sets up the launches of each product kernel, and says what each of them requires."""

import ctypes
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch

from . import abi
from .abi import Kind, Layout
from .compiler import Kernel
from .config import (
    ACCURATE_RUN_K,
    Capacity,
    GemmConfig,
    GemmTile,
    GemvConfig,
    GemvTile,
    Shape,
    TokenSource,
    ceil_div,
)
from .driver import Launch, Slot, TensorMap

SCALE_WIDTHS = {Layout.PLAIN: (16, 4, 2, 1), Layout.CUBLAS: (4, 2, 1), Layout.AITER: (1,)}

_GENERIC_TILE = 64
_STAGING_THREADS = 256

# Takes the tensors of `product_slots`.
Runner = Callable[..., None]
_X, _W, _UP = 0, 3, 7  # where their values are among those


@dataclass(frozen=True)
class Variant:
    """What a tensor-core kernel is compiled for, apart from its tiles."""

    format: Kind
    source: TokenSource
    gated: bool = False
    code_layout: Layout = Layout.PLAIN
    scale_layout: Layout = Layout.PLAIN
    scale_width: int = 16  # bytes of scales that one aligned load can take: one of SCALE_WIDTHS

    @property
    def gemv_slot_bytes(self) -> int:
        """The size of kernels/gemv_ring.cuh's Slot, which asserts it."""
        lane_scales = 4 if self.format is Kind.NVFP4 else 2
        pieces = max(1, lane_scales // self.scale_width)
        return 2048 + 128 * (2 * pieces + (self.scale_width < 4))

    def gemv_kernel(self, tile: GemvTile) -> Kernel:
        return self._kernel("gemv", source=self.source, **asdict(tile), slot_bytes=self.gemv_slot_bytes)

    def gemm_kernel(self, tile: GemmTile) -> Kernel:
        return self._kernel(
            "gemm",
            kind=Kind.FLOAT16 if self.source is TokenSource.COPY_FLOAT16 else Kind.BFLOAT16,
            tile_tokens=tile.tokens,
            warpgroups=tile.warpgroups,
            step_k=tile.step_k,
            stages=tile.stages,
            blocks_per_sm=tile.blocks_per_sm,
            run_k=ACCURATE_RUN_K if tile.sums_in_runs else 0,
            shared_bytes=tile.shared_bytes,
        )

    def _kernel(self, name: str, /, **parameters: int) -> Kernel:
        layouts = {
            "code_layout": self.code_layout,
            "scale_layout": self.scale_layout,
            "scale_width": self.scale_width,
        }
        return Kernel.of(name, format=self.format, gated=self.gated, **layouts, **parameters)


def product_slots(p: abi.Product) -> tuple[Slot, ...]:
    first, second = p.projections
    return (*p.x.slots, *first.weights.slots, first.bias, *second.weights.slots, second.bias, p.out)


def generic(p: abi.Product, shape: Shape, device: torch.device) -> Launch:
    row_tiles = ceil_div(shape.rows, _GENERIC_TILE // shape.projections)
    blocks = shape.batches * ceil_div(shape.tokens, _GENERIC_TILE) * row_tiles
    arguments = p, ctypes.c_int(shape.projections == 2)
    return Launch(Kernel.of("generic"), device, arguments, product_slots(p), blocks=blocks, threads=256)


def gemv(p: abi.Product, variant: Variant, config: GemvConfig, device: torch.device) -> Launch:
    return Launch(
        variant.gemv_kernel(config.tile),
        device,
        (p, abi.GemvSchedule(config.blocks_per_batch, config.most_tiles, config.brief)),
        product_slots(p),
        blocks=p.batches * config.blocks_per_batch,
        threads=32 * config.tile.warps,
        shared_bytes=config.shared_bytes,
    )


def gemm(
    p: abi.Product, shape: Shape, variant: Variant, config: GemmConfig, gpu: Capacity, device: torch.device
) -> tuple[Runner, tuple[Launch, ...]]:
    as_they_are = variant.source.copies and suits_tma(p.x.values, 2, p.batches, p.tokens)
    staging = None if as_they_are else _staging(p, shape, variant, device)
    token_strides = (2 * p.k, 2 * p.k * shape.tokens) if staging else (p.x.values.row, p.x.values.batch)
    launch = _gemm_launch(p, shape, variant, config, token_strides, gpu, device)
    staged_elements = shape.batches * shape.tokens * shape.k

    def run(*tensors: torch.Tensor | None) -> None:
        tokens = tensors[_X]
        if staging is not None:
            tokens = torch.empty(staged_elements, dtype=torch.int16, device=device)
            staging(*tensors[_X:_W], tokens)
        launch(tokens, tensors[_W], tensors[_UP], *tensors)

    return run, (launch,) if staging is None else (staging, launch)


def suits_tma(values: abi.Strided, element_size: int, batches: int, rows: int) -> bool:
    broadcast = (batches > 1 and values.batch == 0) or (rows > 1 and values.row == 0)
    return values.rows_aligned(16, element_size) and not broadcast


def _staging(p: abi.Product, shape: Shape, variant: Variant, device: torch.device) -> Launch:
    x, staged = abi.Operand.from_buffer_copy(p.x), abi.Strided()
    extent = abi.Extent(shape.batches, shape.tokens, shape.k // 8)
    return Launch(
        Kernel.of("stage_tokens", source=variant.source),
        device,
        (x, staged, extent),
        (*x.slots, staged),
        blocks=ceil_div(extent.size, _STAGING_THREADS),
        threads=_STAGING_THREADS,
    )


def _gemm_launch(
    p: abi.Product,
    shape: Shape,
    variant: Variant,
    config: GemmConfig,
    token_strides: tuple[int, int],
    gpu: Capacity,
    device: torch.device,
) -> Launch:
    tile, maps = config.tile, TensorMap.storage(3)
    sizes = shape.k, shape.tokens, shape.batches
    tokens = TensorMap(
        maps, 0, element_size=2, sizes=sizes, strides=token_strides, box=(64, tile.tokens), swizzle=128
    )

    def codes(projection: int) -> TensorMap:
        values = p.projections[projection].weights.values
        pitch, rows = tile.step_k // 2, tile.lines // shape.projections
        aiter = variant.code_layout is Layout.AITER
        # Aiter interleaves 16 rows, so they are one row to TMA, in elements wide enough for a box to span it.
        merged, element_size = (16, 8) if aiter else (1, 1)
        return TensorMap(
            maps,
            1 + projection,
            element_size=element_size,
            sizes=(merged * shape.k // 2 // element_size, shape.rows // merged, shape.batches),
            strides=(merged * values.row, values.batch),
            box=(merged * pitch // element_size, rows // merged),
            swizzle=0 if aiter else pitch,
        )

    plain_output = (
        variant.source.parts == 1
        and p.out_kind != Kind.FLOAT32
        and p.out.rows_aligned(4, 2)
        and p.rows % 2 == 0
        and p.x.global_scale.row == 0
    )
    tiles = tile.count(shape)
    return Launch(
        variant.gemm_kernel(tile),
        device,
        (maps, p, abi.GemmSchedule(config.split, variant.source.parts, plain_output)),
        (tokens, codes(0), codes(1), *product_slots(p)),
        blocks=min(tiles, gpu.multiprocessors * tile.blocks_per_sm)
        if plain_output and config.split == 1
        else tiles * config.split,
        threads=tile.threads,
        shared_bytes=tile.shared_bytes,
        cluster=config.split,
    )
