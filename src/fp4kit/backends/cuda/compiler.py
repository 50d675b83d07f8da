"""Compiles the package's .cu files with NVRTC, which needs neither a toolkit nor a GPU."""

import functools
from dataclasses import dataclass
from enum import Enum
from importlib import resources
from typing import Any

from ...runtime import cache

ARCHITECTURE = "sm_90a"


@dataclass(frozen=True)
class Kernel:
    """The function `fp4kit_<name>` of `kernels/<name>.cu`, with values for the parameters that it lists."""

    name: str
    parameters: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, name: str, /, **parameters: int | Enum) -> "Kernel":
        spelled = (
            value.name if isinstance(value, Enum) else str(int(value)) for value in parameters.values()
        )
        return cls(name, tuple(zip(map(str.upper, parameters), spelled, strict=True)))

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(f'{name}={value}' for name, value in self.parameters)}>"


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    report: str  # the assembler's: registers, spills and warnings


def cubin(kernel: Kernel) -> bytes:
    """From the disk cache, or compiled now."""
    from cuda.bindings import nvrtc

    inputs = repr((_options(kernel), _succeeded(nvrtc.nvrtcVersion()), _sources()))
    return cache.load_or_build(kernel.name, inputs, lambda: compile_kernel(kernel).cubin)


def compile_kernel(kernel: Kernel) -> Compiled:
    from cuda.bindings import nvrtc

    file_name, sources = f"{kernel.name}.cu".encode(), _sources()
    options = [option.encode() for option in _options(kernel)]
    (program,) = _succeeded(
        nvrtc.nvrtcCreateProgram(sources[file_name], file_name, len(sources), [*sources.values()], [*sources])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC could not compile {kernel} ({status.name}):\n{log}")
        return Compiled(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(kernel: Kernel) -> list[str]:
    defines = [f"-D{name}={value}" for name, value in kernel.parameters]
    return [
        f"--gpu-architecture={ARCHITECTURE}",
        "--std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        *defines,
    ]


@functools.cache
def _sources() -> dict[bytes, bytes]:
    files = sorted((resources.files(__package__) / "kernels").iterdir(), key=lambda file: file.name)
    return {file.name.encode(): file.read_bytes() for file in files if file.name.endswith((".cu", ".cuh"))}


def _read(program: Any, get_size: Any, get_content: Any) -> bytes:
    (size,) = _succeeded(get_size(program))
    content = bytearray(size)
    _succeeded(get_content(program, content))
    return bytes(content)


def _succeeded(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]
