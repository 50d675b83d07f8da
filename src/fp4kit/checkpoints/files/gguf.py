"""Opens a GGUF file with the gguf package, whose own reader trusts every count in it."""

import math
import struct
import warnings
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..errors import CheckpointError, check_limit
from . import limits


def open_gguf(file: Path) -> Any:
    """Its arrays of settings are empty."""
    try:
        with warnings.catch_warnings(action="ignore"):
            reader = _Reader(file)
        end = reader.data_offset
        for tensor in sorted(reader.tensors, key=lambda own: (own.data_offset, own.n_bytes)):
            if tensor.data_offset < end:
                raise ValueError(f"{tensor.name} overlaps what precedes it")
            end = tensor.data_offset + tensor.n_bytes
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise CheckpointError(
            f"{file} is neither a checkpoint's folder nor a valid GGUF file: {error}"
        ) from None
    return reader


class _Reader(gguf.GGUFReader):
    _strings = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, *options: Any, **named: Any) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends early")
        return super()._get(offset, dtype, count, *options, **named)

    def _get_str(self, offset: int) -> Any:
        length, text = super()._get_str(offset)
        check_limit("it", int(offset) + len(text), "bytes of header", limits.HEADER_BYTES)
        return length, text

    def _build_fields(self, offset: int, count: int) -> Any:
        check_limit("it", int(count), "settings", limits.GGUF_ENTRIES)
        return super()._build_fields(offset, count)

    def _build_tensor_info(self, offset: int, count: int) -> Any:
        check_limit("it", int(count), "tensors", limits.GGUF_ENTRIES)
        return super()._build_tensor_info(offset, count)

    def _get_tensor_info_field(self, offset: int) -> Any:
        field = super()._get_tensor_info_field(offset)
        shape = field.parts[3]
        check_limit(field.name, len(field.name), "characters", limits.NAME_LENGTH)
        check_limit(field.name, len(shape), "dimensions", limits.DIMENSIONS)
        check_limit(field.name, math.prod(filter(None, shape.tolist())), "elements", limits.EXTENT)
        return field

    def _get_field_parts(self, offset: int, kind: int) -> Any:
        """Steps over an array, of whose every element the package would keep an array."""
        if kind != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, kind)
        element, count = self._get(offset, np.uint32), self._get(offset + 4, np.uint64)
        end = self._end_of_array(int(offset) + 12, gguf.GGUFValueType(element[0]), int(count[0]))
        if end > len(self.data):
            raise ValueError("it ends early")
        return end - offset, [element, count], [], [gguf.GGUFValueType.ARRAY]

    def _end_of_array(self, offset: int, element: Any, count: int) -> int:
        if element == gguf.GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp does not read")
        if element != gguf.GGUFValueType.STRING:
            return offset + count * np.dtype(self.gguf_scalar_to_np[element]).itemsize
        self._strings += count
        check_limit("it", self._strings, "strings", limits.GGUF_STRINGS)
        length, data = (
            struct.Struct("<Q" if self.endianess == gguf.GGUFEndian.LITTLE else ">Q"),
            self.data.data,
        )
        for _ in range(count):
            offset += length.size + length.unpack_from(data, offset)[0]
        return offset
