"""Parses the header of a GGUF file.

The gguf package supplies only the tables of types. Its own reader trusts every count in a file and makes an
object for each element of an array, so a damaged file could exhaust the memory.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from ..errors import CheckpointError, check_limit
from . import limits

_VERSIONS = 2, 3
_FLOATS = {"f16": "f2", "f32": "f4", "f64": "f8"}


class GGUFTensor(NamedTuple):
    kind: str  # This is ggml's name of the type, in lower case.
    shape: tuple[int, ...]
    data: np.ndarray  # This flat view of the file holds floats if numpy has the type, and otherwise bytes.


def read_gguf(file: Path) -> tuple[str, dict[str, GGUFTensor]]:
    """Returns the name of the architecture, and the tensors by name."""
    try:
        return _Parser(np.memmap(file, mode="r")).parse()
    except (ValueError, KeyError, OverflowError, struct.error) as error:
        problem = f"is neither a checkpoint's folder nor a valid GGUF file: {error}"
        raise CheckpointError(f"{file} {problem}") from None


class _Parser:
    def __init__(self, data: np.ndarray) -> None:
        self._data = data
        self._offset = 0
        self._strings = 0
        # The version is a small number, so its first byte is zero only in a big-endian file.
        self._order = "<" if any(data[4:5]) else ">"

    def parse(self) -> tuple[str, dict[str, GGUFTensor]]:
        if bytes(self._take(4)) != b"GGUF" or self._number("I") not in _VERSIONS:
            raise ValueError("it does not start as a GGUF file of version 2 or 3 does")
        tensor_count, setting_count = self._number("Q"), self._number("Q")
        check_limit("it", tensor_count, "tensors", limits.GGUF_ENTRIES)
        check_limit("it", setting_count, "settings", limits.GGUF_ENTRIES)
        settings = _by_name([(self._string(), self._value()) for _ in range(setting_count)])
        infos = _by_name([self._tensor_info() for _ in range(tensor_count)])

        alignment = settings.get("general.alignment", np.uint32(GGUF_DEFAULT_ALIGNMENT))
        if not isinstance(alignment, np.uint32) or int(alignment).bit_count() != 1:
            raise ValueError("general.alignment must be a power of two, as a uint32")
        start = self._offset + -self._offset % int(alignment)
        tensors = {}
        for name, (offset, size, kind, shape) in sorted(infos.items(), key=lambda item: item[1]):
            if start + offset < self._offset:
                raise ValueError(f"{name} overlaps what precedes it")
            self._offset = start + offset
            data = self._take(size).view(self._order + _FLOATS.get(kind, "u1"))
            tensors[name] = GGUFTensor(kind, shape, data)
        architecture = str(settings.get("general.architecture", "unknown"))[: limits.NAME_LENGTH]
        return architecture, {name: tensors[name] for name in infos}

    def _take(self, size: int) -> np.ndarray:
        self._offset += size
        if self._offset > len(self._data):
            raise ValueError("it ends early")
        return self._data[self._offset - size : self._offset]

    def _number(self, code: str) -> int:
        return struct.unpack(self._order + code, self._take(struct.calcsize(code)).data)[0]

    def _string(self) -> str:
        size = self._number("Q")
        check_limit("it", self._offset + size, "bytes of header", limits.HEADER_BYTES)
        return bytes(self._take(size)).decode(errors="replace")

    def _value(self) -> Any:
        """Reads the value of a setting. An array is skipped, and gives None."""
        kind = GGUFValueType(self._number("I"))
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(kind, 1)[0]
        element = GGUFValueType(self._number("I"))
        count = self._number("Q")
        if element == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp does not read")
        if element == GGUFValueType.STRING:
            self._skip_strings(count)
        else:
            self._numbers(element, count)
        return None

    def _numbers(self, kind: Any, count: int) -> np.ndarray:
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind]).newbyteorder(self._order)
        return self._take(count * dtype.itemsize).view(dtype)

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        check_limit("it", self._strings, "strings", limits.GGUF_STRINGS)
        # A vocabulary has many strings, and `_take` would make an array for each.
        length = struct.Struct(f"{self._order}Q")
        data = self._data.data
        for _ in range(count):
            self._offset += length.size + length.unpack_from(data, self._offset)[0]
        self._take(0)  # This checks that the last string ends within the file.

    def _tensor_info(self) -> tuple[str, tuple[int, int, str, tuple[int, ...]]]:
        """Reads a tensor's name, and then its offset, size in bytes, type and shape."""
        name = self._string()
        check_limit(name, len(name), "characters", limits.NAME_LENGTH)
        dimensions = self._number("I")
        check_limit(name, dimensions, "dimensions", limits.DIMENSIONS)
        shape = tuple(self._number("Q") for _ in range(dimensions))[::-1]
        check_limit(name, math.prod(filter(None, shape)), "elements", limits.EXTENT)
        kind = GGMLQuantizationType(self._number("I"))
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if math.prod(shape[-1:]) % block:
            raise ValueError(f"the rows of {name} are not whole blocks of {block}")
        return name, (self._number("Q"), math.prod(shape) // block * block_bytes, kind.name.lower(), shape)


def _by_name(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(entries)) < len(entries):
        raise ValueError("two of its settings or tensors have the same name")
    return found
