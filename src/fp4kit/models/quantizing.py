"""Turns dense matrices into ones that are quantized when they are read."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from .. import reference
from ..checkpoints.matrix import Matrix
from ..formats import NVFP4
from ..functional import quantize
from ..tensor import FP4Tensor
from .forms import ExpertsForm, Form
from .layers import Layer
from .recipe import Recipe

Observer = Callable[[str, torch.Tensor, FP4Tensor], None]  # takes a name, the weights and what they became

# Layers that servers run as one, with one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FUSED_WITH = {name: names[0] for names in _FUSED for name in names}


class Magnitudes:
    """The largest weight of each group of matrices that share a global scale, found when first asked for."""

    def __init__(
        self,
        layers: Mapping[str, Layer],
        forms: Mapping[str, Form],
        share_global_scales: bool,
    ) -> None:
        self._group_of: dict[str, str] = {}
        self._unmeasured: dict[str, list[Matrix]] = defaultdict(list)
        self._largest: dict[str, float] = {}
        for path, layer in layers.items():
            for matrix in layer.matrices():
                self._group_of[matrix.name] = _group(path, matrix.name, forms[path], share_global_scales)
                self._unmeasured[self._group_of[matrix.name]].append(matrix)

    def largest(self, name: str, whole: torch.Tensor | None = None) -> float:
        """Raises if a weight of its group is not finite. `whole` is that matrix, if it is read already."""
        if (group := self._group_of[name]) not in self._largest:
            # Popped, so that the dense weights can be freed.
            self._largest[group] = max(
                _measure(own, whole if whole is not None and own.name == name else own.whole())
                for own in self._unmeasured.pop(group)
            )
        return self._largest[group]

    def measure_all(self) -> None:
        for name in self._group_of:
            self.largest(name)


def _measure(matrix: Matrix, dense: torch.Tensor) -> float:
    if dense.is_meta:
        return 1.0
    largest = float(torch.stack(torch.aminmax(dense)).float().abs().max())
    if not math.isfinite(largest):
        origin = "" if matrix.file is None else f"{matrix.file}: "
        raise ValueError(f"{origin}the weights of {matrix.name} hold NaN or Inf")
    return largest


def quantized(
    layer: Layer,
    recipe: Recipe,
    magnitudes: Magnitudes,
    device: torch.device | None = None,
    observer: Observer | None = None,
) -> Layer:
    def lazily(matrix: Matrix) -> Matrix:
        def read(rows: slice, columns: slice) -> FP4Tensor:
            dense = matrix.read(rows, columns)
            largest = magnitudes.largest(matrix.name, dense if dense.shape == matrix.shape else None)
            dense = dense.to(device, torch.float32 if dense.dtype == torch.float64 else None)
            scale = None
            if recipe.format == NVFP4.name:
                scale = reference.automatic_global_scale(dense.new_tensor([largest], dtype=torch.float32))
            q = quantize(dense, recipe.format, rule=recipe.rule, global_scale=scale)
            if observer is not None:
                observer(matrix.name, dense, q)
            return q

        return replace(matrix, format=recipe.format, read=read)

    return layer.map(lazily)


def _group(path: str, name: str, form: Form, share_global_scales: bool) -> str:
    parent, _, last = name.rpartition(".")
    if isinstance(form, ExpertsForm) and form.transposed:  # their checkpoints have one for a whole stack
        return f"{path}.{_FUSED_WITH.get(last, last)}"
    return f"{parent}.{_FUSED_WITH.get(last, last)}" if share_global_scales else name
