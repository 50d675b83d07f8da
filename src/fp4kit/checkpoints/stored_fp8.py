"""Finds the FP8 layers of a mixed checkpoint. Every dialect names their tensors alike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .files.shards import FLOATS, Shards
from .matrix import Matrix
from .side_tensors import activation_scale, bias_reader, check_one_float_each

# The FP8 formats are named by the weights that one scale covers.
PER_TENSOR, PER_ROW, PER_BLOCK = "fp8", "fp8-row", "fp8-block"
BLOCK = 128, 128  # This is PER_BLOCK's shape. Other shapes are read, but not written.


@dataclass(frozen=True)
class FP8Matrix(Matrix):
    """An FP8 matrix. `read` expands it to float32, and `stored` returns its values and scales as they are."""

    stored: Any = None


def find(shards: Shards, declared_blocks: list[tuple[int, int]]) -> Iterator[Matrix]:
    blocks = [*declared_blocks, BLOCK]
    for key, stored in shards.items():
        if key.endswith(".weight") and stored.dtype == "F8_E4M3" and len(stored.shape) == 2 and stored.size:
            yield _matrix(shards, key.removesuffix(".weight"), blocks)


def _matrix(shards: Shards, name: str, blocks: list[tuple[int, int]]) -> Matrix:
    key = f"{name}.weight"
    bias = f"{name}.bias"
    input_key = f"{name}.input_scale"
    # Despite its name, `weight_scale_inv` is a multiplier too.
    scale_key = next((option for option in (f"{key}_scale", f"{key}_scale_inv") if option in shards), None)
    if scale_key is None:
        raise shards.fault(key, f"is FP8 with no scale: {key}_scale is missing")
    n, k = shards[key].shape
    grid, block = _grid(shards, scale_key, n, k, blocks)

    def scales() -> torch.Tensor:
        stored = shards.read(scale_key)
        values = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
        if not values.isfinite().all():
            raise shards.fault(scale_key, "holds NaN or Inf")
        return values.view(grid)

    def read(rows: slice, columns: slice) -> torch.Tensor:
        down = torch.arange(n)[rows] // block[0]
        across = torch.arange(k)[columns] // block[1]
        factors = scales()[down]
        return shards.read(key, rows, columns).float().mul_(factors if grid[1] == 1 else factors[:, across])

    calibrated = input_key in shards and shards[input_key].size == 1
    if calibrated:
        check_one_float_each(shards, input_key, 1)
    keys = key, scale_key, *[bias] * (bias in shards), *[input_key] * calibrated
    blocked = PER_BLOCK if block == BLOCK else f"fp8-{block[0]}x{block[1]}"
    return FP8Matrix(
        name,
        (n, k),
        {(n, 1): PER_ROW, (1, 1): PER_TENSOR}.get(grid, blocked),
        read,
        bias_reader(shards, bias, (n,)),
        activation_scale(shards, input_key) if calibrated else None,
        keys,
        file=shards[key].file,
        bias_key=bias,
        stored=lambda: (shards.read(key), scales()),
    )


def _grid(
    shards: Shards, key: str, n: int, k: int, blocks: list[tuple[int, int]]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the shape of the scales as a matrix, and the shape of the block that each scale covers."""
    stored = shards[key]
    shape = stored.shape
    if stored.size == 1 or shape == (n,):
        shape = (stored.size, 1)
    elif len(shape) == 4 and shape[1] == shape[3] == 1:
        shape = shape[::2]
    if stored.dtype in (*FLOATS, "U8", "F8_E8M0"):
        for block in (n, k), (1, k), (1, 32), *blocks:
            if shape == (grid := (math.ceil(n / block[0]), math.ceil(k / block[1]))):
                return grid, block
    raise shards.fault(key, f"is {stored}, which is not the scales of FP8 weights of shape {[n, k]}")
