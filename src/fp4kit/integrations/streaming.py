"""Quantizes a checkpoint without loading it. The architecture says which tensors are linear layers."""

from dataclasses import replace
from typing import Any

import torch

from ..checkpoints import rewriting, writer
from ..checkpoints.errors import CheckpointError
from ..checkpoints.reader import Checkpoint
from ..models.layers import Layer
from ..models.quantizing import Magnitudes, Observer, quantized
from ..models.recipe import Recipe, warn_unquantized
from . import architecture
from .naming import ModelNames
from .placement import Placement
from .saving import dense_linears
from .tying import untie


def quantized_checkpoint(
    checkpoint: Checkpoint, recipe: Recipe, device: torch.device, observer: Observer, trust_remote_code: bool
) -> writer.Model:
    """Each matrix is quantized when it is written."""
    if checkpoint.matrices:
        first = next(iter(checkpoint.matrices.values()))
        raise first.fault(f"is already {first.format}; `fp4kit convert` rewrites FP4")
    model = architecture.skeleton(checkpoint, trust_remote_code)
    layers = quantizing_layers(Placement(checkpoint, model), model, recipe, device, observer)
    matrices = [matrix for layer in layers.values() for matrix in layer.matrices()]
    result = rewriting.with_matrices(checkpoint, matrices, dense_linears(model) - set(layers))
    config = rewriting.untied(checkpoint.config) if untie(model, layers) else checkpoint.config
    return replace(result, config=config)


def quantizing_layers(
    placement: Placement,
    model: Any,
    recipe: Recipe,
    device: torch.device | None = None,
    observer: Observer | None = None,
) -> dict[str, Layer]:
    """Those of a dense checkpoint that the recipe selects, which are quantized when read."""
    forms = recipe.select(model)
    stored = placement.dense_layers(forms)
    reason = "the checkpoint lacks their weights, or stores them fused with others"
    warn_unquantized([path for path in forms if path not in stored], reason)
    magnitudes = Magnitudes(stored, forms, recipe.share_global_scales)
    return {
        path: quantized(stored[path], recipe, magnitudes, device, observer)
        for path in forms
        if path in stored
    }


def unquantized_linears(checkpoint: Checkpoint) -> set[str]:
    """By their names in the model. There are none to add for an architecture that transformers lacks."""
    try:
        model = architecture.skeleton(checkpoint)
    except CheckpointError:
        return set()
    names = ModelNames(model)
    quantized = {names.parameter(f"{name}.weight") for name in checkpoint.matrices}
    return {path for path in dense_linears(model) if f"{path}.weight" not in quantized}
