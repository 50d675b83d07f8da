"""Holds what is about to be written against the dense model that its readers will build."""

import re
from collections.abc import Callable
from typing import Any

import torch

from ...checkpoints import experts, writer
from ...checkpoints.errors import CheckpointError, some_of
from ...checkpoints.files.folder import CONFIG
from ...checkpoints.matrix import Matrix
from ...checkpoints.other_readers import Architecture
from ...core.formats import MXFP4
from ...models.exclusions import dense_in_servers
from ...models.matching import LinearForm, form_of
from ...nn.linear import FP4Linear
from .naming import ModelNames


def of_output(model: Any, output: writer.Model) -> Architecture:
    """The model may be on the meta device."""
    names, kept_dense = ModelNames(model), dense_in_servers(model)
    placed = [(matrix, _modules(names, matrix)) for matrix in output.matrices if matrix.format is not None]
    quantized = {path for _, paths in placed for path in paths}
    forms = {path: form_of(model.get_submodule(path)) for path in quantized}
    transposed = {path for path, form in forms.items() if isinstance(form, LinearForm) and form.transposed}
    is_uniform = len({matrix.format for matrix, _ in placed}) == 1

    def is_read_right(matrix: Matrix, paths: set[str]) -> bool:
        """By transformers, in compressed-tensors. Its loader reports what it misses, but does not raise."""
        key = f"{matrix.name}.weight"
        if names.parameter(key) is not None:
            # It unpacks only nn.Linear, and some of its renamings apply only to a dense weight's key.
            is_found = not matrix.is_fp4 or names.renamed(f"{key}_packed") == f"{names.renamed(key)}_packed"
            return is_found and not paths & transposed
        # It unpacks experts while it stacks them, but with one format for all and no global scales.
        is_stacked = experts.parse(matrix.name) is not None and bool(names.targets(key))
        return (
            is_stacked
            and matrix.bias is None
            and (not matrix.is_fp4 or (matrix.format == MXFP4.name and is_uniform))
        )

    modules = model.named_modules()
    linears = (
        path for path, own in modules if isinstance(own, torch.nn.Linear) and not isinstance(own, FP4Linear)
    )
    unplaced = [key for key in output.tensors if not names.targets(key)]
    return Architecture(
        dense_linears=set(linears) - quantized,
        dense_in_servers=[matrix.name for matrix, paths in placed if matrix.is_fp4 and paths & kept_dense],
        misread=[matrix.name for matrix, paths in placed if paths and not is_read_right(matrix, paths)],
        transposed=[matrix.name for matrix, paths in placed if paths & transposed],
        refuses_modelopt=any(
            matrix.is_fp4 and names.targets(f"{matrix.name}.weight") for matrix, _ in placed
        ),
        left_out=unplaced + [f"{matrix.name}.weight" for matrix, paths in placed if not paths],
    )


def check_loadable(
    model: Any, output: writer.Model, origin: object, file_of: Callable[[str], object] | None = None
) -> None:
    """Raises if `load_model` would find a tensor missing, or of another shape than the config gives."""
    names, state = ModelNames(model), model.state_dict()
    for key, tensor in output.tensors.items():
        if (name := names.parameter(key)) is not None and tensor.shape != tuple(state[name].shape):
            problem = f"has shape {list(tensor.shape)}, but its {CONFIG} needs {list(state[name].shape)}"
            raise CheckpointError(f"{file_of(key) if file_of else origin}: {key} {problem}")
    for matrix in output.matrices:
        if (name := names.parameter(f"{matrix.name}.weight")) is not None:
            form = form_of(model.get_submodule(name.rpartition(".")[0]))
            if isinstance(form, LinearForm) and (form.shape, form.biased) != (
                matrix.shape,
                matrix.bias is not None,
            ):
                raise matrix.fault(f"has another shape or bias than its {CONFIG} describes")
    quantized = {path for matrix in output.matrices for path in _modules(names, matrix)}
    present = {name for key in output.tensors for name in names.targets(key)}
    present |= {name for name in state if name.rpartition(".")[0] in quantized}
    for pair in model.all_tied_weights_keys.items():
        present |= set(pair) if present.intersection(pair) else set()
    present |= {target for target, source in model.all_tied_weights_keys.items() if source in present}
    optional = model._keys_to_ignore_on_load_missing or ()
    if missing := [
        name for name in state if name not in present and not any(re.search(own, name) for own in optional)
    ]:
        raise CheckpointError(f"{origin} lacks {some_of(missing)}, by its {CONFIG}")


def _modules(names: ModelNames, matrix: Matrix) -> set[str]:
    """Those of the model that hold its weights."""
    key, expert = f"{matrix.name}.weight", experts.parse(matrix.name)
    paths = {name.rpartition(".")[0] for name in names.targets(key)}
    return paths or {path for path in [expert and names.experts(key, expert.layer)] if path}
