"""NVFP4 and MXFP4 kernels for PyTorch.

The public API is the names in `__all__` here, in `fp4kit.layouts` and in `fp4kit.gpumode`. Every other
module and name is private and may change in any release.
"""

from . import gpumode, layouts
from .functional import dequantize, explain, grouped_linear, linear, moe, quantize, swiglu
from .nn import FP4Experts
from .problems import Explanation
from .routing import use_backend
from .tensor import FP4Tensor

__all__ = [
    "Explanation",
    "FP4Experts",
    "FP4Tensor",
    "dequantize",
    "explain",
    "gpumode",
    "grouped_linear",
    "layouts",
    "linear",
    "moe",
    "quantize",
    "swiglu",
    "use_backend",
]
