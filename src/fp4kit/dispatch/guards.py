"""Recognizes a call that is like an earlier one, in a fraction of the time that building its signature takes.

A guard is torch's C++ comparison of tensors' metadata. A key holds what a guard cannot see. Two calls have
the same signature if their keys are equal and the guard of one accepts the other's tensors.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from ..core.problems import Epilogue, Gating, Projection, Prologue
from ..core.tensor import FP4Tensor
from ..core.torch_internals import tensor_guard
from ..runtime.contexts import current_share

Guard = Callable[..., bool]

ORDINARY_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
OPTION_TYPES = (bool, str, torch.dtype, Gating)


def key_and_tensors(
    problem: Iterable[Any], backend: str | None
) -> tuple[Hashable, list[torch.Tensor]] | None:
    """The call's key and the tensors for its guard, or None if the call is too unusual for a guard."""
    parts: list[Hashable] = [backend, torch.is_grad_enabled()]
    tensors: list[torch.Tensor] = []
    values = list(problem)
    for value in values:  # The fields of a projection join the end of the list.
        if value is None:
            parts.append(None)
        elif (kind := type(value)) is FP4Tensor:
            parts.append((value.format, value.scale_layout, value.code_layout, value.global_scale is None))
            tensors.append(value.codes)
            tensors.append(value.scales)
            if value.global_scale is not None:
                tensors.append(value.global_scale)
        elif kind in ORDINARY_TYPES:
            parts.append(torch.Tensor)
            tensors.append(value)
        elif kind is Projection:
            parts.append(Projection)
            values += value
        elif kind is Prologue or kind is Epilogue:
            for option in value:  # Their types matter, since 1 would pass for True.
                if option is not None and type(option) not in OPTION_TYPES:
                    return None
            parts.append(value)
        elif kind in OPTION_TYPES:
            parts.append(value)
        else:
            return None
    try:
        for tensor in tensors:
            # TensorGuards aborts the process on a tensor that has no strides.
            if type(tensor) not in ORDINARY_TYPES or tensor.is_nested:
                return None
            parts.append(tensor.numel())  # This only keeps the guards of one key few.
            parts.append(tensor.data_ptr() & 15)
    except RuntimeError:  # The tensor has no plain memory.
        return None
    if tensors and tensors[0].is_cuda:
        parts.append(current_share(tensors[0].get_device()))
    return tuple(parts), tensors


def guard(tensors: Sequence[torch.Tensor]) -> Guard:
    """Accepts tensors of these types, shapes, strides, dtypes, devices, `requires_grad` and dispatch keys.

    The dispatch keys show a lazy negation. A guard holds no tensor.
    """
    if len(set(map(id, tensors))) == len(tensors):
        return tensor_guard(tensors)
    # torch's guard refuses any call that has one tensor twice, so here each tensor gets its own.
    singles = [tensor_guard([tensor]) for tensor in tensors]
    return lambda *others: all(map(operator.call, singles, others))
