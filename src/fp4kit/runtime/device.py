"""The facts about a device on which the choice of a kernel may depend."""

import os
import platform
import sys
from dataclasses import dataclass, replace

import torch

from ..core.checks import check_name
from ..core.torch_internals import current_device
from .contexts import Share, current_share

# The architectures that we compile for: a chip, its multiprocessors, and a block's KiB of shared memory.
_CHIPS = {
    "sm_80": ("A100", 108, 163),
    "sm_86": ("A40", 84, 99),
    "sm_89": ("L40S", 142, 99),
    "sm_90": ("H100", 132, 227),
    "sm_100": ("B200", 148, 227),
    "sm_103": ("B300", 148, 227),
    "sm_120": ("RTX 5090", 170, 99),
    "sm_121": ("GB10", 48, 99),
    "gfx942": ("MI300X", 304, 64),
    "gfx950": ("MI355X", 256, 160),
}
ARCHITECTURES = tuple(_CHIPS)
# Blackwell's two families have different instructions for their FP4 tensor cores.
SM_100_FAMILY, SM_120_FAMILY = ("sm_100", "sm_103"), ("sm_120", "sm_121")
BLACKWELL = (*SM_100_FAMILY, *SM_120_FAMILY)
_OTHER_SHARED_KIB = 64  # This is assumed for an unknown AMD chip. NVIDIA's chips report their own.
# In a rehearsal, this GPU runs the choices and the code of another architecture (docs/hardware.md).
_REHEARSAL_VARIABLE = "FP4KIT_REHEARSE"


@dataclass(frozen=True)
class GpuFacts:
    name: str
    architecture: str  # "sm_90", "gfx942"
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one thread block can have
    real_architecture: str  # This differs from `architecture` only in a rehearsal.

    @classmethod
    def typical(cls, architecture: str) -> "GpuFacts":
        name, multiprocessors, shared_kib = _CHIPS.get(architecture, (architecture, 64, _OTHER_SHARED_KIB))
        return cls(name, architecture, multiprocessors, 1024 * shared_kib, architecture)

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as 90 for sm_90. 0 on AMD."""
        return 0 if self.is_amd else int(self.architecture.removeprefix("sm_"))

    @property
    def is_hopper(self) -> bool:
        return self.architecture == "sm_90"

    @property
    def rehearses(self) -> bool:
        return self.architecture != self.real_architecture

    def rehearsing(self, architecture: str) -> "GpuFacts":
        shared_bytes = min(self.shared_bytes, GpuFacts.typical(architecture).shared_bytes)
        return replace(self, architecture=architecture, shared_bytes=shared_bytes)


_known: dict[torch.device, GpuFacts] = {}


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" or device in _known


def gpu_facts(device: torch.device) -> GpuFacts:
    """In a green context, only its own multiprocessors count."""
    if device not in _known:
        _known[device] = _ask(device)
    if (share := share_of(device)) is None:
        return _known[device]
    return replace(_known[device], multiprocessors=share.multiprocessors)


def share_of(device: torch.device) -> Share | None:
    if device.type != "cuda":
        return None
    return current_share(current_device() if device.index is None else device.index)


def device_name(device: torch.device) -> str:
    if not is_gpu(device):
        return f"{platform.machine()} CPU"
    gpu = gpu_facts(device)
    return f"{gpu.name} ({gpu.architecture})"


def flushes_subnormals() -> bool:
    """Whether this thread flushes subnormals to zero, as it does after `torch.set_flush_denormal(True)`."""
    return sys.float_info.min / 2 == 0


def _ask(device: torch.device) -> GpuFacts:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = properties.gcnArchName.split(":")[0]
    else:
        architecture = f"sm_{properties.major}{properties.minor}"
    typical = GpuFacts.typical(architecture)
    gpu = replace(typical, name=properties.name, multiprocessors=properties.multi_processor_count)
    if not gpu.is_amd:
        most = properties.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
        gpu = replace(gpu, shared_bytes=most)
    if rehearsed := os.environ.get(_REHEARSAL_VARIABLE):
        check_name(_REHEARSAL_VARIABLE, rehearsed, ARCHITECTURES)
        return gpu.rehearsing(rehearsed)
    return gpu
