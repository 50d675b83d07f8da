"""Compiles a Triton kernel from a full description, with or without a GPU.

Triton's own launcher would specialize kernels on their arguments' values. This way there are few variants,
and those that the tests compile are the very ones that run.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, get_args, get_origin

import torch

from .arguments import TRITON_TYPES


class Box(NamedTuple):
    shape: tuple[int, ...]
    type: str = "u8"


@dataclass(frozen=True)
class Kernel:
    """The function `name` of `kernels/<module>.py`, with values for its constants."""

    module: str
    name: str
    constants: tuple[tuple[str, int], ...]
    warps: int = 4
    stages: int = 1
    registers: int | None = (
        None  # the most for a thread on NVIDIA's GPUs, whose assembler may else pick too few
    )
    boxes: tuple[Box | None, ...] = ()  # of its TMA descriptors, in order; None if unused

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.parameters)})"

    @property
    def parameters(self) -> tuple[tuple[str, str], ...]:
        """The constants, spelled out."""
        return tuple(
            (name, getattr(value, "name", None) or str(int(value))) for name, value in self.constants
        )

    @property
    def function(self) -> Any:
        return getattr(importlib.import_module(f"{__package__}.kernels.{self.module}"), self.name)

    @property
    def constant_values(self) -> dict[str, int]:
        """In the order of the parameters, all of which come last."""
        given = {name: value.value if isinstance(value, Enum) else value for name, value in self.constants}
        return {name: given[name] for name in self.function.arg_names if name.isupper()}


def constants(**values: int) -> tuple[tuple[str, int], ...]:
    return tuple((name.upper(), value) for name, value in values.items())


@functools.cache
def signature(kernel: Kernel) -> dict[str, Any]:
    types: dict[str, Any] = {}
    boxes = iter(kernel.boxes)
    for name, parameter in inspect.signature(kernel.function.fn, eval_str=True).parameters.items():
        if name.isupper():
            types[name] = "constexpr"
        elif hasattr(parameter.annotation, "_fields"):
            types[name] = _triton_type(parameter.annotation)
        elif get_origin(parameter.annotation) is tuple:  # quoted, as Triton knows no such name
            entry = _triton_type(get_args(parameter.annotation)[0])
            types[name] = (entry,) * kernel.constant_values["CAPACITY"]
        else:
            box = next(boxes)
            types[name] = "constexpr" if box is None else f"tensordesc<{box.type}{list(box.shape)}>"
    return types


def compile_kernel(kernel: Kernel, architecture: str) -> Any:
    """A `CompiledKernel`. Triton keeps it in its own cache on disk."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
        options |= {"maxnreg": kernel.registers} if kernel.registers else {}
    types, values = signature(kernel), kernel.constant_values
    source = ASTSource(kernel.function, types, {n: values.get(n) for n in types if types[n] == "constexpr"})
    with naming_the_cache():
        return triton.compile(source, target, options)


@contextlib.contextmanager
def naming_the_cache() -> Iterator[None]:
    """Triton has no way round a cache that is damaged, full or read-only, and its errors do not name it."""
    from triton import knobs

    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        if "out of memory" in str(error):  # from loading a kernel
            raise torch.OutOfMemoryError(str(error)) from error
        raise RuntimeError(
            f"Triton could not build or load a kernel ({type(error).__name__}: {error}). If its cache "
            f"{knobs.cache.dir} is damaged, full or read-only, delete it or set TRITON_CACHE_DIR."
        ) from error


def _triton_type(annotation: Any) -> Any:
    if annotation in TRITON_TYPES:
        return TRITON_TYPES[annotation]
    return annotation(*map(_triton_type, annotation.__annotations__.values()))
