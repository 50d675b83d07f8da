"""Writes matrices and other tensors in a dialect, holding one shard at a time."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..arguments import check_name
from ..formats import MXFP4, NVFP4
from ..tensor import FP4Tensor
from . import dialects, experts
from .dialects.interface import Contents, Scheme, Tensors, Writer
from .documents import write_json
from .errors import CheckpointError
from .experts import STACKED_MODELS, Stack
from .folder import CONFIG
from .matrix import Matrix
from .progress import Progress
from .shard_writer import ShardWriter

MAX_SHARD_BYTES = 5 * 10**9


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
    to = dialects.default_for(items, model_type) if to is None else to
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
        write_json(folder / name, document)
    shards = ShardWriter(folder, shard_bytes)
    for item in progress([*model.tensors, *items]):
        for tensors in [{item: model.tensors[item]()}] if isinstance(item, str) else _tensors(writer, item):
            shards.add(tensors)
    shards.finish()
    return to


def _check_holds(to: str, writer: Writer, items: Sequence[Matrix | Stack], model_type: str) -> None:
    for item in items:
        matrix = item.experts[0][0] if isinstance(item, Stack) else item
        if writer.matrix is None and (isinstance(item, Matrix) or model_type not in writer.only_experts_of):
            models = ", ".join(writer.only_experts_of)
            raise matrix.fault(f"cannot be written as {to}, which holds only the experts of {models}")
        if matrix.format is not None and matrix.format not in writer.formats:
            raise matrix.fault(f"is {matrix.format}, which cannot be written as {to}")


def _storable(matrix: Matrix) -> Matrix:
    """Every dialect has one global scale for an NVFP4 matrix, and none for MXFP4."""

    def read(rows: slice, columns: slice) -> FP4Tensor:
        q: FP4Tensor = matrix.read(rows, columns)
        scales = [1.0] if q.global_scale is None else q.global_scale.unique().tolist()
        if len(scales) > 1 or (q.format == MXFP4.name and scales != [1.0]):
            raise matrix.fault("has global scales that no standard checkpoint can hold")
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
