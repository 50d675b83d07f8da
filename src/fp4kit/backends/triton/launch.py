"""Launches a compiled Triton kernel on torch's current stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...core.torch_internals import current_device, current_raw_stream
from ...runtime.contexts import may_lack_context
from ...runtime.device import gpu_facts
from ..common import dry_run
from ..common.interface import Declined
from .compiler import Kernel, compile_kernel, naming_the_cache


class Launch:
    """A kernel with its grid, and with the arguments that never change. It compiles when it is first called.

    Every kernel takes its addresses first, then the fixed arguments, any TMA descriptors, and its constants.
    """

    def __init__(self, kernel: Kernel, device: torch.device, programs: int, *fixed: Any) -> None:
        # AMD counts a grid in threads, with 32 bits.
        if programs >= (2**32 // (64 * kernel.warps) if gpu_facts(device).is_amd else 2**31):
            raise Declined(f"{programs} programs are too many for one launch")
        self.kernel = kernel
        self._device = device
        self._programs = programs
        self._fixed = fixed
        self._run: Callable[..., None] | None = None

    def __str__(self) -> str:
        return f"{self.kernel}, {self._programs} programs of {self.kernel.warps} warps"

    def __call__(self, *addresses: Any, descriptors: tuple[Any, ...] = ()) -> None:
        if self._run is None and dry_run.skips(self.kernel):
            return
        if current_device() == self._device.index:  # Entering the device would cost microseconds.
            self._launch(addresses, descriptors)
        else:
            with torch.cuda.device(self._device):
                self._launch(addresses, descriptors)

    def _launch(self, addresses: tuple[Any, ...], descriptors: tuple[Any, ...]) -> None:
        if self._run is None:
            self._constants = tuple(self.kernel.constant_values.values())
            compiled = _load(self.kernel, self._device)
            with naming_the_cache():
                self._run = compiled[self._programs, 1, 1]
        # Triton encodes descriptors before it gives a new thread a context, so such a thread gets one here.
        # In any other thread, setting the device would replace a green context with the primary.
        if descriptors and may_lack_context():
            torch.cuda.set_device(self._device)
        stream = current_raw_stream(self._device.index)  # Triton would take longer to find it.
        self._run(*addresses, *self._fixed, *descriptors, *self._constants, stream=stream)


@functools.cache
def _load(kernel: Kernel, device: torch.device) -> Any:
    """Each device gets its own copy, because Triton binds a kernel to the device on which it first runs."""
    return compile_kernel(kernel, gpu_facts(device).real_architecture)
