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

# They follow any in CC, and so undo them: quantizing needs every rounding where the source has it.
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

# Without a lock, which a forked child could find held. Threads that miss together each compile.
_libraries: dict[tuple[str, Variant], ctypes.CDLL | str] = {}  # or why there is none


class _Failure(Exception):
    pass


def library(name: str, variant: Variant) -> ctypes.CDLL:
    """That of `kernels/<name>.c`. Raises Declined if it cannot be had; the first such failure also warns."""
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


def build(name: str, variant: Variant, compiler: Sequence[str]) -> bytes:
    """A shared library."""
    with tempfile.TemporaryDirectory(prefix="fp4kit-") as folder:
        for file_name, content in _sources().items():
            Path(folder, file_name).write_bytes(content)
        output = Path(folder, f"{name}.so")
        command = [
            *compiler,
            *_FLAGS,
            *variant.flags,
            str(output.with_suffix(".c")),
            "-o",
            str(output),
            "-lm",
        ]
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


def _image(name: str, variant: Variant) -> bytes:
    # The compiler's version is left out, so that a filled cache serves a machine that has none.
    system = sys.platform, platform.machine(), platform.libc_ver()
    given = os.environ.get("CC", "")
    features = sorted(torch.cpu.get_capabilities().items()) if "native" in given else None  # -march=native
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
    """From a private copy, so nothing that happens to the cache can reach running code."""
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
    files = sorted((resources.files(__package__) / "kernels").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_bytes() for file in files if file.name.endswith((".c", ".h"))}
