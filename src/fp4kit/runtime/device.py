"""The facts about a GPU on which the choice of a kernel may depend."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GpuFacts:
    name: str
    architecture: str  # "sm_90", "gfx942"
    multiprocessors: int


@functools.cache
def gpu_facts(device: torch.device) -> GpuFacts:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = properties.gcnArchName.split(":")[0]
    else:
        architecture = f"sm_{properties.major}{properties.minor}"
    return GpuFacts(properties.name, architecture, properties.multi_processor_count)
