"""Private: the back end for Hopper GPUs. An "obstacle" is the reason why it cannot take a problem."""

import importlib.util
import math

import torch

from ...problems import Dequantization, Product, Quantization
from ...runtime.device import gpu_facts
from .convert import plan_dequantization, plan_quantization
from .floor import read_only
from .product import plan_product

__all__ = [
    "dequantization_obstacle",
    "device_obstacle",
    "plan_dequantization",
    "plan_product",
    "plan_quantization",
    "product_obstacle",
    "quantization_obstacle",
    "read_only",
]

_MAX_SIZE = 2**29  # the product kernels count tokens, rows and columns in 32 bits; their addresses have 64


def device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"there are no kernels for the {device.type} device"
    architecture = gpu_facts(device).architecture
    if architecture != "sm_90":
        return f"the kernels need a Hopper GPU (sm_90), and this one is {architecture}"
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        raise ImportError("fp4kit's GPU kernels need cuda-bindings: pip install cuda-bindings")
    return None


def product_obstacle(problem: Product) -> str | None:
    x, w = problem.x, problem.w
    if max(math.prod(x.shape[:-1]), *w.shape) >= _MAX_SIZE:
        return f"L, M, N or K is {_MAX_SIZE} or more"
    return device_obstacle(w.device) or _emptiness(x.shape) or _emptiness(w.shape)


def quantization_obstacle(problem: Quantization) -> str | None:
    search = 'there is no kernel for the rule "mse"' if problem.rule == "mse" else None
    return device_obstacle(problem.x.device) or _emptiness(problem.x.shape) or search


def dequantization_obstacle(problem: Dequantization) -> str | None:
    return device_obstacle(problem.q.device) or _emptiness(problem.q.shape)


def _emptiness(shape: tuple[int, ...]) -> str | None:
    return "an input is empty" if 0 in shape else None
