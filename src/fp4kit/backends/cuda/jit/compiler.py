"""Compiles the package's .cu files with NVRTC, which needs neither a toolkit nor a GPU."""

import functools
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from ....runtime import cache
from ....runtime.device import GpuFacts

_KERNELS = Path(__file__).parent.with_name("kernels")

# The driver can assemble PTX for any later chip, unless it uses one architecture's own instructions. From
# sm_100 on our kernels do, as they convert E2M1 in hardware.
_NEWEST_PORTABLE_PTX = 90


@dataclass(frozen=True)
class Kernel:
    """The function `fp4kit_<name>` of `kernels/*/<name>.cu`, with values for the parameters that it lists."""

    name: str
    parameters: tuple[tuple[str, str], ...] = ()

    @classmethod
    @functools.lru_cache(1024, typed=True)  # Every new plan names its kernels again.
    def of(cls, name: str, /, **parameters: int | Enum) -> "Kernel":
        spelled = (
            value.name if isinstance(value, Enum) else str(int(value)) for value in parameters.values()
        )
        return cls(name, tuple(zip(map(str.upper, parameters), spelled, strict=True)))

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(f'{name}={value}' for name, value in self.parameters)}>"


@dataclass(frozen=True)
class Compiled:
    ptx: bytes
    cubin: bytes  # This is empty if the driver must assemble the PTX.
    report: str  # what the assembler printed about registers and spills, and any warnings


def image(kernel: Kernel, gpu: GpuFacts, compiled: Compiled | None = None) -> bytes:
    """Returns what the driver loads, from the disk cache. A miss stores `compiled`, or else compiles now."""
    from cuda.bindings import nvrtc

    def build() -> bytes:
        result = compiled or compile_kernel(kernel, gpu)
        return result.cubin or result.ptx + b"\0"

    version = _succeeded(nvrtc.nvrtcVersion())
    if _is_virtual(gpu):
        _require_driver(version, gpu)
    inputs = repr((_options(kernel, gpu), version, _with_includes(_file_of(kernel))))
    return cache.load_or_build(kernel.name, inputs, build)


def compile_kernel(kernel: Kernel, gpu: GpuFacts) -> Compiled:
    from cuda.bindings import nvrtc

    sources = _sources()
    file_name = _file_of(kernel)
    options = [option.encode() for option in _options(kernel, gpu)]
    (program,) = _succeeded(
        nvrtc.nvrtcCreateProgram(sources[file_name], file_name, len(sources), [*sources.values()], [*sources])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC could not compile {kernel} ({status.name}):\n{log}")
        ptx = _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        cubin = b"" if _is_virtual(gpu) else _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(ptx, cubin, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def instruction_set(gpu: GpuFacts) -> int:
    """The compute capability whose instructions the kernels use, as 90 for sm_90.

    That is the chip's own, and in a rehearsal that of the older of the two chips. If NVRTC does not know it,
    it is an earlier one, whose PTX the driver assembles for the chip.
    """
    wanted = min(gpu.capability, int(gpu.real_architecture.removeprefix("sm_")))
    known = _known_capabilities()
    if wanted in known:
        return wanted
    earlier = [capability for capability in known if 80 <= capability <= min(wanted, _NEWEST_PORTABLE_PTX)]
    if not earlier:
        raise RuntimeError(
            f"the installed NVRTC cannot compile for {gpu.real_architecture}: install a build of torch whose "
            "version of CUDA supports this GPU"
        )
    return max(earlier)


@functools.cache
def _known_capabilities() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(_succeeded(nvrtc.nvrtcGetSupportedArchs())[0])


def _require_driver(nvrtc_version: tuple[int, ...], gpu: GpuFacts) -> None:
    """A driver loads a cubin from any NVRTC of its major version, but no PTX that is newer than itself."""
    from cuda.bindings import driver

    try:
        status, number = driver.cuDriverGetVersion()
    except RuntimeError:  # There is no driver, so the kernel is only being compiled into the cache.
        return
    driver_version = number // 1000, number % 1000 // 10
    if not status and driver_version < nvrtc_version:
        has, needs = (f"{major}.{minor}" for major, minor in (driver_version, nvrtc_version))
        raise RuntimeError(
            f"NVRTC {needs} builds this kernel for {gpu.real_architecture} as PTX, which a driver for "
            f"CUDA {has} cannot assemble: update the NVIDIA driver to one for CUDA {needs} or newer, or "
            f"install a build of torch for CUDA {has}"
        )


def _is_virtual(gpu: GpuFacts) -> bool:
    return f"sm_{instruction_set(gpu)}" != gpu.real_architecture


def _options(kernel: Kernel, gpu: GpuFacts) -> list[str]:
    number = instruction_set(gpu)
    architecture = f"compute_{number}" if _is_virtual(gpu) else f"sm_{number}" + "a" * (number >= 90)
    defines = [f"-D{name}={value}" for name, value in (("TARGET", gpu.capability), *kernel.parameters)]
    return [
        f"--gpu-architecture={architecture}",
        "--std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        *defines,
    ]


@functools.cache
def _sources() -> dict[bytes, bytes]:
    """Returns every source file by its path below `kernels/`, which is also how an #include names it."""
    files = sorted(file for file in _KERNELS.glob("*/*") if file.suffix in (".cu", ".cuh"))
    return {file.relative_to(_KERNELS).as_posix().encode(): file.read_bytes() for file in files}


def _with_includes(path: bytes) -> dict[bytes, bytes]:
    """Returns a file and all that it includes. Editing any other file leaves its kernels in the cache."""
    found, pending = {}, [path]
    while pending:
        if (path := pending.pop()) not in found:
            found[path] = _sources()[path]
            pending += re.findall(rb'#include "(.+?)"', found[path])
    return found


def _file_of(kernel: Kernel) -> bytes:
    (path,) = (path for path in _sources() if path.endswith(f"/{kernel.name}.cu".encode()))
    return path


def _read(program: Any, get_size: Any, get_content: Any) -> bytes:
    (size,) = _succeeded(get_size(program))
    content = bytearray(size)
    _succeeded(get_content(program, content))
    return bytes(content)


def _succeeded(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]
