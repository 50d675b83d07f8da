"""The plain PyTorch definition of every op: the judge of the kernels, and the path of devices without any."""

from .decoding import dequantize
from .encoding import automatic_global_scale, quantize
from .products import gated, groups, product
from .slots import check_ids, combine, gather, sort_slots

__all__ = [
    "automatic_global_scale",
    "check_ids",
    "combine",
    "dequantize",
    "gated",
    "gather",
    "groups",
    "product",
    "quantize",
    "sort_slots",
]
