"""The instruction sets that the kernels are built for, and which of them this CPU has."""

import functools
import platform
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.plans import Plan, SelfTest, Sizes


@dataclass(frozen=True)
class Variant:
    name: str
    gemv_max_m: int  # It must equal GEMV_MAX_M in kernels/gemv.h.
    panel_min_m: int  # From this M on, BLAS is as fast as gemm. It is measured on Zen 4, and guessed for Arm.
    flags: tuple[str, ...] = ()


_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
AVX512 = Variant("avx512", gemv_max_m=6, panel_min_m=256, flags=("-DAVX512", *_AVX512_FLAGS))
AVX2 = Variant("avx2", gemv_max_m=4, panel_min_m=96, flags=("-DAVX2", *_AVX2_FLAGS))
NEON = Variant("neon", gemv_max_m=6, panel_min_m=64, flags=("-DNEON",))
PORTABLE = Variant("portable", gemv_max_m=4, panel_min_m=8)


def available() -> tuple[Variant, ...]:
    """Returns this CPU's variants, fastest first. It asks torch, so ATEN_CPU_CAPABILITY applies here too."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON, PORTABLE
    vectors = {"AVX512": (AVX512, AVX2), "AVX2": (AVX2,)}.get(torch.backends.cpu.get_cpu_capability(), ())
    return *vectors, PORTABLE


@functools.cache
def chosen() -> Variant:
    variant = available()[0]
    if variant is AVX512 and torch.backends.mkl.is_available() and _is_amd():
        return replace(variant, panel_min_m=sys.maxsize)  # There, MKL is slower than gemm at any size.
    return variant


def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def is_proven() -> bool:
    """Whether the project has run the kernels on real CPUs of this family. Others get a self-test."""
    return platform.machine() == "x86_64"


def self_test(
    kernel: str, sizes: Sizes, plan: Callable[[Any], Plan[Any, Any]], mode: Hashable = None
) -> SelfTest | None:
    return None if is_proven() else SelfTest(f"cpu {kernel}", sizes, plan, mode)
