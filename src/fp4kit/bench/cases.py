"""The cases that each suite times, and the workload that a case stands for."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import torch

from ..core.formats import FORMATS
from ..core.problems import Linear, Projection, Prologue, Quantization
from ..core.tensor import FP4Tensor
from . import gpumode_tasks, model_layers, moe, workloads
from .operands import Operands
from .suites import (
    CPU_SUITES,
    DTYPE_SUITES,
    FP8_SUITES,
    LAYER_TOKENS,
    LLAMA_FORMATS,
    LLAMA_FP8_FORMATS,
    MOE_SUITES,
    QUANTIZE_SUITES,
    Routing,
    Suite,
)
from .workloads import Weights, Workload

SHRINK_FACTOR = 16
_CPU_SIZE = 4096
_TRAINED_MOE = "Qwen3-30B-A3B"

# These are the shapes of the GPU MODE tasks: M, N, K and, for the GEMV, the batch size.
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
# A shape of the grouped task has an M for each group, then N and K.
_GROUP_SHAPES = [
    ((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    ((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    ((192, 320), 3072, 4096),
    ((128, 384), 4096, 1536),
]


@dataclass(frozen=True)
class Case:
    """A case multiplies [m, k] activations by [n, k] weights, `batch` times. Its fields are JSON keys.

    A quantizer's input is [n, k], and m is 0. In an MoE layer, n is the inner size and k the hidden size.
    """

    suite: Suite
    format: str
    m: int
    n: int
    k: int
    batch: int = 1
    token_type: str = "bfloat16"  # the dtype or the format of the activations
    layer: str = ""  # the layer's name, if the shape is a model's
    threads: int = 0  # the number of CPU threads; 0 leaves torch's setting
    groups: tuple[int, ...] = ()  # the M of each group of a grouped GEMM; they add up to m
    routing: Routing = Routing.EVEN  # This matters only in an MoE layer.

    def __str__(self) -> str:
        if self.suite is Suite.OFFLINE:
            op = "moe" if self.is_moe else "linear"
            return f"{op} {self.m}x{self.n}x{self.k}" if self.m else f"mse {self.n}x{self.k} {self.format}"
        if self.suite in QUANTIZE_SUITES:
            return f"{self.n}x{self.k} {self.format}"
        shape = f"{self.m}x{self.n}x{self.k}"
        if self.groups:
            return f"{shape} G={len(self.groups)}"
        if self.suite is Suite.CPU:
            return f"{shape} {self.format}"
        return f"{shape} L={self.batch}" if self.batch > 1 else shape

    @property
    def is_moe(self) -> bool:
        return self.layer in model_layers.MOE

    @property
    def variant(self) -> str:
        """What tells the case from others of the same layer and shape."""
        return f"{self.format}, {self.routing}" if self.is_moe else self.format

    @property
    def weight_rows(self) -> int:
        """How many rows of weights a token meets, over a whole batch, a dual GEMM or all its experts."""
        if self.is_moe:
            return 3 * self.moe_layer.top_k * self.n  # Gate, up and down have the same number of weights.
        return self.batch * self.n * (2 if self.suite is Suite.DUAL_GEMM else 1)

    @property
    def moe_layer(self) -> model_layers.MoELayer:
        return model_layers.MOE[self.layer]._replace(inner=self.n, hidden=self.k)

    @property
    def prologue(self) -> Prologue:
        return Prologue(
            allow_fp8=self.suite is Suite.LLAMA_W4A4_FP8, fp8_activations=self.suite in FP8_SUITES
        )

    @property
    def allows_fp8(self) -> bool:
        """Whether the case may run on FP8 tensor cores, whose rate then sets its floor."""
        return self.prologue.allow_fp8 or self.prologue.fp8_activations

    def shrunk(self) -> "Case":
        """The same case at a size that a device without GPU kernels can time."""
        n, k = (max(64, size // SHRINK_FACTOR // 64 * 64) for size in (self.n, self.k))
        return replace(self, n=n, k=k)

    def shares_weights_with(self, other: "Case") -> bool:
        return self.suite in LAYER_TOKENS and other == replace(
            self, m=other.m, threads=other.threads, routing=other.routing
        )

    def workload(self, operands: Operands, weights: Weights = ()) -> Workload:
        """A model's layer can reuse the `weights` of an earlier case."""
        m, n, k = self.m, self.n, self.k
        match self.suite:
            case Suite.GEMV:
                return gpumode_tasks.nvfp4_gemv(operands, m, n, k, self.batch)
            case Suite.GEMM:
                return gpumode_tasks.nvfp4_gemm(operands, m, n, k)
            case Suite.DUAL_GEMM:
                return gpumode_tasks.nvfp4_dual_gemm(operands, m, n, k)
            case Suite.GROUP_GEMM:
                return gpumode_tasks.nvfp4_group_gemm(operands, [(rows, n, k) for rows in self.groups])
            case Suite.MXFP4:
                return gpumode_tasks.mxfp4_mm(operands, m, n, k)
            case Suite.QUANTIZE | Suite.CPU_QUANTIZE:
                # The largest of these Gaussians would give about this global scale.
                scale = torch.full((), 0.002, device=operands.device) if self.format == "nvfp4" else None
                return workloads.of(Quantization(operands.gaussian(n, k), self.format, global_scale=scale))
            case Suite.OFFLINE if not m:
                return workloads.of(Quantization(operands.gaussian(n, k), self.format, "mse"))
        # With the weights' seed, the activations would equal the weights' first rows.
        inputs = type(operands)(operands.device, seed=1)
        x = inputs.activations(self.token_type, m, k)
        if self.is_moe:
            weights = weights or moe.weights(operands, self.moe_layer)
            return moe.workload(inputs, self.moe_layer, x, weights, self.routing, self.prologue)
        w = weights[0] if weights else operands.quantized(self.format, n, k)
        assert isinstance(w, FP4Tensor)
        return workloads.of(Linear(x, Projection(w), prologue=self.prologue))


def cases_of(suites: Iterable[Suite], tokens: Collection[int] = (), dtype: str = "bfloat16") -> list[Case]:
    """`tokens` replaces the values of M for models' layers. The cases of one layer follow one another."""
    return [case for suite in dict.fromkeys(suites) for case in _cases(suite, tokens, dtype)]


def _cases(suite: Suite, tokens: Collection[int], dtype: str) -> list[Case]:
    ms = sorted(set(tokens or LAYER_TOKENS[suite])) if suite in LAYER_TOKENS else [0]
    x_type = dtype if suite in DTYPE_SUITES else "bfloat16"
    if suite in CPU_SUITES:
        most = torch.get_num_threads()
        return [
            Case(suite, format, m, _CPU_SIZE, _CPU_SIZE, token_type=x_type, threads=threads)
            for format in FORMATS
            for m in ms
            for threads in sorted({1, min(2, most), most})
        ]
    if suite is Suite.QUANTIZE:
        return [Case(suite, format, 0, 8192, 8192) for format in FORMATS]
    if suite is Suite.OFFLINE:
        layer = model_layers.MOE[_TRAINED_MOE]
        return [
            *(Case(suite, format, 0, 8192, 8192) for format in FORMATS),
            Case(suite, "nvfp4", 256, 4096, 4096),
            Case(suite, "nvfp4", 2048, 14336, 4096),
            Case(suite, layer.format, 2048, layer.inner, layer.hidden, layer=_TRAINED_MOE),
        ]
    if suite is Suite.GROUP_GEMM:
        return [
            Case(suite, "nvfp4", sum(ms), n, k, token_type="nvfp4", groups=ms) for ms, n, k in _GROUP_SHAPES
        ]
    if suite in _TASK_SHAPES:
        format, x_type = ("mxfp4", "bfloat16") if suite is Suite.MXFP4 else ("nvfp4", "nvfp4")
        return [replace(Case(suite, format, *shape), token_type=x_type) for shape in _TASK_SHAPES[suite]]
    if suite in MOE_SUITES:
        layers = [(name, layer.inner, layer.hidden, layer.format) for name, layer in model_layers.MOE.items()]
    elif suite is Suite.ODD_K:
        layers = [(*model_layers.SIGLIP_FC2, "nvfp4")]
    elif suite is Suite.FLOAT32:
        layers, x_type = [(*model_layers.LLAMA_8B[1], "nvfp4")], "float32"
    elif suite is Suite.SWEEP:
        layers = model_layers.SWEEP
    else:
        formats = LLAMA_FORMATS | LLAMA_FP8_FORMATS
        layers = [(*layer, formats.get(suite, "mxfp4")) for layer in model_layers.LLAMA_8B]
        x_type = dtype if suite in formats else "mxfp4"
    return [
        Case(suite, format, m, n, k, token_type=x_type, layer=name, routing=routing)
        for name, n, k, format in layers
        for routing in (Routing if suite in MOE_SUITES else [Routing.EVEN])
        for m in ms
    ]
