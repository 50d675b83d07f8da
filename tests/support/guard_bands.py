"""Tensors with random strides and poison all round them, and the check that a call wrote only its results."""

import math

import torch
from torch.utils import _pytree as pytree

from fp4kit.runtime import memory

POISON = 0xFF  # NaN in every float dtype and as either kind of scale
_BAND_BYTES = 1024


def _poison(size, device="cpu"):
    return torch.full((size + -size % 8 + 2 * _BAND_BYTES,), POISON, dtype=torch.uint8, device=device)


def _view(buffer, dtype, shape, strides, offset):
    return buffer.view(dtype).as_strided(shape, strides, offset)


def poisoned(shape, dtype, style, rng):
    """A view on the CPU. Its `style` is one of these.

    dense: contiguous.   shifted: contiguous, at any address.   aligned: rows padded to 16 bytes or more.
    padded: any padding and address.   permuted: also any order of axes, and gaps between elements.
    """
    size, order, stride = dtype.itemsize, list(range(len(shape)))[::-1], 1
    if style == "permuted":
        rng.shuffle(order)
        stride = rng.choice((1, 1, 2, 3))
    strides = [0] * len(shape)
    for axis in order:
        strides[axis], stride, gap = stride, stride * max(shape[axis], 1), rng.randrange(4)
        if style == "aligned":
            stride += (-stride * size % 16 + 16 * gap) // size
        elif style in ("padded", "permuted"):
            stride += gap
    shift = rng.randrange(16) * {"dense": 0, "aligned": 16 // size}.get(style, 1)
    return _view(_poison((shift + stride) * size), dtype, shape, strides, _BAND_BYTES // size + shift)


def placed(tensor, style, rng):
    """Its values in a `poisoned` view. The style "repeated" instead broadcasts along a leading axis."""
    if style != "repeated":
        return poisoned(tensor.shape, tensor.dtype, style, rng).copy_(tensor)
    axis = int(rng.random() * (tensor.dim() - 1))
    first = tensor.narrow(axis, 0, 1) if tensor.dim() > 1 and tensor.numel() else tensor
    return placed(first, "dense", rng).expand(tensor.shape)


class GuardedCall:
    """Takes copies of `placed` tensors to a device, and puts bands round all that fp4kit allocates there."""

    def __init__(self, device):
        self._device, self._copies, self._bands = device, {}, []

    def bring(self, tree):
        return pytree.tree_map_only(torch.Tensor, self._bring, tree)

    def guard_allocations(self, patch):
        patch.setattr(memory, f"_empty_strided_{self._device}", self._allocate)

    def assert_only_wrote(self, outputs):
        """It poisons them again."""
        for out in outputs:
            out.view({2: torch.int16, 4: torch.int32}[out.itemsize]).fill_(-1)
        given, bands = [(now != before).any() for now, before in self._copies.values()], self._bands
        changed = torch.stack([*given, *((band != POISON).any() for band in bands)]).tolist()
        assert not any(changed[: len(given)]), "an input, or memory beside it or beside `out`, was written"
        assert not any(changed), "memory beside a result or a workspace was written"

    def _bring(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._copies:
            before = torch.empty(0, dtype=torch.uint8).set_(storage).to(self._device)
            self._copies[storage.data_ptr()] = before.clone(), before
        buffer, _ = self._copies[storage.data_ptr()]
        return _view(buffer, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _allocate(self, shape, strides, dtype):
        size = math.prod(shape) * dtype.itemsize
        buffer = _poison(size, self._device)
        self._bands += buffer[:_BAND_BYTES], buffer[_BAND_BYTES + size :]
        return _view(buffer, dtype, shape, strides, _BAND_BYTES // dtype.itemsize)
