"""Compiles a Triton kernel from a full description, with or without a GPU.

Triton's own launcher would specialize kernels on their arguments' values. Without it there are few variants,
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
from .arguments import TRITON_TYPES, Address


class CompileError(RuntimeError):
    """Triton's compiler or its assembler has refused a kernel."""


class _ThroughPtx(NamedTuple):
    """Triton builds for another chip, and the driver assembles that PTX for the real one."""

    capability: int  # Triton builds for this compute capability.
    target: str  # The PTX then declares this target.
    # The PTX version, as 81 for 8.1. It is the oldest that will do, since a driver refuses any newer than it.
    version: int


class Box(NamedTuple):
    """The part of a tensor that one TMA load fetches."""

    shape: tuple[int, ...]
    type: str = "u8"


@dataclass(frozen=True)
class Kernel:
    """The function `name` of `kernels/<module>.py`, with values for its compile-time parameters.

    Those are the parameters with upper-case names, and they come last.
    """

    module: str
    name: str
    constants: tuple[tuple[str, int], ...]
    warps: int = 4
    stages: int = 1
    # The register limit of a thread on NVIDIA's GPUs. Without one, the assembler may use too few.
    registers: int | None = None
    # The box of each TMA descriptor parameter, by its name.
    boxes: tuple[tuple[str, Box], ...] = ()
    # These pointer parameters, and any descriptor without a box, are compiled out: the kernel sees None.
    unused: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.parameters)})"

    @property
    def parameters(self) -> tuple[tuple[str, str], ...]:
        """The constants, with their values as text."""
        return tuple(
            (name, getattr(value, "name", None) or str(int(value))) for name, value in self.constants
        )

    @property
    def function(self) -> Any:
        return getattr(importlib.import_module(f"{__package__}.kernels.{self.module}"), self.name)

    @property
    def constant_values(self) -> dict[str, int]:
        """The constants as plain integers, in the order of the function's parameters."""
        given = {name: value.value if isinstance(value, Enum) else value for name, value in self.constants}
        return {name: given[name] for name in self.function.arg_names if name.isupper()}


def constants(**values: int) -> tuple[tuple[str, int], ...]:
    return tuple((name.upper(), value) for name, value in values.items())


@functools.cache
def signature(kernel: Kernel) -> dict[str, Any]:
    """Returns the Triton type of each parameter, which follows from its annotation."""
    import triton.language as tl

    types: dict[str, Any] = {}
    boxes = dict(kernel.boxes)
    for name, parameter in inspect.signature(kernel.function.fn, eval_str=True).parameters.items():
        annotation = parameter.annotation
        if name.isupper() or name in kernel.unused:
            types[name] = "constexpr"
        elif annotation is tl.tensor_descriptor:
            box = boxes.get(name)
            types[name] = "constexpr" if box is None else f"tensordesc<{box.type}{list(box.shape)}>"
        elif annotation is tl.tensor:
            types[name] = TRITON_TYPES[Address]
        elif get_origin(annotation) is tuple:
            # The kernels put such an annotation in quotes, because Triton does not know the name `tuple`.
            entry, _ = get_args(annotation)
            types[name] = (_triton_type(entry),) * kernel.constant_values["CAPACITY"]
        else:
            types[name] = _triton_type(annotation)
    return types


def compile_kernel(kernel: Kernel, architecture: str) -> Any:
    """Returns Triton's `CompiledKernel`, which Triton keeps in its own cache on disk."""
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
    types = signature(kernel)
    values = kernel.constant_values
    constexprs = {name: values.get(name) for name in types if types[name] == "constexpr"}
    source = ASTSource(kernel.function, types, constexprs)
    with naming_the_cache():
        try:
            compiled = triton.compile(source, target, options)
        except (PTXASError, RuntimeError) as error:
            # Whatever Triton's passes could not do, they raise only this one RuntimeError.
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
    """Returns None if Triton can build for the architecture itself."""
    if architecture == "sm_121":
        # This chip has sm_120's FP4 instructions, but Triton 3.6 uses them only when it builds for sm_120.
        return _ThroughPtx(120, "sm_121a", 88)
    if architecture in ARCHITECTURES or architecture.startswith("gfx"):
        return None
    # Triton cannot be asked whether it knows a chip, and fails in its passes or in ptxas if it does not. Such
    # a chip gets the tiles of Ampere and Ada anyway, whose PTX is the newest that runs on every later chip.
    capability = 89 if int(architecture.removeprefix("sm_")) > 89 else 86
    return _ThroughPtx(capability, f"sm_{capability}", 81)


@contextlib.contextmanager
def naming_the_cache() -> Iterator[None]:
    """Adds the cache's path to errors. Triton fails on a damaged, full or read-only one without naming it."""
    from triton import knobs

    try:
        yield
    except CompileError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        if "out of memory" in str(error):  # Loading a kernel takes device memory.
            raise torch.OutOfMemoryError(str(error)) from error
        raise RuntimeError(
            f"Triton could not build or load a kernel ({type(error).__name__}: {error}). If its cache "
            f"{knobs.cache.dir} is damaged, full or read-only, delete it or set TRITON_CACHE_DIR."
        ) from error


def _triton_type(annotation: Any) -> Any:
    if annotation in TRITON_TYPES:
        return TRITON_TYPES[annotation]
    return annotation(*map(_triton_type, annotation.__annotations__.values()))
