"""The plain PyTorch definition of every op: kernels are verified against it, and it runs where none can."""

from .decoding import dequantize
from .encoding import automatic_global_scale, quantize
from .input_gradient import input_gradient
from .matmul import gated, groups, linear
from .moe_permute import check_ids, permute, sort_slots, unpermute

__all__ = [
    "automatic_global_scale",
    "check_ids",
    "dequantize",
    "gated",
    "groups",
    "input_gradient",
    "linear",
    "permute",
    "quantize",
    "sort_slots",
    "unpermute",
]
