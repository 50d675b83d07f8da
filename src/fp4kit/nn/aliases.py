"""Gives a view a storage of its own, over the same memory.

accelerate takes tensors with one storage for tied weights, and saves only the first of them. So the rows of a
fused q, k and v must not share a storage in a `state_dict()`. Copies would not do, since callers load weights
by writing into that state.

Such an alias keeps its source's storage alive, but not that storage's memory, which `share_memory_` replaces
on the CPU. So there, an alias is made only from a tensor that no caller can reach.
"""

import weakref

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined, unused-ignore]

_owners = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]()


def allow_aliases(tensor: torch.Tensor) -> torch.Tensor:
    """Takes a new tensor, and returns one to use in its place, whose views `with_own_storage` can alias."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu:
        return tensor
    alias = from_dlpack(to_dlpack(tensor))
    _owners[alias.untyped_storage()] = tensor
    return alias


def with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor itself if it is no view, or if an alias of it would not be safe."""
    if type(tensor) is not torch.Tensor or tensor.is_meta:
        return tensor
    storage = tensor.untyped_storage()
    if tensor.nbytes >= storage.nbytes() or not (tensor.is_cuda or storage in _owners):
        return tensor
    if not tensor.is_shared():  # Shared memory is not replaced again, and a GPU's counts as shared.
        tensor = _owners[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return from_dlpack(to_dlpack(tensor))
