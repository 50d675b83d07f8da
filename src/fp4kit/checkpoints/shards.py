"""The tensors in a folder's safetensors files."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from .errors import CheckpointError
from .folder import INDEX, WEIGHTS, inside, read_json

FLOATS = "BF16", "F16", "F32", "F64"
# Pages of a mapped file count as the process's memory until it is closed.
_MAPPED_BYTES = 16 << 20
_BYTES_PER_TENSOR = 1 << 14  # more in a file of many tensors, so that opening it again stays cheap


class Stored(NamedTuple):
    file: Path
    dtype: str  # in safetensors' spelling, except that packed F4 counts as the U8 that it is read as
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (8 if bits is None else int(bits[0])) // 8

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Shards(Mapping[str, Stored]):
    """Opening reads and checks only the headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metadata: dict[str, str] = {}
        self._tensors: dict[str, Stored] = {}
        self._open: dict[Path, Any] = {}
        self._touched, self._budget = 0, _MAPPED_BYTES
        listed = _listed(folder)
        self.files = [inside(folder, name) for name in sorted(set(listed.values()) or {WEIGHTS})]
        for file in self.files:
            self._add(file)
        for key, name in listed.items():
            if key not in self._tensors:
                raise CheckpointError(f"{folder / name}: {key} is missing, though {INDEX} lists it")

    def __getitem__(self, key: str) -> Stored:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def fault(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self[key].file}: {key} {problem}")

    def read(self, key: str, *index: int | slice) -> torch.Tensor:
        """A contiguous copy. Only the part that the index names is read from the disk."""
        view = self._mapped(key)[index]
        result = torch.empty(view.shape, dtype=view.dtype)
        if view.dim() == 0:
            return result.copy_(view)
        row_bytes = max(view.stride(0) * view.itemsize, 1)
        step = max(self._budget // row_bytes, 1)
        del view
        for start in range(0, len(result), step):
            rows = result[start : start + step].copy_(self._mapped(key)[index][start : start + step])
            self._touched += len(rows) * row_bytes
            if self._touched >= self._budget:
                self.close()
        return result

    def close(self) -> None:
        """They open again when read."""
        self._open.clear()
        self._touched = 0

    def _mapped(self, key: str) -> torch.Tensor:
        file = self[key].file
        if file not in self._open:
            self._open[file] = _open(file)
        tensor: torch.Tensor = self._open[file].get_tensor(key)
        return tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor

    def _add(self, file: Path) -> None:
        handle = _open(file)
        self.metadata |= handle.metadata() or {}
        keys = handle.keys()
        self._budget = max(self._budget, _BYTES_PER_TENSOR * len(keys))
        for key in keys:
            if key in self._tensors:
                raise self.fault(key, f"is also in {file.name}")
            header = handle.get_slice(key)
            dtype, shape = header.get_dtype(), tuple(header.get_shape())
            if dtype == "F4" and shape and shape[-1] % 2 == 0:
                dtype, shape = "U8", (*shape[:-1], shape[-1] // 2)
            self._tensors[key] = Stored(file, dtype, shape)


def _listed(folder: Path) -> dict[str, str]:
    """Each tensor's file, if there are several. As in transformers, a single file comes first."""
    if (folder / WEIGHTS).exists():
        return {}
    if not (folder / INDEX).exists():
        raise CheckpointError(f"{folder} has neither {WEIGHTS} nor {INDEX}; pickled weights are never read")
    listed = read_json(folder, INDEX).get("weight_map")
    if (
        not isinstance(listed, dict)
        or not listed
        or not all(isinstance(name, str) for name in listed.values())
    ):
        raise CheckpointError(f"{folder / INDEX}: weight_map must give a file name for each tensor")
    for key, name in listed.items():
        if not name.endswith(".safetensors"):
            raise CheckpointError(f"{folder / INDEX}: {key} must be in a .safetensors file, got {name!r}")
    return listed


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{file} is truncated, damaged or unreadable: {error}") from None
