"""Which parts of a product's result are held against float64: all of it, unless it is huge."""

import random

import torch

from ..reference.bounds import ALL, Index

_MAX_WHOLE_ELEMENTS = 1 << 24
_EDGE = 16
_RUN = 64  # the sample crosses every tile that is this tall or this wide


def parts(m: int, n: int) -> list[tuple[Index, Index]]:
    """Rows and columns of an [m, n] result. The first part is whole rows; a second is whole columns."""
    if m * n <= _MAX_WHOLE_ELEMENTS:
        return [(ALL, ALL)]
    return [(_sample(m), ALL), (ALL, _sample(n))]


def _sample(size: int) -> torch.Tensor:
    """Both edges, and one index from each run. A fixed stride would always meet the same lane."""
    generator = random.Random(size)
    inner = (generator.randrange(start, min(start + _RUN, size)) for start in range(0, size, _RUN))
    return torch.tensor(sorted({*range(size)[:_EDGE], *inner, *range(size)[-_EDGE:]}))
