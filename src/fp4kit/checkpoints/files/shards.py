"""Reads the tensors in a folder's safetensors files."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError, check_limit
from . import limits
from .shard_list import list_shards

FLOATS = "BF16", "F16", "F32", "F64"
PACKED = "U8", "F4"  # These dtypes hold FP4 codes.
# Pages of a mapped file count as the process's memory until it is closed.
_MAPPED_BYTES = 16 << 20
_BYTES_PER_TENSOR = 1 << 14  # A file of many tensors gets a larger budget, since opening it again costs more.


class TensorInfo(NamedTuple):
    file: Path
    dtype: str  # The dtype is in safetensors' spelling.
    shape: tuple[int, ...]  # For F4, the last dimension counts bytes, since it is read as bytes.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (8 if bits is None or self.dtype == "F4" else int(bits[0])) // 8

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Shards(Mapping[str, TensorInfo]):
    """Maps each key to its dtype, shape and file. Opening reads and checks only the headers."""

    def __init__(self, folder: Path, weights: str) -> None:
        self.folder = folder
        self.metadata: dict[str, str] = {}
        self._tensors: dict[str, TensorInfo] = {}
        self._open: dict[Path, Any] = {}
        self._touched = 0
        self._budget = _MAPPED_BYTES
        self.files, listed = list_shards(folder, weights)
        for file in self.files:
            self._add(file)
        for key, name in listed.items():
            if key not in self._tensors:
                raise CheckpointError(f"{folder / name}: {key} is missing, though {weights} lists it")

    def __getitem__(self, key: str) -> TensorInfo:
        return self._tensors[key]

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def fault(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self[key].file}: {key} {problem}")

    def read(self, key: str, *index: int | slice, seen_as: tuple[int, ...] | None = None) -> torch.Tensor:
        """Returns a contiguous copy. Only the part that the index selects is read from the disk."""
        view = self._mapped(key, seen_as)[index]
        result = torch.empty(view.shape, dtype=view.dtype)
        if view.dim() == 0 or view.numel() == 0:
            return result.copy_(view)
        row_bytes = max(view.stride(0) * view.itemsize, 1)
        step = max(self._budget // row_bytes, 1)
        del view
        for start in range(0, len(result), step):
            rows = result[start : start + step].copy_(self._mapped(key, seen_as)[index][start : start + step])
            self._touched += len(rows) * row_bytes
            if self._touched >= self._budget:
                self.close()
        return result

    def close(self) -> None:
        """Unmaps the files. Each opens again when it is next read."""
        self._open.clear()
        self._touched = 0

    def _mapped(self, key: str, shape: tuple[int, ...] | None) -> torch.Tensor:
        file = self[key].file
        if file not in self._open:
            self._open[file] = _open(file)
        tensor: torch.Tensor = self._open[file].get_tensor(key)
        tensor = tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor
        return tensor if shape is None else tensor.view(shape)

    def _add(self, file: Path) -> None:
        handle = _open(file)
        self.metadata |= handle.metadata() or {}
        keys = handle.keys()
        self._budget = max(self._budget, _BYTES_PER_TENSOR * len(keys))
        for key in keys:
            if key in self._tensors:
                raise self.fault(key, f"is also in {file.name}")
            self._tensors[key] = _tensor_info(file, key, handle.get_slice(key))


def _tensor_info(file: Path, key: str, header: Any) -> TensorInfo:
    dtype = header.get_dtype()
    shape = tuple(header.get_shape())
    origin = f"{file}: {key}"
    check_limit(origin, len(key), "characters in its name", limits.NAME_LENGTH)
    check_limit(origin, len(shape), "dimensions", limits.DIMENSIONS)
    check_limit(origin, math.prod(filter(None, shape)), "elements", limits.EXTENT)
    if not key:
        raise CheckpointError(f"{file} has a tensor with no name")
    if dtype == "F4" and shape and shape[-1] % 2 == 0:
        return TensorInfo(file, dtype, (*shape[:-1], shape[-1] // 2))
    if dtype.startswith(("F4", "F6")):
        raise CheckpointError(f"{origin} is {dtype} {list(shape)}, which torch cannot hold")
    return TensorInfo(file, dtype, shape)


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{file} is truncated, damaged or unreadable: {error}") from None
