"""Tells the user, once for each reason, that a GPU's matmul takes a kernel that is many times slower."""

import functools
import math
import warnings

from ...core.problems import Linear

# With fewer weights than this, the host's time hides even a slow kernel.
_MIN_WEIGHTS = 1 << 20


def warn(problem: Linear, reason: str) -> None:
    if math.prod(problem.w.shape) >= _MIN_WEIGHTS:
        _warn_once(reason)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fp4kit runs a matmul on a slow kernel: {reason}", RuntimeWarning, stacklevel=1)
