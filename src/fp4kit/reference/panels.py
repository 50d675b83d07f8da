"""Cuts a tensor into panels of rows, so that scratch memory grows with neither the weights nor the tokens."""

import itertools
import math
from collections.abc import Iterator

import torch

from ..core.tensor import FP4Tensor

_PANEL_ELEMENTS = 1 << 20

Index = tuple[int | slice, ...]


def panels(shape: tuple[int, ...], row_multiple: int = 1) -> Iterator[Index]:
    """Indices of all axes but the last that cover `shape` in pieces of about _PANEL_ELEMENTS."""
    if 0 in shape:
        return
    rank = len(shape) - 1
    if rank == 0:
        yield ()
        return
    axis = next((axis for axis in range(rank) if math.prod(shape[axis + 1 :]) <= _PANEL_ELEMENTS), rank - 1)
    step = max(1, _PANEL_ELEMENTS // math.prod(shape[axis + 1 :]))
    if axis == rank - 1:
        step += -step % row_multiple
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step), *[slice(None)] * (rank - 1 - axis))


def row_multiple_of(q: torch.Tensor | FP4Tensor) -> int:
    """Panels of a swizzled tensor must hold whole tiles of every layout."""
    return 1 if isinstance(q, torch.Tensor) or q.scale_layout == q.code_layout == "plain" else 128
