"""Private: the back end of C kernels for CPUs. docs/cpu.md gives an overview.

A planner fills a structure of structs.py, and wraps it in a `calls.Call`. That gets its function from
compiler.py, which builds a file of kernels/ for the instruction set that variants.py has chosen.
"""

import sys

import torch

from ...core.problems import Dequantization, Linear, Permute, Quantization, Unpermute
from ...runtime.device import is_gpu
from ..common.interface import Backend, no_kernels
from .convert import plan_dequantization, plan_quantization
from .linear import plan_linear
from .moe_permute import plan_permute, plan_unpermute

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
        Linear: plan_linear,
        Quantization: plan_quantization,
        Dequantization: plan_dequantization,
        Permute: plan_permute,
        Unpermute: plan_unpermute,
    },
)
