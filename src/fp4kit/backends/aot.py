"""Compiles an architecture's kernels ahead of time, with no GPU, into the caches that calls read."""

import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from ..reference.verify import reason
from ..runtime.device import GpuFacts
from . import triton
from .cuda import catalog
from .cuda.jit import compiler as nvrtc
from .triton import compiler as triton_compiler

Kernel = nvrtc.Kernel | triton_compiler.Kernel

_MOST_WORKERS = 16  # Each worker imports torch, which takes time and memory.


@dataclass(frozen=True)
class Build:
    kernel: Kernel
    file_name: str = ""
    assembly: bytes = b""
    failure: str | None = None


def kernels(gpu: GpuFacts, every_variant: bool = True) -> list[Kernel]:
    """Without `every_variant`, the CUDA matmuls are only those for plain weights with aligned scales."""
    if obstacle := triton.portable_obstacle(gpu):
        raise ImportError(f"{obstacle}: pip install triton")
    found: list[Kernel] = [*triton.catalog(gpu)]
    if not gpu.is_amd:
        _require_nvrtc()
        found += catalog.kernels(gpu, every_variant)
    return list(dict.fromkeys(found))


def _require_nvrtc() -> None:
    """A CPU build of torch brings neither the library nor its bindings."""
    try:
        import_module("cuda.bindings.nvrtc").nvrtcVersion()
    except (ImportError, RuntimeError):
        raise ImportError("NVRTC is not installed: pip install cuda-bindings nvidia-cuda-nvrtc") from None


def build_all(kernels: Sequence[Kernel], gpu: GpuFacts) -> Iterator[Build]:
    """Compiles in several processes. Threads help less, since much of Triton's compiler holds the GIL."""
    workers = min(os.cpu_count() or 1, _MOST_WORKERS, len(kernels))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(partial(build, gpu=gpu), kernels)
    finally:
        pool.shutdown(cancel_futures=True)


def fill_caches(kernels: Iterable[Kernel], gpu: GpuFacts) -> None:
    """Compiles what the caches lack. It uses threads, as a server's worker may not start processes.

    Errors are dropped, because each comes again from the first call that needs the kernel.
    """
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for kernel in kernels:
            if isinstance(kernel, nvrtc.Kernel):
                pool.submit(nvrtc.image, kernel, gpu)
            else:
                pool.submit(triton_compiler.compile_kernel, kernel, gpu.real_architecture)


def build(kernel: Kernel, gpu: GpuFacts) -> Build:
    suffix = "amdgcn" if gpu.is_amd else "ptx"
    try:
        if isinstance(kernel, nvrtc.Kernel):
            compiled = nvrtc.compile_kernel(kernel, gpu)
            nvrtc.image(kernel, gpu, compiled)
            assembly = compiled.ptx
        else:
            assembly = triton_compiler.compile_kernel(kernel, gpu.real_architecture).asm[suffix].encode()
    except Exception as error:
        return Build(kernel, failure=reason(error))
    return Build(kernel, f"{label(kernel)}.{suffix}", assembly)


def label(kernel: Kernel) -> str:
    """A short name that is different for each kernel of an architecture."""
    return "-".join((language(kernel), kernel.name, *(value for _, value in kernel.parameters))).lower()


def language(kernel: Kernel) -> str:
    return "cuda" if isinstance(kernel, nvrtc.Kernel) else "triton"
