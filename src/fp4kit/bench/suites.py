"""The shapes that are timed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

import torch

from ..problems import Product, Quantization
from ..tensor import FP4Tensor
from . import experts, models, tasks, workloads
from .operands import Operands
from .workloads import Weights, Workload


class Suite(StrEnum):
    GEMV = "gemv"
    GEMM = "gemm"
    DUAL_GEMM = "dual-gemm"
    GROUP_GEMM = "group-gemm"
    MXFP4 = "mxfp4"
    LLAMA = "llama"
    LLAMA_MXFP4 = "llama-mxfp4"
    LLAMA_W4A4 = "llama-w4a4"
    QUANTIZE = "quantize"
    MOE = "moe"
    SWEEP = "sweep"
    MODEL = "model"  # it has no cases; see whole_model
    CPU = "cpu"
    CPU_QUANTIZE = "cpu-quantize"


class TokenDtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


TITLES = {
    Suite.GEMV: "gpumode.nvfp4_gemv",
    Suite.GEMM: "gpumode.nvfp4_gemm",
    Suite.DUAL_GEMM: "gpumode.nvfp4_dual_gemm",
    Suite.GROUP_GEMM: "gpumode.nvfp4_group_gemm, M summed over G groups; the rivals make a call for each",
    Suite.MXFP4: "gpumode.mxfp4_mm, quantizing its tokens",
    Suite.LLAMA: "linear on Llama-8B layers, NVFP4 weights, {token_type} tokens",
    Suite.LLAMA_MXFP4: "linear on Llama-8B layers, MXFP4 weights, {token_type} tokens",
    Suite.LLAMA_W4A4: "linear on Llama-8B layers, MXFP4 weights, MXFP4 tokens",
    Suite.QUANTIZE: "bf16 input, global scale given",
    Suite.MOE: "a layer of experts, {token_type} tokens; the dense rival is torch's grouped matmul",
    Suite.SWEEP: "linear on layers of other models, {token_type} tokens",
    Suite.CPU: "linear, {token_type} tokens",
    Suite.CPU_QUANTIZE: "bf16 input, global scale given",
}
LLAMA_FORMATS = {Suite.LLAMA: "nvfp4", Suite.LLAMA_MXFP4: "mxfp4"}
CPU_SUITES = [Suite.CPU, Suite.CPU_QUANTIZE]
DEFAULT_SUITES: list[Suite] = [
    suite for suite in Suite if suite not in (Suite.SWEEP, Suite.MODEL, *CPU_SUITES)
]
QUANTIZE_SUITES = (Suite.QUANTIZE, Suite.CPU_QUANTIZE)
DTYPE_SUITES = (Suite.LLAMA, Suite.LLAMA_MXFP4, Suite.MOE, Suite.SWEEP, Suite.CPU)
BY_LAYER_SUITES = (Suite.MOE, Suite.SWEEP)
# The suites of models' layers, each with its own values of M.
LAYER_TOKENS = {
    Suite.LLAMA: (1, 16, 64, 256, 4096),
    Suite.LLAMA_MXFP4: (1, 16, 64, 256, 4096),
    Suite.LLAMA_W4A4: (4096,),
    Suite.MOE: (1, 16, 256, 4096),
    Suite.SWEEP: (1, 3, 8, 13, 24, 33, 57, 100, 129, 200, 384, 777, 2049, 8192),
    Suite.CPU: (1, 16, 512),
}
MAX_TOKENS = 16384
SHRINK_FACTOR = 16
_CPU_SIZE = 4096

# M, N, K and, for the GEMV, the batch.
_TASK_SHAPES: dict[Suite, list[tuple[int, int, int] | tuple[int, int, int, int]]] = {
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
# Each group's M, then N and K.
_GROUP_SHAPES = [
    ((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    ((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    ((192, 320), 3072, 4096),
    ((128, 384), 4096, 1536),
]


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
            if self.suite is Suite.LLAMA_W4A4
            else operands.gaussian(*shape, dtype=getattr(torch, self.token_type))
        )
        if self.suite is Suite.MOE:
            return experts.workload(operands, self.expert_layer, x, weights)
        assert isinstance(weights[0], FP4Tensor)
        return workloads.product(Product(x, weights[0]))

    def workload(self, operands: Operands) -> Workload:
        m, n, k = self.m, self.n, self.k
        match self.suite:
            case Suite.MODEL:
                raise AssertionError("it has no cases")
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
            case Suite.LLAMA | Suite.LLAMA_MXFP4 | Suite.LLAMA_W4A4 | Suite.SWEEP | Suite.CPU:
                return self.layer_workload(operands, (operands.quantized(self.format, n, k),))
            case Suite.QUANTIZE | Suite.CPU_QUANTIZE:
                # About what a Gaussian's largest value gives.
                global_scale = (
                    torch.full((), 0.002, device=operands.device) if self.format == "nvfp4" else None
                )
                problem = Quantization(operands.gaussian(n, k), self.format, global_scale=global_scale)
                return workloads.quantization(problem)


def cases(
    suites: Iterable[Suite], tokens: Collection[int] = (), dtype: TokenDtype = TokenDtype.BFLOAT16
) -> list[Case]:
    """`tokens` replace the values of M for models' layers. The cases of one layer follow one another."""
    return [case for suite in dict.fromkeys(suites) for case in _cases(suite, sorted(set(tokens)), dtype)]


def _cases(suite: Suite, tokens: list[int], dtype: TokenDtype) -> list[Case]:
    if suite is Suite.MODEL:
        return []
    if suite in CPU_SUITES:
        most, token_type = torch.get_num_threads(), dtype.value if suite is Suite.CPU else "bfloat16"
        return [
            Case(suite, format, m, _CPU_SIZE, _CPU_SIZE, token_type=token_type, threads=threads)
            for format in ("nvfp4", "mxfp4")
            for m in ((tokens or LAYER_TOKENS[suite]) if suite is Suite.CPU else (0,))
            for threads in sorted({1, min(2, most), most})
        ]
    if suite is Suite.QUANTIZE:
        return [Case(suite, format, 0, 8192, 8192) for format in ("nvfp4", "mxfp4")]
    if suite is Suite.GROUP_GEMM:
        return [
            Case(suite, "nvfp4", sum(ms), n, k, token_type="nvfp4", groups=ms) for ms, n, k in _GROUP_SHAPES
        ]
    if suite is Suite.MOE:
        return [
            Case(suite, layer.format, m, layer.inner, layer.hidden, token_type=dtype.value, layer=name)
            for name, layer in models.MOE.items()
            for m in tokens or LAYER_TOKENS[suite]
        ]
    if suite in _TASK_SHAPES:
        format, token_type = ("mxfp4", "bfloat16") if suite is Suite.MXFP4 else ("nvfp4", "nvfp4")
        return [replace(Case(suite, format, *shape), token_type=token_type) for shape in _TASK_SHAPES[suite]]
    layers = (
        models.SWEEP
        if suite is Suite.SWEEP
        else dict.fromkeys(models.LLAMA_8B, (LLAMA_FORMATS.get(suite, "mxfp4"),))
    )
    token_type = dtype.value if suite in DTYPE_SUITES else "mxfp4"
    return [
        Case(suite, format, m, layer.n, layer.k, token_type=token_type, layer=layer.name)
        for layer, formats in layers.items()
        for format in formats
        for m in tokens or LAYER_TOKENS[suite]
    ]
