"""One shape of a suite, and the workload that it stands for."""

from dataclasses import dataclass, replace

import torch

from ..core.formats import FORMATS
from ..core.problems import Linear, Projection, Prologue, Quantization
from ..core.tensor import FP4Tensor
from . import experts, models, tasks, workloads
from .operands import Operands
from .suites import LAYER_TOKENS, QUANTIZE_SUITES, Suite
from .workloads import Weights, Workload

SHRINK_FACTOR = 16


@dataclass(frozen=True)
class Case:
    """`batch` times m tokens against [n, k] weights. The quantizer's input is [n, k], and m is 0.

    In a layer of experts, n is the inner size and k the hidden one.
    """

    suite: Suite
    format: str
    m: int
    n: int
    k: int
    batch: int = 1
    token_type: str = "bfloat16"  # a dtype or a format
    layer: str = ""  # its name, if the weights are a model's
    threads: int = 0  # of the CPU; 0 leaves torch's setting
    groups: tuple[int, ...] = ()  # they share out m, and each has weights of its own

    def __str__(self) -> str:
        if self.suite in QUANTIZE_SUITES:
            return f"{self.n}x{self.k} {self.format}"
        if self.groups:
            return f"{self.m}x{self.n}x{self.k} G={len(self.groups)}"
        if self.suite is Suite.CPU:
            return f"{self.m}x{self.n}x{self.k} {self.format}"
        return f"{self.m}x{self.n}x{self.k}" + (f" L={self.batch}" if self.batch > 1 else "")

    @property
    def weight_rows(self) -> int:
        """That a token meets: over the whole batch, both matrices of a dual GEMM, or all of its experts."""
        if self.suite is Suite.MOE:
            return 3 * self.expert_layer.top_k * self.n  # down is as large as gate
        return self.batch * self.n * (2 if self.suite is Suite.DUAL_GEMM else 1)

    @property
    def expert_layer(self) -> models.ExpertLayer:
        return models.MOE[self.layer]._replace(inner=self.n, hidden=self.k)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.weight_rows * self.k

    @property
    def allows_fp8(self) -> bool:
        return self.suite is Suite.LLAMA_W4A4_FP8

    def shrunk(self) -> "Case":
        n, k = (max(64, size // SHRINK_FACTOR // 64 * 64) for size in (self.n, self.k))
        return replace(self, n=n, k=k)

    def shares_weights_with(self, other: "Case") -> bool:
        return self.suite in LAYER_TOKENS and replace(self, m=other.m, threads=other.threads) == other

    def layer_workload(self, operands: Operands, weights: Weights) -> Workload:
        # With the weights' seed, the tokens would be the weights' first rows.
        operands, shape = operands.reseeded(1), (self.m, self.k)
        x = (
            operands.quantized(self.token_type, *shape)
            if self.token_type in FORMATS
            else operands.gaussian(*shape, dtype=getattr(torch, self.token_type))
        )
        if self.suite is Suite.MOE:
            return experts.workload(operands, self.expert_layer, x, weights)
        assert isinstance(weights[0], FP4Tensor)
        return workloads.linear(
            Linear(x, Projection(weights[0]), prologue=Prologue(allow_fp8=self.allows_fp8))
        )

    def workload(self, operands: Operands) -> Workload:
        m, n, k = self.m, self.n, self.k
        match self.suite:
            case Suite.GEMV:
                return tasks.nvfp4_gemv(operands, m, n, k, self.batch)
            case Suite.GEMM:
                return tasks.nvfp4_gemm(operands, m, n, k, self.batch)
            case Suite.DUAL_GEMM:
                return tasks.nvfp4_dual_gemm(operands, m, n, k, self.batch)
            case Suite.GROUP_GEMM:
                return tasks.nvfp4_group_gemm(operands, [(own, n, k) for own in self.groups])
            case Suite.MOE:
                return self.layer_workload(operands, experts.weights(operands, self.expert_layer))
            case Suite.MXFP4:
                return tasks.mxfp4_mm(operands, m, n, k)
            case (
                Suite.LLAMA
                | Suite.LLAMA_MXFP4
                | Suite.LLAMA_W4A4
                | Suite.LLAMA_W4A4_FP8
                | Suite.SWEEP
                | Suite.CPU
            ):
                return self.layer_workload(operands, (operands.quantized(self.format, n, k),))
            case Suite.QUANTIZE | Suite.CPU_QUANTIZE:
                # About what a Gaussian's largest value gives.
                global_scale = (
                    torch.full((), 0.002, device=operands.device) if self.format == "nvfp4" else None
                )
                problem = Quantization(operands.gaussian(n, k), self.format, global_scale=global_scale)
                return workloads.quantization(problem)
