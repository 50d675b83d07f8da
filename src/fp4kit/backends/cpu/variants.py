"""The instruction sets that the kernels are built for, and which of them this CPU has."""

import ctypes
import functools
import platform
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.plans import Plan, SelfTest, Sizes


@dataclass(frozen=True)
class Bf16Unit:
    """Instructions that multiply bfloat16. Only kernels/bf16_gemm.c is built with their flags."""

    name: str
    min_m: int  # From this M on, bf16_gemm is faster than the float32 kernels.
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Variant:
    name: str
    gemv_max_m: int  # It must equal GEMV_MAX_M in kernels/gemv.h.
    panel_min_m: int  # From this M on, BLAS is as fast as gemm. It is measured on Zen 4, and guessed for Arm.
    flags: tuple[str, ...] = ()
    bf16_unit: Bf16Unit | None = None

    def using(self, unit: Bf16Unit) -> "Variant":
        return replace(self, name=unit.name, flags=(*self.flags, *unit.flags))


_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
AVX512 = Variant("avx512", gemv_max_m=6, panel_min_m=256, flags=("-DAVX512", *_AVX512_FLAGS))
AVX2 = Variant("avx2", gemv_max_m=4, panel_min_m=96, flags=("-DAVX2", *_AVX2_FLAGS))
NEON = Variant("neon", gemv_max_m=6, panel_min_m=64, flags=("-DNEON",))
PORTABLE = Variant("portable", gemv_max_m=4, panel_min_m=8)

# The units overtake the float32 kernels at these values of M, on Emerald Rapids and on Zen 5.
_AMX_UNIT = Bf16Unit("amx", min_m=4, flags=("-DAMX", "-mamx-tile", "-mamx-bf16"))
_AVX512_BF16_UNIT = Bf16Unit("avx512_bf16", min_m=10, flags=("-mavx512bf16",))
AMX = replace(AVX512, name="amx", bf16_unit=_AMX_UNIT)
AVX512_BF16 = replace(AVX512, name="avx512_bf16", bf16_unit=_AVX512_BF16_UNIT)

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def available() -> tuple[Variant, ...]:
    """Returns this CPU's variants, newest first. It asks torch, so ATEN_CPU_CAPABILITY applies here too."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON, PORTABLE
    vectors = {"AVX512": (AVX512, AVX2), "AVX2": (AVX2,)}.get(torch.backends.cpu.get_cpu_capability(), ())
    features = torch.cpu.get_capabilities()
    if AVX512 in vectors and features.get("avx512_bf16"):
        vectors = AVX512_BF16, *vectors
        if features.get("amx_tile") and features.get("amx_bf16") and _request_amx():
            vectors = AMX, *vectors
    return *vectors, PORTABLE


def _request_amx() -> bool:
    """Linux kills a process that uses AMX without asking. The permission covers all threads, and forks."""
    if sys.platform != "linux":
        return False
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


@functools.cache
def chosen() -> Variant:
    variant = available()[0]
    if variant is AVX512_BF16 and not _is_amd():
        return AVX512  # On Emerald Rapids, vdpbf16ps is slower than multiplying in float32.
    if variant in (AVX512, AVX512_BF16) and torch.backends.mkl.is_available() and _is_amd():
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
