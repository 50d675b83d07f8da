"""Layers of real models, sized by their configs. Projections of one input are fused, as in servers."""

from typing import NamedTuple


class ModelLayer(NamedTuple):
    name: str
    n: int
    k: int


class ExpertLayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    format: str
    gating: str = "swiglu"
    interleaved: bool = False  # the rows of gate and up, which otherwise follow one another
    biased: bool = False


LLAMA_8B = (
    ModelLayer("Llama-8B qkv", 6144, 4096),
    ModelLayer("Llama-8B o", 4096, 4096),
    ModelLayer("Llama-8B gate_up", 28672, 4096),
    ModelLayer("Llama-8B down", 4096, 14336),
)

# Each with its formats. Both for every layer would double the run, and show few cliffs that these miss.
SWEEP = {
    ModelLayer("Qwen2.5-7B up", 18944, 3584): ("nvfp4",),
    ModelLayer("Qwen2.5-7B down", 3584, 18944): ("mxfp4",),
    ModelLayer("Qwen3-32B down", 5120, 25600): ("nvfp4",),
    ModelLayer("gpt-oss qkv", (64 + 2 * 8) * 64, 2880): ("mxfp4",),
    ModelLayer("gpt-oss o", 2880, 64 * 64): ("mxfp4",),
    ModelLayer("Llama-70B qkv", (64 + 2 * 8) * 128, 8192): ("mxfp4",),
    ModelLayer("Llama-70B down", 8192, 28672): ("nvfp4",),
    ModelLayer("DeepSeek-V3 qkv_a", 1536 + 512 + 64, 7168): ("nvfp4", "mxfp4"),
    ModelLayer("DeepSeek-V3 q_b", 128 * (128 + 64), 1536): ("nvfp4",),
    ModelLayer("DeepSeek-V3 down", 7168, 18432): ("nvfp4",),
}

MOE = {
    "gpt-oss-20b": ExpertLayer(32, 4, 2880, 2880, "mxfp4", "gpt-oss", interleaved=True, biased=True),
    "Qwen3-30B-A3B": ExpertLayer(128, 8, 2048, 768, "nvfp4"),
}
