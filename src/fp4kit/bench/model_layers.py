"""The sizes of real models' layers. Projections that read the same input are fused, as servers fuse them."""

from typing import NamedTuple

from ..core.problems import Gating
from ..core.validation import gating_of


class MoELayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    format: str
    gating: str = "swiglu"
    interleaved: bool = False  # whether the rows of gate and up alternate in memory
    biased: bool = False
    swiglu_limit: float | None = None  # None keeps the gating's own

    @property
    def activation(self) -> Gating:
        return gating_of(self.gating, None, self.swiglu_limit)


# Each layer has a name, N and K.
SIGLIP_FC2 = "SigLIP fc2", 1152, 4304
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

_GPT_OSS = MoELayer(128, 4, 2880, 2880, "mxfp4", "gpt-oss", interleaved=True, biased=True)
_DEEPSEEK_V3 = MoELayer(256, 8, 7168, 2048, "nvfp4")
_DEEPSEEK_V4_FLASH = MoELayer(256, 6, 4096, 2048, "mxfp4", swiglu_limit=10.0)
_QWEN3_NEXT = MoELayer(512, 10, 2048, 512, "nvfp4")

# "/TP8" is one rank's share under tensor parallelism over 8 ranks. As in the vLLM plugin, a rank holds every
# expert, and its part of the inner size is rounded up to a multiple of 32.
MOE = {
    "gpt-oss-20b": _GPT_OSS._replace(experts=32),
    "Qwen3-30B-A3B": MoELayer(128, 8, 2048, 768, "nvfp4"),
    "gpt-oss-120b": _GPT_OSS,
    "gpt-oss-120b/TP4": _GPT_OSS._replace(inner=736),
    "DeepSeek-V3": _DEEPSEEK_V3,
    "DeepSeek-V3/TP8": _DEEPSEEK_V3._replace(inner=256),
    "DeepSeek-V4-Flash": _DEEPSEEK_V4_FLASH,
    "DeepSeek-V4-Flash/TP4": _DEEPSEEK_V4_FLASH._replace(inner=512),
    "Qwen3-Next": _QWEN3_NEXT,
    "Qwen3-Next/TP2": _QWEN3_NEXT._replace(inner=256),
}
