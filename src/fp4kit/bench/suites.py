"""The shapes that are timed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

import torch

from ..problems import Product, Quantization
from . import tasks, workloads
from .operands import Operands
from .workloads import Workload


class Suite(StrEnum):
    GEMV = "gemv"
    GEMM = "gemm"
    DUAL_GEMM = "dual-gemm"
    MXFP4 = "mxfp4"
    LLAMA = "llama"
    LLAMA_MXFP4 = "llama-mxfp4"
    QUANTIZE = "quantize"


TITLES = {
    Suite.GEMV: "gpumode.nvfp4_gemv",
    Suite.GEMM: "gpumode.nvfp4_gemm",
    Suite.DUAL_GEMM: "gpumode.nvfp4_dual_gemm",
    Suite.MXFP4: "gpumode.mxfp4_mm, quantizing its tokens",
    Suite.LLAMA: "linear on Llama-8B layers, NVFP4 weights, bf16 tokens",
    Suite.LLAMA_MXFP4: "linear on Llama-8B layers, MXFP4 weights, bf16 tokens",
    Suite.QUANTIZE: "bf16 input, global scale given",
}
LLAMA_FORMATS = {Suite.LLAMA: "nvfp4", Suite.LLAMA_MXFP4: "mxfp4"}
LLAMA_TOKENS = (1, 16, 64, 256, 4096)
SHRINK_FACTOR = 16

_LLAMA_LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
# M, N, K and, for the GEMV, the batch.
_TASK_SHAPES: dict[Suite, list[tuple[int, ...]]] = {
    Suite.GEMV: [(1, 7168, 16384, 1), (1, 4096, 7168, 8), (1, 7168, 2048, 4)],
    Suite.GEMM: [(128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)],
    Suite.DUAL_GEMM: [(256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168)],
    Suite.MXFP4: [
        (4, 2880, 512),
        (16, 2112, 7168),
        (32, 4096, 512),
        (32, 2880, 512),
        (64, 7168, 2048),
        (256, 3072, 1536),
    ],
}


@dataclass(frozen=True)
class Case:
    """`batch` times m tokens against [n, k] weights. The quantizer's input is [n, k], and m is 0."""

    suite: Suite
    format: str
    m: int
    n: int
    k: int
    batch: int = 1

    def __str__(self) -> str:
        if self.suite is Suite.QUANTIZE:
            return f"{self.n}x{self.k} {self.format}"
        return f"{self.m}x{self.n}x{self.k}" + (f" L={self.batch}" if self.batch > 1 else "")

    @property
    def weight_rows(self) -> int:
        """Over the whole batch, and over both matrices of a dual GEMM."""
        return self.batch * self.n * (2 if self.suite is Suite.DUAL_GEMM else 1)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.weight_rows * self.k

    def shrunk(self) -> "Case":
        n, k = (max(64, size // SHRINK_FACTOR // 64 * 64) for size in (self.n, self.k))
        return replace(self, n=n, k=k)

    def workload(self, device: torch.device) -> Workload:
        operands, m, n, k = Operands(device), self.m, self.n, self.k
        match self.suite:
            case Suite.GEMV:
                return tasks.nvfp4_gemv(operands, m, n, k, self.batch)
            case Suite.GEMM:
                return tasks.nvfp4_gemm(operands, m, n, k, self.batch)
            case Suite.DUAL_GEMM:
                return tasks.nvfp4_dual_gemm(operands, m, n, k, self.batch)
            case Suite.MXFP4:
                return tasks.mxfp4_mm(operands, m, n, k)
            case Suite.LLAMA | Suite.LLAMA_MXFP4:
                w = operands.quantized(self.format, n, k)
                return workloads.product(Product(operands.gaussian(m, k), w))
            case Suite.QUANTIZE:
                # About what a Gaussian's largest value gives.
                global_scale = torch.full((), 0.002, device=device) if self.format == "nvfp4" else None
                problem = Quantization(operands.gaussian(n, k), self.format, global_scale=global_scale)
                return workloads.quantization(problem)


def cases(suites: Iterable[Suite], tokens: Collection[int] = LLAMA_TOKENS) -> list[Case]:
    """`tokens` are the values of M in the Llama suites."""
    return [case for suite in dict.fromkeys(suites) for case in _cases(suite, sorted(set(tokens)))]


def _cases(suite: Suite, tokens: list[int]) -> list[Case]:
    if suite is Suite.QUANTIZE:
        return [Case(suite, format, 0, 8192, 8192) for format in ("nvfp4", "mxfp4")]
    if suite in LLAMA_FORMATS:
        return [Case(suite, LLAMA_FORMATS[suite], m, n, k) for m in tokens for n, k in _LLAMA_LAYERS]
    return [
        Case(suite, "mxfp4" if suite is Suite.MXFP4 else "nvfp4", *shape) for shape in _TASK_SHAPES[suite]
    ]
