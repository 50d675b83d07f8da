"""Private: the back end of CUDA C++ kernels."""

import importlib.util
from dataclasses import replace

from ...core.problems import Dequantization, Linear, LinearList, MoE, Permute, Quantization, Unpermute
from ...runtime.device import GpuFacts
from ..common.interface import Backend, for_gpus
from .convert import plan_dequantization, plan_quantization
from .floor import read_only
from .grouped import plan_list
from .linear import plan_linear, reluctance
from .moe import plan_moe
from .moe_permute import plan_permute, plan_unpermute

__all__ = ["BACKEND", "read_only"]


def _obstacle(gpu: GpuFacts) -> str | None:
    if gpu.capability < 80:
        return f"there are no CUDA kernels for {gpu.architecture}"
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        missing = "fp4kit's CUDA kernels need cuda-bindings: pip install cuda-bindings"
        if gpu.is_hopper:  # No other back end is fast there.
            raise ImportError(missing)
        return missing
    return None


BACKEND = Backend(
    "cuda",
    for_gpus(_obstacle),
    {
        # The plans of Linear and MoE must only allocate and launch, as a replay would leave out all else.
        Linear: lambda problem: replace(plan_linear(problem), only_launches=True),
        Quantization: plan_quantization,
        Dequantization: plan_dequantization,
        LinearList: plan_list,
        MoE: lambda problem: replace(plan_moe(problem), only_launches=True),
        Permute: plan_permute,
        Unpermute: plan_unpermute,
    },
    reluctance,
)
