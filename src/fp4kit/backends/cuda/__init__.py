"""Private: the back end of CUDA C++ kernels."""

import importlib.util

from ...problems import Combination, Dequantization, Gathering, Mixture, Product, ProductList, Quantization
from ...runtime.device import GpuFacts
from ..interface import Backend, for_gpus
from .convert import plan_dequantization, plan_quantization
from .experts import plan_mixture
from .floor import read_only
from .grouped import plan_list
from .product import plan_product, reluctance
from .slots import plan_combination, plan_gathering

__all__ = ["BACKEND", "read_only"]


def _obstacle(gpu: GpuFacts) -> str | None:
    if gpu.capability < 80:
        return f"there are no CUDA kernels for {gpu.architecture}"
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        missing = "fp4kit's CUDA kernels need cuda-bindings: pip install cuda-bindings"
        if gpu.is_hopper:  # they are all that is fast there
            raise ImportError(missing)
        return missing
    return None


BACKEND = Backend(
    "cuda",
    for_gpus(_obstacle),
    {
        Product: plan_product,
        Quantization: plan_quantization,
        Dequantization: plan_dequantization,
        ProductList: plan_list,
        Mixture: plan_mixture,
        Gathering: plan_gathering,
        Combination: plan_combination,
    },
    reluctance,
)
