"""Writes matrices and other tensors in a dialect, holding one shard at a time."""

import ctypes
import json
import shutil
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..arguments import check_name
from ..formats import MXFP4, NVFP4
from ..tensor import FP4Tensor
from . import dialects, experts
from .dialects.interface import Contents, Scheme, Tensors, Writer
from .errors import CheckpointError
from .experts import STACKED_MODELS, Stack
from .folder import CONFIG, INDEX, WEIGHTS
from .matrix import Matrix

MAX_SHARD_BYTES = 5 * 10**9
_TRIM_EVERY_BYTES = 2 << 20
Progress = Callable[[Sequence[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Model:
    """All that is written."""

    config: dict[str, Any]
    matrices: Sequence[Matrix]
    tensors: Mapping[str, Callable[[], torch.Tensor]]
    unquantized: Collection[str]  # the modules that a config must exclude
    mxfp4_activations: bool = False


def write(
    model: Model, folder: Path, to: str | None, shard_bytes: int = MAX_SHARD_BYTES, progress: Progress = iter
) -> str:
    """Returns the dialect's name."""
    model_type = str(model.config.get("model_type"))
    matrices = [_storable(matrix) for matrix in model.matrices]
    items: Sequence[Matrix | Stack] = matrices
    if model_type in STACKED_MODELS:
        matrices = list(experts.unfused(matrices, STACKED_MODELS[model_type]))
        items = experts.stacked(matrices, STACKED_MODELS[model_type])
    to = _natural_dialect(items, model_type) if to is None else to
    check_name("to", to, dialects.WRITABLE)
    writer = dialects.WRITABLE[to].writer
    assert writer is not None
    if writer.stack is None:
        items = matrices
    _check_holds(to, writer, items, model_type)

    if writer.caveat is not None and (caveat := writer.caveat(matrices)) is not None:
        warnings.warn(caveat, stacklevel=2)

    contents = _contents(model, matrices)
    documents = {CONFIG: model.config | {"quantization_config": writer.config(contents)}}
    for name, document in (documents | writer.side_files(contents)).items():
        _write_json(folder / name, document)
    shards = _ShardWriter(folder, shard_bytes)
    for item in progress([*model.tensors, *items]):
        for tensors in [{item: model.tensors[item]()}] if isinstance(item, str) else _tensors(writer, item):
            shards.add(tensors)
    shards.finish()
    return to


def _natural_dialect(items: Sequence[Matrix | Stack], model_type: str) -> str:
    """compressed-tensors, which most readers take, unless the experts are stacks, which it lacks."""
    stacks = [item for item in items if isinstance(item, Stack)]
    only_mxfp4 = len(stacks) == len(items) and all(s.experts[0][0].format == MXFP4.name for s in stacks)
    return (
        "compressed-tensors"
        if not stacks
        else "gpt-oss"
        if only_mxfp4 and model_type == "gpt_oss"
        else "modelopt"
    )


def _check_holds(to: str, writer: Writer, items: Sequence[Matrix | Stack], model_type: str) -> None:
    for item in items:
        matrix = item.experts[0][0] if isinstance(item, Stack) else item
        if writer.matrix is None and (isinstance(item, Matrix) or model_type != "gpt_oss"):
            raise CheckpointError(f"{to} holds only the experts of gpt-oss, so it cannot hold {item.name}")
        if matrix.format is not None and matrix.format not in writer.formats:
            raise CheckpointError(f"{item.name} is {matrix.format}, which cannot be written as {to}")


def _storable(matrix: Matrix) -> Matrix:
    """Every dialect has one global scale for an NVFP4 matrix, and none for MXFP4."""

    def read(rows: slice, columns: slice) -> FP4Tensor:
        q: FP4Tensor = matrix.read(rows, columns)
        scales = [1.0] if q.global_scale is None else q.global_scale.unique().tolist()
        if len(scales) > 1 or (q.format == MXFP4.name and scales != [1.0]):
            raise CheckpointError(f"{matrix.name} has global scales that no standard checkpoint can hold")
        global_scale = scales[0] if q.format == NVFP4.name else None
        return FP4Tensor(q.codes.view(torch.uint8), q.scales, q.format, global_scale)

    return replace(matrix, read=read) if matrix.is_fp4 else matrix


def _contents(model: Model, matrices: Sequence[Matrix]) -> Contents:
    schemes, unquantized = defaultdict(list), set(model.unquantized)
    for matrix in matrices:
        if matrix.format is None:
            unquantized.add(matrix.name)
        else:
            dynamic = matrix.format == MXFP4.name and model.mxfp4_activations
            schemes[Scheme(matrix.format, dynamic or matrix.activation_scale is not None)].append(matrix.name)
    if not schemes:
        raise CheckpointError("there are no FP4 layers to write")
    return Contents(dict(sorted(schemes.items(), key=lambda scheme: -len(scheme[1]))), sorted(unquantized))


def _tensors(writer: Writer, item: Matrix | Stack) -> Iterator[Tensors]:
    if isinstance(item, Matrix):
        assert writer.matrix is not None
        tensors = {f"{item.name}.weight": item.whole()} if item.format is None else writer.matrix(item)
        yield tensors if item.bias is None else tensors | {f"{item.name}.bias": item.bias()}
    elif writer.stack is not None and (whole := writer.stack(item)) is not None:
        yield whole
    else:
        for matrices in item.experts:
            for matrix in matrices:
                yield from _tensors(writer, matrix)


class _ShardWriter:
    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._held: Tensors = {}
        self._held_bytes = self._total_bytes = self._untrimmed_bytes = 0
        self._storages: set[int] = set()
        self._written: list[list[str]] = []

    def add(self, tensors: Tensors) -> None:
        """They go into one shard."""
        if self._held_bytes + sum(tensor.nbytes for tensor in tensors.values()) > self._shard_bytes:
            self._flush()
        for key, tensor in tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            storage = tensor.untyped_storage()
            if storage.nbytes() != tensor.nbytes or storage.data_ptr() in self._storages:
                tensor = tensor.clone()  # safetensors refuses tensors that share memory
            self._storages.add(tensor.untyped_storage().data_ptr())
            self._held[key] = tensor
            self._held_bytes += tensor.nbytes
            self._untrimmed_bytes += tensor.nbytes
        if self._untrimmed_bytes > _TRIM_EVERY_BYTES:
            _trim_heap()
            self._untrimmed_bytes = 0

    def finish(self) -> None:
        self._flush()
        count, weight_map = len(self._written), dict[str, str]()
        for number, keys in enumerate(self._written):
            name = WEIGHTS if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            self._unnamed(number).rename(self._folder / name)
            shutil.copymode(self._folder / CONFIG, self._folder / name)  # safetensors makes its files private
            weight_map |= dict.fromkeys(keys, name)
        if count > 1:
            _write_json(
                self._folder / INDEX,
                {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map},
            )

    def _flush(self) -> None:
        if not self._held:
            return
        try:
            save_file(self._held, self._unnamed(len(self._written)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write a shard: {error}") from None
        self._written.append(list(self._held))
        self._total_bytes += self._held_bytes
        self._held, self._held_bytes, self._storages = {}, 0, set()

    def _unnamed(self, number: int) -> Path:
        """A shard's name has their count in it."""
        return self._folder / f"{number}.shard"


def _trim_heap() -> None:
    """glibc keeps the gaps that freed tensors leave between held ones, which add up to several shards."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(ctypes.c_size_t(0))


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")
