"""What a device can measure, and the description of the machine that goes with its results."""

import platform
from importlib import metadata

import torch

from ..backends.cpu import variants
from ..dispatch import routing
from ..runtime.device import gpu_facts, is_gpu


def has_gpu_kernels(device: torch.device) -> bool:
    """This is False on a CPU, and on a GPU where only the PyTorch reference runs."""
    return is_gpu(device) and bool(routing.usable(device))


def has_floor(device: torch.device) -> bool:
    """The floor needs the CUDA back end, whose kernel measures the time to read the weights."""
    return "cuda" in routing.usable(device)


def describe(device: torch.device) -> dict[str, str]:
    versions = {"fp4kit": version("fp4kit"), "torch": torch.__version__, "python": platform.python_version()}
    if device.type == "cuda":
        gpu = gpu_facts(device)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        rehearsal = f" rehearsing {gpu.architecture}" * gpu.rehearses
        name = f"{gpu.name} ({gpu.real_architecture}{rehearsal}, {toolkit})"
    else:
        name = f"{platform.machine()} CPU ({variants.chosen().name}, {torch.get_num_threads()} threads)"
    if forced := routing.forced.get():
        name += f", with the back end {forced} forced"
    return {**versions, "device": name}


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(source tree)"
