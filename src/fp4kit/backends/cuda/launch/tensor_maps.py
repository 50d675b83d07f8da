"""Describes x and the weights' codes to TMA, as kernels/gemm/producer_tma.cuh loads them."""

import ctypes
from typing import Any

from ...common import abi
from ...common.abi import Layout
from ..heuristics.gemm_config import GemmTile
from ..jit.driver import TensorMap
from ..variants import Variant


def x_map(
    maps: ctypes.Array[Any], index: int, x: abi.Strided, sizes: tuple[int, int, int], box_m: int
) -> TensorMap:
    """A box is 128 bytes of each of `box_m` tokens. `sizes` are K, M and the batches."""
    return TensorMap(
        maps,
        index,
        element_size=x.column,
        sizes=sizes,
        strides=(x.row, x.batch),
        box=(128 // x.column, box_m),
        swizzle=128,
    )


def code_maps(
    maps: ctypes.Array[Any], first: int, p: abi.LinearArgs, variant: Variant, tile: GemmTile
) -> list[TensorMap]:
    """There is one for each projection, from `maps[first]` on, unless the kernel copies the codes itself."""
    projections = 0 if variant.has_odd_rows else 1 + variant.gated
    return [_code_map(maps, first + i, p, i, variant, tile) for i in range(projections)]


def _code_map(
    maps: ctypes.Array[Any], index: int, p: abi.LinearArgs, projection: int, variant: Variant, tile: GemmTile
) -> TensorMap:
    """A box is one k-tile of one projection's rows."""
    codes = p.projections[projection].weights.values
    row_bytes = tile.block_k // 2
    aiter = variant.code_layout is Layout.AITER
    # Aiter's layout mixes 16 rows, so TMA sees those as one row. A box's side has at most 256 elements, so
    # that row needs elements of 8 bytes.
    merged_rows = 16 if aiter else 1
    element_size = 8 if aiter else 1
    return TensorMap(
        maps,
        index,
        element_size=element_size,
        sizes=(merged_rows * p.k // 2 // element_size, p.n // merged_rows, p.batches),
        strides=(merged_rows * codes.row, codes.batch),
        box=(merged_rows * row_bytes // element_size, tile.block_n // (1 + variant.gated) // merged_rows),
        swizzle=0 if aiter else row_bytes,
    )
