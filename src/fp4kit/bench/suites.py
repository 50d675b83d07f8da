"""The suites of cases: their names, their titles, and which options apply to each."""

from enum import StrEnum


class Suite(StrEnum):
    GEMV = "gemv"
    GEMM = "gemm"
    DUAL_GEMM = "dual-gemm"
    GROUP_GEMM = "group-gemm"
    MXFP4 = "mxfp4"
    LLAMA = "llama"
    LLAMA_MXFP4 = "llama-mxfp4"
    LLAMA_FP8 = "llama-fp8"
    LLAMA_MXFP4_FP8 = "llama-mxfp4-fp8"
    LLAMA_W4A4 = "llama-w4a4"
    LLAMA_W4A4_FP8 = "llama-w4a4-fp8"
    QUANTIZE = "quantize"
    MOE = "moe"
    MOE_FP8 = "moe-fp8"
    SWEEP = "sweep"
    ODD_K = "odd-k"
    FLOAT32 = "float32"
    OFFLINE = "offline"
    CPU = "cpu"
    CPU_QUANTIZE = "cpu-quantize"


class ActivationDtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Routing(StrEnum):
    """How the tokens of an MoE layer are spread over its experts."""

    EVEN = "even"
    SKEWED = "skewed"


TITLES = {
    Suite.GEMV: "gpumode.nvfp4_gemv",
    Suite.GEMM: "gpumode.nvfp4_gemm",
    Suite.DUAL_GEMM: "gpumode.nvfp4_dual_gemm",
    Suite.GROUP_GEMM: "gpumode.nvfp4_group_gemm, M summed over G groups; baselines make a call for each",
    Suite.MXFP4: "gpumode.mxfp4_mm, quantizing its activations",
    Suite.LLAMA: "linear on Llama-8B layers, NVFP4 weights, {token_type} activations",
    Suite.LLAMA_MXFP4: "linear on Llama-8B layers, MXFP4 weights, {token_type} activations",
    Suite.LLAMA_FP8: "linear on Llama-8B layers, NVFP4 weights, FP8 activations from {token_type}",
    Suite.LLAMA_MXFP4_FP8: "linear on Llama-8B layers, MXFP4 weights, FP8 activations from {token_type}",
    Suite.LLAMA_W4A4: "linear on Llama-8B layers, MXFP4 weights, MXFP4 activations",
    Suite.LLAMA_W4A4_FP8: "linear with allow_fp8=True on Llama-8B layers, MXFP4 weights, MXFP4 activations",
    Suite.QUANTIZE: "bf16 input, global scale given",
    Suite.MOE: "an MoE layer, {token_type} activations; the dense baseline is torch's grouped GEMM",
    Suite.MOE_FP8: "an MoE layer, FP8 activations from {token_type}",
    Suite.SWEEP: "linear on layers of other models, {token_type} activations",
    Suite.ODD_K: "linear on a SigLIP layer, whose K is an odd number of NVFP4 blocks",
    Suite.FLOAT32: "linear on Llama-8B's attention output layer, NVFP4 weights, float32 activations",
    Suite.OFFLINE: 'the rule "mse", and forward with backward passes; eager calls, by the wall clock',
    Suite.CPU: "linear on Llama-8B's attention output layer, {token_type} activations",
    Suite.CPU_QUANTIZE: "bf16 input, global scale given",
}
LLAMA_FORMATS = {Suite.LLAMA: "nvfp4", Suite.LLAMA_MXFP4: "mxfp4"}
LLAMA_FP8_FORMATS = {Suite.LLAMA_FP8: "nvfp4", Suite.LLAMA_MXFP4_FP8: "mxfp4"}
FP8_SUITES = (*LLAMA_FP8_FORMATS, Suite.MOE_FP8)  # These pass `activations="fp8"`.
MOE_SUITES = (Suite.MOE, Suite.MOE_FP8)
CPU_SUITES = [Suite.CPU, Suite.CPU_QUANTIZE]
WITHOUT_HUMMING = (Suite.ODD_K, Suite.FLOAT32, Suite.OFFLINE)
DEFAULT_SUITES: list[Suite] = [
    suite for suite in Suite if suite not in (Suite.MOE_FP8, Suite.SWEEP, *WITHOUT_HUMMING, *CPU_SUITES)
]
QUANTIZE_SUITES = (Suite.QUANTIZE, Suite.CPU_QUANTIZE)
DTYPE_SUITES = (*LLAMA_FORMATS, *LLAMA_FP8_FORMATS, *MOE_SUITES, Suite.SWEEP, Suite.CPU)
BY_LAYER_SUITES = (*MOE_SUITES, Suite.SWEEP)
# These suites time models' layers, by default at these values of M.
LAYER_TOKENS = {
    Suite.LLAMA: (1, 16, 64, 256, 4096),
    Suite.LLAMA_MXFP4: (1, 16, 64, 256, 4096),
    Suite.LLAMA_FP8: (256, 1024, 4096),
    Suite.LLAMA_MXFP4_FP8: (256, 1024, 4096),
    Suite.LLAMA_W4A4: (4096,),
    Suite.LLAMA_W4A4_FP8: (4096,),
    Suite.MOE: (1, 4, 16, 64, 256, 2048, 8192),
    Suite.MOE_FP8: (256, 2048, 8192),
    Suite.SWEEP: (1, 3, 8, 13, 24, 33, 57, 100, 129, 200, 384, 777, 2049, 8192),
    Suite.ODD_K: (1, 16, 512),
    Suite.FLOAT32: (1, 16, 512),
    Suite.CPU: (1, 16, 512),
}
MAX_TOKENS = 16384
