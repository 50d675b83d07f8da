"""Records the launches of one call, so that later calls can repeat them on other addresses.

A CUDA graph would hold the addresses, and each layer has its own. A replay skips only the Python between the
launches, and takes all the scratch tensors from one allocation.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ....runtime import memory
from ...common import abi
from ...common.counting import ceil_div
from . import driver

_ALIGNMENT = 512  # torch's allocator aligns each tensor so, and the kernels may count on it.


class _Block(NamedTuple):
    """Memory that the recorded call allocated.

    If the allocator reused it whole, its tensors count as one. So the result may first serve as scratch.
    """

    address: int
    size: int


# This is where a tensor lies: so many bytes into a block, or into the input with that index.
_Place = tuple[_Block | int, int]


class Recorder:
    """Its `inputs` must hold every tensor that the call reads and does not allocate, or views of them."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._spans = [range(own.data_ptr(), own.data_ptr() + abi.span(own)) for own in inputs]
        self._calls: list[tuple[driver.Launch, list[_Place | None]]] = []

    def inputs_holding(self, tensor: torch.Tensor) -> list[int]:
        address = tensor.data_ptr()
        return [index for index, span in enumerate(self._spans) if address in span]

    def run(self, call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, "Replay"]:
        """`call` must only allocate and launch, and return a tensor that it has allocated whole."""
        token = driver.observer.set(self._note)
        try:
            result = call()
        finally:
            driver.observer.reset(token)
        return result, Replay(self._calls, len(self._spans), result)

    def _note(self, launch: driver.Launch, tensors: Sequence[torch.Tensor | None]) -> None:
        """It keeps no tensor, so that the call frees its scratch as early as usual."""
        self._calls.append((launch, [None if own is None else self._place(own) for own in tensors]))

    def _place(self, tensor: torch.Tensor) -> _Place:
        for index in self.inputs_holding(tensor):
            return index, tensor.data_ptr() - self._spans[index].start
        block = _block(tensor)
        return block, tensor.data_ptr() - block.address


class Replay:
    def __init__(
        self, calls: list[tuple[driver.Launch, list[_Place | None]]], inputs: int, result: torch.Tensor
    ) -> None:
        uses: dict[_Block, list[int]] = {}
        for step, (_, places) in enumerate(calls):
            for place in places:
                if place is not None and isinstance(place[0], _Block):
                    uses.setdefault(place[0], []).append(step)
        del uses[_block(result)]
        offsets, size = _pack(uses)

        # The bases are the addresses of the inputs, then the result's, and then that of the scratch.
        def rebased(base: _Block | int, offset: int) -> tuple[int, int]:
            if isinstance(base, int):
                return base, offset
            return (inputs + 1, offsets[base] + offset) if base in offsets else (inputs, offset)

        self._steps = [own.repeater([at and rebased(*at) for at in places]) for own, places in calls]
        self._new_result = memory.allocator(result.shape, result.dtype, result.device)
        self._new_scratch = memory.allocator((size,), torch.uint8, result.device) if size else None
        self._device_index = result.get_device()
        self._stream = driver.primary_stream(self._device_index)

    def __call__(self, addresses: list[int]) -> torch.Tensor | None:
        """Declines on any other stream or context, since that may have another share of the GPU's SMs."""
        stream = driver.primary_stream(self._device_index)
        if stream is None or stream != self._stream:
            return None
        result = self._new_result()
        bases = [*addresses, result.data_ptr()]
        if self._new_scratch is not None:
            scratch = self._new_scratch()
            bases.append(scratch.data_ptr())
        for step in self._steps:
            step(bases, stream)
        return result


def _block(tensor: torch.Tensor) -> _Block:
    storage = tensor.untyped_storage()
    return _Block(storage.data_ptr(), storage.nbytes())


def _pack(uses: dict[_Block, list[int]]) -> tuple[dict[_Block, int], int]:
    """Returns each block's offset and the total size, given the steps that use each.

    Blocks share memory unless their lifetimes overlap. Consecutive kernels overlap in time, but that is as
    safe here as it is with torch's allocator, since none writes before its wait (kernels/common/pdl.cuh).
    """
    placed: dict[_Block, range] = {}
    for block in sorted(uses, key=lambda block: -block.size):
        start, size = 0, _ALIGNMENT * ceil_div(block.size, _ALIGNMENT)
        first, last = uses[block][0], uses[block][-1]
        taken = [
            span for other, span in placed.items() if uses[other][0] <= last and first <= uses[other][-1]
        ]
        for span in sorted(taken, key=lambda span: span.start):
            if span.start < start + size:
                start = max(start, span.stop)
        placed[block] = range(start, start + size)
    offsets = {block: span.start for block, span in placed.items()}
    return offsets, max((span.stop for span in placed.values()), default=0)
