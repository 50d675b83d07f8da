"""Calls a C kernel, which runs on torch's threads and without the GIL."""

import ctypes
from array import array
from collections.abc import Sequence

import torch

from ...core.torch_internals import parallel_for_address
from ..common import abi
from . import compiler, variants

_WORD = 8
_THREAD_ELEMENTS = 1 << 15  # fewer do not pay for waking a thread


class Call:
    """The function `fp4kit_<function>` of `kernels/<source>.c`, ready but for the addresses."""

    def __init__(
        self,
        source: str,
        function: str,
        arguments: ctypes.Structure,
        slots: Sequence[abi.Strided],
        elements: int,
    ) -> None:
        """`slots` are the parts of `arguments` that take a tensor. `elements` measures the work."""
        self._name, self._parallel_for = function, parallel_for_address()
        self._most_threads = max(1, elements // _THREAD_ELEMENTS) if self._parallel_for else 1
        self._variant = variants.chosen()
        self._function = getattr(compiler.library(source, self._variant), f"fp4kit_{function}")
        self._function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
        self._function.restype = None
        self._words = array("Q", bytes(arguments))
        self._places = [(ctypes.addressof(slot) - ctypes.addressof(arguments)) // _WORD for slot in slots]

    def __str__(self) -> str:
        threads = "1 thread" if self._most_threads == 1 else f"up to {self._most_threads} of torch's threads"
        return f"{self._name} in {self._variant.name} code, on {threads}"

    def __call__(self, *tensors: torch.Tensor | None, ending: Sequence[int] = ()) -> None:
        """One tensor for each slot, or None. `ending` replaces the arguments' last 64-bit fields."""
        words = self._words[:]  # other threads may make this call at the same time
        places = self._places
        for slot, tensor in enumerate(tensors):
            if tensor is not None:
                words[places[slot]] = tensor.data_ptr() or abi.refuse_null(tensor)
        if ending:
            words[-len(ending) :] = array("Q", ending)
        self._function(
            words.buffer_info()[0], self._parallel_for, min(torch.get_num_threads(), self._most_threads)
        )
