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
    gemv_tokens: int  # the most; mirrored in kernels/gemv.h
    panel_tokens: int  # from here on, BLAS is as fast as gemm; measured on Zen 4, and guessed for Arm
    flags: tuple[str, ...] = ()


_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
AVX512 = Variant(
    "avx512", 6, 256, ("-DAVX512", *_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
)
AVX2 = Variant("avx2", 4, 96, ("-DAVX2", *_AVX2_FLAGS))
NEON = Variant("neon", 6, 64, ("-DNEON",))
PORTABLE = Variant("portable", 4, 8)


def available() -> tuple[Variant, ...]:
    """The fastest first. torch's own finding is used, so ATEN_CPU_CAPABILITY lowers both."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON, PORTABLE
    vectors = {"AVX512": (AVX512, AVX2), "AVX2": (AVX2,)}.get(torch.backends.cpu.get_cpu_capability(), ())
    return *vectors, PORTABLE


@functools.cache
def chosen() -> Variant:
    variant = available()[0]
    if variant is AVX512 and torch.backends.mkl.is_available() and _is_amd():
        return replace(variant, panel_tokens=sys.maxsize)  # there MKL is slower than gemm at any size
    return variant


def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def is_proven() -> bool:
    """Whether we have run the kernels on real CPUs of this family. Others test them on first use."""
    return platform.machine() == "x86_64"


def self_test(
    kernel: str, sizes: Sizes, plan: Callable[[Any], Plan[Any, Any]], mode: Hashable = None
) -> SelfTest | None:
    return None if is_proven() else SelfTest(f"cpu {kernel}", sizes, plan, mode)
