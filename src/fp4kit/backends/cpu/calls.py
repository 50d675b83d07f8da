"""Calls a C kernel, which runs on torch's threads and without the GIL."""

import ctypes
from array import array
from collections.abc import Sequence

import torch

from ...core.torch_internals import parallel_for_address
from ..common import abi
from . import compiler, variants

_WORD_BYTES = 8
_ELEMENTS_PER_THREAD = 1 << 15  # Less work than this does not pay for waking a thread.


class Call:
    """The function `fp4kit_<function>` of `kernels/<source>.c`, with all its arguments but the addresses.

    The structure of arguments is kept as an array of 64-bit words, which is quick to copy and to patch.
    """

    def __init__(
        self,
        source: str,
        function: str,
        arguments: ctypes.Structure,
        pointers: Sequence[abi.Strided],
        elements: int,
        variant: variants.Variant | None = None,
    ) -> None:
        """`pointers` are the parts of `arguments` that get an address. `elements` measures the work."""
        self._name = function
        self._parallel_for = parallel_for_address()
        self._max_threads = max(1, elements // _ELEMENTS_PER_THREAD) if self._parallel_for else 1
        self._variant = variant or variants.chosen()
        self._function = getattr(compiler.library(source, self._variant), f"fp4kit_{function}")
        self._function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
        self._function.restype = None
        self._words = array("Q", bytes(arguments))
        start = ctypes.addressof(arguments)
        self._pointer_words = [(ctypes.addressof(pointer) - start) // _WORD_BYTES for pointer in pointers]
        self._integer_words = {
            name: getattr(type(arguments), name).offset // _WORD_BYTES
            for name, field_type, *_ in arguments._fields_
            if field_type is ctypes.c_int64
        }

    def __str__(self) -> str:
        threads = "1 thread" if self._max_threads == 1 else f"up to {self._max_threads} of torch's threads"
        return f"{self._name} in {self._variant.name} code, on {threads}"

    def __call__(self, *tensors: torch.Tensor | None, **integers: int) -> None:
        """Takes a tensor or None for each pointer. Keywords set int64 fields, for this call only."""
        words = self._words[:]  # Other threads may be making this call at the same time.
        pointer_words = self._pointer_words
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                words[pointer_words[index]] = tensor.data_ptr() or abi.refuse_null(tensor)
        if integers:
            for name, value in integers.items():
                words[self._integer_words[name]] = value
        self._function(words.buffer_info()[0], self._parallel_for, self.threads())

    def threads(self) -> int:
        return min(torch.get_num_threads(), self._max_threads)
