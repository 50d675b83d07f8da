"""Derives an operator's flat arguments from the fields of its problem.

A torch.library operator takes only tensors and scalars. So a part, such as a `Projection`, becomes one
argument for each of its fields, and an FP4Tensor becomes three tensors and a string. The bias of
`Linear.up`, for example, is the argument `up_bias`.
"""

import typing
from collections.abc import Sequence
from typing import Any, Generic

import torch

from ..core.problems import Problem
from ..core.tensor import FP4Tensor

_TORCH_TYPES = {torch.Tensor: "Tensor", torch.dtype: "ScalarType", str: "str", bool: "bool", float: "float"}
# The values are a float tensor, or an FP4Tensor's codes. The packing names its format and layouts.
_OPERAND_ARGUMENTS = {"": "Tensor", "_scales": "Tensor", "_global_scale": "Tensor", "_packing": "str"}


class Schema(Generic[Problem]):
    """The arguments that stand for one type of problem, or of part. All of them may be None."""

    def __init__(self, kind: type[Problem], prefix: str = "") -> None:
        self._kind = kind
        self._parts: dict[str, Schema[Any]] = {}
        self._optional_parts: set[str] = set()
        self._operands: set[str] = set()
        self._fields: dict[str, str] = {}  # from a field to its argument, or to the start of their names
        self.types: dict[str, str] = {}  # torch's type for each argument, in order
        for field, annotation in typing.get_type_hints(kind).items():
            if field == "out":  # An operator returns a new tensor, which its caller copies to `out`.
                continue
            name = self._fields[field] = prefix + field
            choices = typing.get_args(annotation) or (annotation,)
            if FP4Tensor in choices:
                self._operands.add(field)
                self.types |= {name + suffix: own for suffix, own in _OPERAND_ARGUMENTS.items()}
            elif choices[0] in _TORCH_TYPES:
                self.types[name] = _TORCH_TYPES[choices[0]]
            else:
                self._parts[field] = Schema(choices[0], f"{name}_")
                self.types |= self._parts[field].types
                if type(None) in choices:
                    self._optional_parts.add(field)

    def __str__(self) -> str:
        return f"({', '.join(f'{own}? {name}' for name, own in self.types.items())})"

    def flatten(self, problem: Problem | None) -> list[Any]:
        arguments = []
        for field in self._fields:
            value = None if problem is None else getattr(problem, field)
            if field in self._parts:
                arguments += self._parts[field].flatten(value)
            elif field in self._operands:
                arguments += _flatten_operand(value)
            else:
                arguments.append(value)
        return arguments

    def unflatten(self, arguments: Sequence[Any]) -> Problem:
        return self.build(self.named(arguments))

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        """Keys anything that comes once for each argument by the arguments' names."""
        return dict(zip(self.types, values, strict=True))

    def build(self, arguments: dict[str, Any]) -> Problem:
        fields = {}
        for field, name in self._fields.items():
            if (part := self._parts.get(field)) is not None:
                absent = field in self._optional_parts and all(arguments[own] is None for own in part.types)
                fields[field] = None if absent else part.build(arguments)
            elif field in self._operands:
                fields[field] = _build_operand(*(arguments[name + suffix] for suffix in _OPERAND_ARGUMENTS))
            else:
                fields[field] = arguments[name]
        return self._kind(**fields)


def _flatten_operand(operand: torch.Tensor | FP4Tensor | None) -> list[Any]:
    if not isinstance(operand, FP4Tensor):
        return [operand, None, None, None]
    packing = f"{operand.format} {operand.scale_layout} {operand.code_layout}"
    return [operand.codes.view(torch.uint8), operand.scales.view(torch.uint8), operand.global_scale, packing]


def _build_operand(values: Any, scales: Any, global_scale: Any, packing: str | None) -> Any:
    if packing is None:
        return values
    format, scale_layout, code_layout = packing.split()
    return FP4Tensor._unchecked(values, scales, format, global_scale, scale_layout, code_layout)
