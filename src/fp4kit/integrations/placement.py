"""Matches a checkpoint's matrices with the modules of a dense model, and refuses any that do not fit."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ..checkpoints import experts
from ..checkpoints.errors import CheckpointError
from ..checkpoints.matrix import Matrix
from ..checkpoints.reader import Checkpoint
from ..checkpoints.shards import FLOATS
from ..models.forms import ExpertsForm, LinearForm, form_of
from ..models.layers import ExpertsLayer, Layer, LinearLayer
from .naming import ModelNames


class Placement:
    """The model may be on the meta device."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint, self._model, self._names = checkpoint, model, ModelNames(model)
        self._forms = {path: form for path, module in model.named_modules() if (form := form_of(module))}
        self.expanded: dict[str, Matrix] = {}  # by parameter: what must become dense

    def quantized_layers(self) -> dict[str, Layer]:
        """Also fills `expanded`."""
        layers: dict[str, Layer] = {}
        members: dict[str, list[Matrix]] = defaultdict(list)
        for matrix in self._checkpoint.matrices.values():
            if (parameter := self._names.parameter(f"{matrix.name}.weight")) is not None:
                path = parameter.rpartition(".")[0]
                if isinstance(form := self._forms.get(path), LinearForm) and matrix.is_fp4:
                    layers[path] = LinearLayer(self._fitting(matrix, form.shape, form.biased))
                else:
                    self.expanded[parameter] = self._for_parameter(matrix, parameter)
            elif (path_of_experts := self._experts_of(matrix.name)) is not None:
                members[path_of_experts].append(matrix)
            elif not is_ignored(self._model, f"{matrix.name}.weight"):
                kind = type(self._model).__name__
                raise self._fault(
                    matrix, f"fits no layer of {kind} that can be loaded from quantized weights"
                )
        for path, matrix in self._dense_experts(members):
            members[path].append(matrix)
        return layers | {path: self._experts_layer(path, own) for path, own in members.items()}

    def dense_layers(self, paths: Collection[str]) -> dict[str, Layer]:
        """Of those modules, the ones whose weights are stored as the module has them."""
        key_of = {self._names.parameter(key): key for key in self._checkpoint.tensors}
        tied = self._model.all_tied_weights_keys
        layers: dict[str, Layer] = {}
        for path in paths:
            weight, form = f"{path}.weight", self._forms[path]
            key = key_of.get(weight) or (key_of.get(tied[weight]) if weight in tied else None)
            if isinstance(form, LinearForm) and key is not None:
                if len((stored := self._checkpoint.shards[key]).shape) != 2:
                    raise self._checkpoint.shards.fault(key, f"must be a matrix, got {stored}")
                matrix = self._checkpoint.dense_matrix(key, form.transposed)
                if weight not in key_of:  # the embedding keeps its tensor
                    bias = key_of.get(f"{path}.bias")
                    read_bias = None if bias is None else lambda bias=bias: self._checkpoint.shards.read(bias)
                    matrix = replace(matrix, name=path, bias=read_bias, keys=() if bias is None else (bias,))
                layers[path] = LinearLayer(self._fitting(matrix, form.shape, form.biased))
        members = defaultdict(list)
        for path, matrix in self._dense_experts(paths):
            members[path].append(matrix)
        return layers | {path: self._experts_layer(path, own) for path, own in members.items()}

    def _experts_of(self, name: str) -> str | None:
        parsed = experts.parse(name)
        path = None if parsed is None else self._names.experts(f"{name}.weight", parsed.layer)
        return path if isinstance(self._forms.get(path), ExpertsForm) else None

    def _dense_experts(self, paths: Collection[str]) -> Iterator[tuple[str, Matrix]]:
        checkpoint = self._checkpoint
        for key in checkpoint.tensors:
            name, stored = key.removesuffix(".weight"), checkpoint.shards[key]
            layer, _, projection = name.rpartition(".")
            if stored.dtype not in FLOATS or projection not in experts.ROLES:
                continue
            if len(stored.shape) == 2 and (path := self._experts_of(name)) is not None and path in paths:
                yield path, checkpoint.dense_matrix(key)
            elif (
                len(stored.shape) == 3
                and (path := self._names.experts(key, layer)) is not None
                and path in paths
            ):
                form, role = self._forms[path], experts.ROLES[projection]
                assert isinstance(form, ExpertsForm)
                n, k = _shape(form, role)
                transposed = form.transposed if n == k else stored.shape[1:] == (k, n)
                for expert in range(stored.shape[0]):
                    yield path, checkpoint.dense_matrix(key, transposed, expert)

    def _experts_layer(self, path: str, members: list[Matrix]) -> ExpertsLayer:
        form = self._forms[path]
        assert isinstance(form, ExpertsForm)
        found: dict[tuple[int, str], Matrix] = {}
        for member in members:
            name = experts.parse(member.name)
            assert name is not None
            self._fitting(member, _shape(form, name.role), form.biased)
            own = {name.role: member}
            if name.role == experts.GATE_UP:
                own = dict(zip(("gate", "up"), experts.gate_and_up(member, form.interleaved), strict=True))
            for role, matrix in own.items():
                if name.expert >= form.count or role not in form.shapes or (name.expert, role) in found:
                    raise self._fault(member, f"is one too many for the {form.count} experts of {path}")
                found[name.expert, role] = matrix
        for expert in range(form.count):
            for role in form.shapes:
                if (expert, role) not in found:
                    raise self._fault(
                        members[0], f"is there, but the {role} projection of expert {expert} is missing"
                    )
        projections = {role: [found[expert, role] for expert in range(form.count)] for role in form.shapes}
        return ExpertsLayer(projections, form.gating, form.activation, form.routed)

    def _for_parameter(self, matrix: Matrix, parameter: str) -> Matrix:
        path, shape = parameter.rpartition(".")[0], tuple(self._model.get_parameter(parameter).shape)
        biased = getattr(self._model.get_submodule(path), "bias", None) is not None
        transposed = isinstance(form := self._forms.get(path), LinearForm) and form.transposed
        return self._fitting(matrix, shape[::-1] if transposed else shape, biased)

    def _fitting(self, matrix: Matrix, shape: tuple[int, ...], biased: bool) -> Matrix:
        if matrix.shape != shape:
            raise self._fault(
                matrix, f"holds weights of shape {list(matrix.shape)}, but config.json needs {list(shape)}"
            )
        if biased != (matrix.bias is not None):
            problem = "is missing" if biased else "has no place in the model of config.json"
            raise self._fault(matrix, f"is there, but {matrix.name}.bias {problem}")
        return matrix

    def _fault(self, matrix: Matrix, problem: str) -> CheckpointError:
        if not matrix.keys:
            return CheckpointError(f"{self._checkpoint.folder}: {matrix.name} {problem}")
        return self._checkpoint.shards.fault(matrix.keys[0], problem)


def is_ignored(model: Any, key: str) -> bool:
    """Whether the architecture leaves it out on purpose, as it does the layers for speculative decoding."""
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def _shape(form: ExpertsForm, role: str) -> tuple[int, int]:
    n, k = form.shapes.get(role, form.shapes["up"])
    return 2 * n if role == experts.GATE_UP else n, k
