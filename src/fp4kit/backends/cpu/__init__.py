"""Private: the back end of C kernels for CPUs."""

import sys

import torch

from ...problems import Combination, Dequantization, Gathering, Product, Quantization
from ...runtime.device import is_gpu
from ..interface import Backend, no_kernels
from .convert import plan_dequantization, plan_quantization
from .experts import plan_combination, plan_gathering
from .product import plan_product

__all__ = ["BACKEND"]


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cpu" or is_gpu(device):
        return no_kernels(device)
    if sys.platform == "win32":
        return "there are no CPU kernels for Windows"
    return None if sys.byteorder == "little" else "there are no kernels for big-endian CPUs"


BACKEND = Backend(
    "cpu",
    _obstacle,
    {
        Product: plan_product,
        Quantization: plan_quantization,
        Dequantization: plan_dequantization,
        Gathering: plan_gathering,
        Combination: plan_combination,
    },
)
