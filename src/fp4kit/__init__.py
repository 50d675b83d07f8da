"""NVFP4 and MXFP4 kernels for PyTorch.

The public API is the names in `__all__` here, in `fp4kit.layouts`, `fp4kit.gpumode` and `fp4kit.parallel`,
and `FP4Config`, which imports transformers. Every other module and name is private and may change in any
release.
"""

from typing import TYPE_CHECKING, Any

from . import gpumode, layouts, parallel
from .core.plans import Explanation
from .core.tensor import FP4Tensor
from .dispatch.routing import use_backend
from .integrations.graphs.store import GenerationReport, last_generation, release_graphs
from .integrations.pretrained import load_model, quantize_model, save_model
from .models.calibration.options import Calibration
from .nn.experts import FP4Experts
from .nn.linear import FP4Linear
from .ops.functional import dequantize, explain, grouped_linear, linear, moe, quantize, swiglu

__all__ = [
    "Calibration",
    "Explanation",
    "FP4Experts",
    "FP4Linear",
    "FP4Tensor",
    "GenerationReport",
    "dequantize",
    "explain",
    "gpumode",
    "grouped_linear",
    "last_generation",
    "layouts",
    "linear",
    "load_model",
    "moe",
    "parallel",
    "quantize",
    "quantize_model",
    "release_graphs",
    "save_model",
    "swiglu",
    "use_backend",
]

if TYPE_CHECKING:
    from .integrations.hf.quantizer import FP4Config as FP4Config
else:

    def __getattr__(name: str) -> Any:
        if name != "FP4Config":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .integrations.hf.quantizer import FP4Config

        return FP4Config
