"""Recognizes a call that is like an earlier one, in a fraction of the time that building its signature takes.

A guard is torch's C++ comparison of tensors' metadata. A key holds what a guard cannot see. Two calls have
the same signature if their keys are equal and the guard of one accepts the other's tensors.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from ..backends.common import abi
from ..core.problems import DEFAULT_EPILOGUE, DEFAULT_PROLOGUE, Epilogue, Gating, Projection, Prologue
from ..core.tensor import FP4Tensor
from ..core.torch_internals import tensor_guard
from ..runtime.contexts import current_share

Guard = Callable[..., bool]

ORDINARY_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
OPTION_TYPES = frozenset((bool, str, torch.dtype, Gating, type(None)))
# A storage that is resized to 0, as FSDP does between uses, starts at null. Its tensors' addresses are then
# their offsets in it, which are less than this. Few real addresses are, so `check_storage` is seldom needed.
LOW_ADDRESS = 1 << 40


def key_and_tensors(
    problem: Iterable[Any], backend: str | None
) -> tuple[Hashable, list[torch.Tensor]] | None:
    """The call's key and the tensors for its guard, or None if the call is too unusual for a guard."""
    parts: list[Any] = [backend, torch.is_grad_enabled()]
    tensors: list[torch.Tensor] = []
    values = [*problem]
    for value in values:
        if value is None or value is DEFAULT_PROLOGUE or value is DEFAULT_EPILOGUE:
            parts.append(None)
        elif (kind := type(value)) in ORDINARY_TYPES:
            parts.append(kind)
            tensors.append(value)
        elif kind is Projection:
            parts.append(kind)
            values += value  # The loop reaches its fields later.
        elif kind is FP4Tensor:
            global_scale = value.global_scale
            parts += value.format, value.scale_layout, value.code_layout, global_scale is None
            tensors += value.codes, value.scales
            if global_scale is not None:
                tensors.append(global_scale)
        elif kind in OPTION_TYPES:
            parts.append(value)
        elif (kind is Prologue or kind is Epilogue) and OPTION_TYPES.issuperset(map(type, value)):
            # The types of the options are checked because 1 would pass for True.
            parts.append(value)
        elif kind is int:
            parts.append((int, value))
        else:
            return None
    try:
        for tensor in tensors:
            # TensorGuards aborts the process on a tensor that has no strides.
            if type(tensor) not in ORDINARY_TYPES or tensor.is_nested:
                return None
            if (address := tensor.data_ptr()) < LOW_ADDRESS:
                check_storage(tensor)
            # The key needs the alignment. The size only keeps the guards of one key few.
            parts.append(tensor.numel() << 4 | address & 15)
    except RuntimeError:  # The tensor has no plain memory.
        return None
    if tensors and tensors[0].is_cuda:
        parts.append(current_share(tensors[0].get_device()))
    return tuple(parts), tensors


def are_aligned(addresses: Iterable[int]) -> bool:
    """A plan depends on alignment, so its launches are repeated only on addresses that 16 divides."""
    return not functools.reduce(operator.or_, addresses) & 15


def check_storages(tensors: Iterable[torch.Tensor], addresses: Iterable[int]) -> None:
    if min(addresses) < LOW_ADDRESS:
        for tensor in tensors:
            check_storage(tensor)


def check_storage(tensor: torch.Tensor) -> None:
    """Refuses a tensor that reaches past the end of its storage, which neither a guard nor a key shows."""
    if type(tensor) not in ORDINARY_TYPES or tensor.is_meta or not tensor.numel():
        return
    needed = tensor.storage_offset() * tensor.element_size() + abi.span(tensor)
    if (size := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(
            f"every tensor must have memory of its own, got one of shape {tuple(tensor.shape)} that needs "
            f"{needed} bytes of a storage that was resized to {size}"
        )


def guard(tensors: Sequence[torch.Tensor]) -> Guard:
    """Accepts tensors of these types, shapes, strides, dtypes, devices, `requires_grad` and dispatch keys.

    The dispatch keys show a lazy negation. A guard holds no tensor.
    """
    if len(set(map(id, tensors))) == len(tensors):
        return tensor_guard(tensors)
    # torch's guard refuses any call that has one tensor twice, so here each tensor gets its own.
    singles = [tensor_guard([tensor]) for tensor in tensors]
    return lambda *others: all(map(operator.call, singles, others))
