"""Compiles the package's .c files with the system's compiler, and loads them."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import torch

from ...runtime import cache
from ..common.interface import Declined
from .variants import Variant

# These flags come after any in CC, and so override them. Quantizing gives the reference's bytes only if every
# rounding happens where the source has it.
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fno-fast-math",
    "-fno-unsafe-math-optimizations",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=default",
    "-fPIC",
    "-shared",
)
_COMPILERS = ("cc", "gcc", "clang")
_TIMEOUT_SECONDS = 300

# This holds each loaded library, or the reason why it could not be built. It has no lock, because a forked
# child could find the lock held. So threads that miss at the same time each compile.
_libraries: dict[tuple[str, Variant], ctypes.CDLL | str] = {}
_unbuildable: set[tuple[str, Variant]] = set()  # `can_build` has failed on these.


class _Failure(Exception):
    pass


def library(name: str, variant: Variant) -> ctypes.CDLL:
    """Returns the library of `kernels/<name>.c`, or raises Declined. The first failure also warns."""
    if (name, variant) not in _libraries:
        try:
            _libraries[name, variant] = _load(_image(name, variant))
        except (_Failure, OSError) as failure:
            is_first = not any(isinstance(other, str) for other in list(_libraries.values()))
            _libraries[name, variant] = str(failure).splitlines()[0].rstrip(":")
            if is_first:
                warnings.warn(
                    "fp4kit cannot build its CPU kernels, so its much slower PyTorch reference runs. "
                    f"They need GCC or Clang, on the PATH or named by CC. The cause: {failure}",
                    RuntimeWarning,
                    stacklevel=1,
                )
    found = _libraries[name, variant]
    if isinstance(found, str):
        raise Declined(found)
    return found


def can_build(name: str, variant: Variant) -> bool:
    """Tries a library that other kernels can stand in for. It does not warn, as old compilers fail here."""
    if (name, variant) not in _libraries and (name, variant) not in _unbuildable:
        try:
            _libraries[name, variant] = _load(_image(name, variant))
        except (_Failure, OSError):
            _unbuildable.add((name, variant))
    return isinstance(_libraries.get((name, variant)), ctypes.CDLL)


def build(name: str, variant: Variant, compiler: Sequence[str]) -> bytes:
    """Compiles `kernels/<name>.c`, and returns the bytes of the shared library."""
    with tempfile.TemporaryDirectory(prefix="fp4kit-") as folder:
        write_sources(Path(folder))
        output = Path(folder, f"{name}.so")
        source = output.with_suffix(".c")
        command = [*compiler, *_FLAGS, *variant.flags, str(source), "-o", str(output), "-lm"]
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise _Failure(f"{compiler[0]} took over {_TIMEOUT_SECONDS} s on {name}.c") from None
        if done.returncode or not output.exists():
            raise _Failure(f"{compiler[0]} could not compile {name}.c:\n{done.stderr[:2000]}")
        return output.read_bytes()


def write_sources(folder: Path) -> None:
    """Copies the sources to where a compiler can read them, since the package may be in a zip file."""
    for name, content in _sources().items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def _image(name: str, variant: Variant) -> bytes:
    # The key leaves out the compiler's version, so that a filled cache serves a machine without a compiler.
    system = sys.platform, platform.machine(), platform.libc_ver()
    given = os.environ.get("CC", "")
    # With a flag like -march=native, the code depends on this very CPU.
    features = sorted(torch.cpu.get_capabilities().items()) if "native" in given else None
    inputs = repr((system, given, features, _FLAGS, variant.flags, _sources()))
    return cache.load_or_build(f"{name}-{variant.name}", inputs, lambda: build(name, variant, _compiler()))


def _compiler() -> list[str]:
    given = os.environ.get("CC", "")
    try:
        command = shlex.split(given)
    except ValueError as error:
        raise _Failure(f"CC={given} is no command ({error})") from None
    if command and not shutil.which(command[0]):
        raise _Failure(f"CC names {command[0]}, which is no program")
    command = command or [name for name in _COMPILERS if shutil.which(name)][:1]
    if not command:
        raise _Failure(f"none of {', '.join(_COMPILERS)} is on the PATH")
    return command


def _load(image: bytes) -> ctypes.CDLL:
    """Loads a private copy, so that nothing that happens to the cache can affect running code."""
    with tempfile.TemporaryDirectory(prefix="fp4kit-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "kernels.so")
        path.write_bytes(image)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise _Failure(
                f"they cannot be loaded; if its folder forbids programs, set TMPDIR: {error}"
            ) from None


@functools.cache
def _sources() -> dict[str, bytes]:
    """Returns the contents of the C files, by their paths within kernels/."""
    kernels = resources.files(__package__) / "kernels"
    files = {file.name: file for file in kernels.iterdir()}
    files |= {f"isa/{file.name}": file for file in (kernels / "isa").iterdir()}
    return {name: files[name].read_bytes() for name in sorted(files) if name.endswith((".c", ".h"))}
