"""Sets up kernels/mma_gemm/mma_gemm.cu."""

from functools import partial

import torch

from ....runtime import memory
from ...common import abi
from ...common.abi import Kind
from ...common.counting import ceil_div
from ..heuristics.mma_gemm_config import MmaGemmConfig
from ..jit.driver import Launch
from ..variants import Variant
from .gemm_launches import BAND_TOKENS, Launches
from .structs import Divisor, MmaGemmSchedule

_REDUCE_THREADS = 256


def mma_gemm(p: abi.LinearArgs, variant: Variant, config: MmaGemmConfig, device: torch.device) -> Launches:
    tile = config.tile
    schedule = _schedule(p, variant, config)
    launch_of = partial(Launch, variant.mma_gemm_kernel(tile, config.stages), device, (p, schedule))
    matmul = partial(
        launch_of,
        blocks=p.batches * schedule.bands.value * schedule.n_tiles.value * schedule.band_tiles.value,
        blocks_y=config.split_k,
        threads=tile.threads,
        shared_bytes=tile.shared_bytes(config.stages),
    )
    if config.split_k == 1:
        launch = matmul(p.pointers)
        return launch, (launch,)

    blocks = ceil_div(p.batches * p.m * schedule.row_vectors.value, _REDUCE_THREADS)
    reduce = launch_of((), blocks=blocks, threads=_REDUCE_THREADS, function="mma_gemm_reduce")
    launch = matmul((*p.pointers, schedule.partials), then=reduce)
    new_partials = memory.allocator((config.workspace_bytes,), torch.uint8, device)
    return lambda *tensors: launch(*tensors, new_partials()), (launch, reduce)


def _schedule(p: abi.LinearArgs, variant: Variant, config: MmaGemmConfig) -> MmaGemmSchedule:
    tile = config.tile
    m_tiles = ceil_div(p.m, tile.block_m)
    bands = ceil_div(m_tiles, BAND_TOKENS // tile.block_m)
    return MmaGemmSchedule(
        band_tiles=Divisor.of(ceil_div(m_tiles, bands)),
        n_tiles=Divisor.of(ceil_div(p.n * (1 + variant.gated), tile.block_n)),
        bands=Divisor.of(bands),
        row_vectors=Divisor.of(ceil_div(p.n, 4)),
        tokens=Divisor.of(p.m),
        split_k=config.split_k,
        split_columns=config.k_tiles * tile.block_k,
        stores_vectors=p.out_kind != Kind.FLOAT32 and p.n % 4 == 0 and p.out.rows_aligned(8, 2),
    )
