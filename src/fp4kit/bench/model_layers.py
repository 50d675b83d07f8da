"""The sizes of real models' layers. Projections that read the same input are fused, as servers fuse them."""

from typing import NamedTuple


class MoELayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    format: str
    gating: str = "swiglu"
    interleaved: bool = False  # whether the rows of gate and up alternate in memory
    biased: bool = False


# Each layer has a name, N and K.
LLAMA_8B = [
    ("Llama-8B qkv", 6144, 4096),
    ("Llama-8B o", 4096, 4096),
    ("Llama-8B gate_up", 28672, 4096),
    ("Llama-8B down", 4096, 14336),
]

# These also have a format. Both formats for every layer would double the run, and find few more slow cases.
SWEEP = [
    ("Qwen2.5-7B up", 18944, 3584, "nvfp4"),
    ("Qwen2.5-7B down", 3584, 18944, "mxfp4"),
    ("Qwen3-32B down", 5120, 25600, "nvfp4"),
    ("gpt-oss qkv", (64 + 2 * 8) * 64, 2880, "mxfp4"),
    ("gpt-oss o", 2880, 64 * 64, "mxfp4"),
    ("Llama-70B qkv", (64 + 2 * 8) * 128, 8192, "mxfp4"),
    ("Llama-70B down", 8192, 28672, "nvfp4"),
    ("DeepSeek-V3 qkv_a", 1536 + 512 + 64, 7168, "nvfp4"),
    ("DeepSeek-V3 qkv_a", 1536 + 512 + 64, 7168, "mxfp4"),
    ("DeepSeek-V3 q_b", 128 * (128 + 64), 1536, "nvfp4"),
    ("DeepSeek-V3 down", 7168, 18432, "nvfp4"),
]

MOE = {
    "gpt-oss-20b": MoELayer(32, 4, 2880, 2880, "mxfp4", "gpt-oss", interleaved=True, biased=True),
    "Qwen3-30B-A3B": MoELayer(128, 8, 2048, 768, "nvfp4"),
}
