"""Matrix: one layer's weights, wherever they are, which are read only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..core.formats import FORMATS
from .errors import CheckpointError

ALL = slice(None)


@dataclass(frozen=True)
class Matrix:
    """[N, K], with what goes with it. Loading, quantizing, converting and saving all pass these on.

    `read(rows, columns)` gives an FP4Tensor in the plain layouts if the format is FP4, and else floats.
    Columns are whole blocks.
    """

    name: str  # of its module, as a checkpoint has it
    shape: tuple[int, int]
    format: str | None  # "nvfp4", "mxfp4", one of FP8's, or None for floats
    read: Callable[[slice, slice], Any]
    bias: Callable[[], torch.Tensor] | None = None
    activation_scale: float | None = None  # calibrated; it multiplies
    keys: tuple[str, ...] = ()  # of the stored tensors that it is made of, the weights' first
    # Its scales and its global scale as they are stored, unchecked.
    stored_scales: Callable[[], tuple[torch.Tensor, float | None]] | None = None
    file: Path | None = None  # that holds the weights
    bias_key: str = ""  # that a stored bias has, or would have

    @property
    def is_fp4(self) -> bool:
        return self.format in FORMATS

    def fault(self, problem: str) -> CheckpointError:
        subject = self.keys[0] if self.keys else self.name
        return CheckpointError(f"{self.file}: " * (self.file is not None) + f"{subject} {problem}")

    def whole(self) -> Any:
        return self.read(ALL, ALL)

    def part(self, rows: slice = ALL, columns: slice = ALL) -> "Matrix":
        own_rows, own_columns, bias = range(self.shape[0])[rows], range(self.shape[1])[columns], self.bias
        if (len(own_rows), len(own_columns)) == self.shape:
            return self
        return replace(
            self,
            shape=(len(own_rows), len(own_columns)),
            read=lambda rows, columns: self.read(_slice(own_rows[rows]), _slice(own_columns[columns])),
            bias=None if bias is None else lambda: bias()[rows],
            stored_scales=None,
        )


def packed_columns(columns: slice, k: int, values_per_byte: int) -> slice:
    start, stop, _ = columns.indices(k)
    return slice(start // values_per_byte, stop // values_per_byte)


def _slice(run: range) -> slice:
    return slice(run.start, run.stop, run.step)
