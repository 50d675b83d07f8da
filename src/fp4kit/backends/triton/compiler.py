"""Compiles a Triton kernel from a full description, with or without a GPU.

Triton's own launcher would specialize kernels on their arguments' values. This way there are few variants,
and those that the tests compile are the very ones that run.
"""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, get_args, get_origin

import torch

from ...runtime.device import ARCHITECTURES
from .arguments import TRITON_TYPES


class CompileError(RuntimeError):
    """Triton's compiler or its assembler has refused a kernel."""


class _ThroughPtx(NamedTuple):
    """Triton builds for another chip, and the driver assembles that PTX for the real one."""

    capability: int  # of the chip that Triton builds for
    target: str  # as the PTX declares it
    version: int  # of PTX, as 81 for 8.1: the oldest that will do, as a driver refuses any newer than itself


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
    from triton.runtime.errors import PTXASError

    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    ptx = _through_ptx(architecture)
    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", ptx.capability if ptx else int(architecture.removeprefix("sm_")), 32)
        options |= {"ptx_version": ptx.version} if ptx else {}
        options |= {"maxnreg": kernel.registers} if kernel.registers else {}
    types, values = signature(kernel), kernel.constant_values
    source = ASTSource(kernel.function, types, {n: values.get(n) for n in types if types[n] == "constexpr"})
    with naming_the_cache():
        try:
            compiled = triton.compile(source, target, options)
        except (PTXASError, RuntimeError) as error:
            # The second is all that Triton's passes raise, whatever they could not do.
            if not (isinstance(error, PTXASError) or "PassManager::run failed" in str(error)):
                raise
            raise CompileError(
                f"Triton {triton.__version__} cannot build {kernel.name} for {architecture}. If it does not "
                "know this chip, install a newer torch, which brings a newer Triton, and unset any "
                f"TRITON_PTXAS_PATH or TRITON_PTXAS_BLACKWELL_PATH that names an older ptxas.\n{error}"
            ) from error
    if ptx:
        text = re.sub(r"(?m)^\.target \w+", f".target {ptx.target}", compiled.asm["ptx"])
        compiled.asm["ptx"] = text
        # Triton hands these bytes to cuModuleLoadData, which takes PTX as well as a cubin.
        compiled.kernel = text.encode() + b"\0"
    return compiled


def _through_ptx(architecture: str) -> _ThroughPtx | None:
    if architecture == "sm_121":
        # It has sm_120's instructions, but Triton 3.6 uses those for FP4 only when it builds for sm_120.
        return _ThroughPtx(120, "sm_121a", 88)
    if architecture in ARCHITECTURES or architecture.startswith("gfx"):
        return None
    # Triton cannot be asked whether it knows a chip, and fails in its passes or in ptxas if it does not. Such
    # a chip gets the tiles of Ampere and Ada anyway, whose PTX is the newest that runs on every later chip.
    capability = 89 if int(architecture.removeprefix("sm_")) > 89 else 86
    return _ThroughPtx(capability, f"sm_{capability}", 81)


@contextlib.contextmanager
def naming_the_cache() -> Iterator[None]:
    """Triton has no way round a cache that is damaged, full or read-only, and its errors do not name it."""
    from triton import knobs

    try:
        yield
    except CompileError:
        raise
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
