"""What a back end offers to dispatch, and how it turns a problem down."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...core.plans import Plan
from ...core.problems import Linear
from ...runtime.device import GpuFacts, gpu_facts, is_gpu

Planner = Callable[[Any], Plan[Any, Any]]
# An obstacle says why a back end has no kernels for a device, or returns None if it has some.
Obstacle = Callable[[torch.device], str | None]


@dataclass(frozen=True)
class Backend:
    name: str
    obstacle: Obstacle
    # The planner for each type of problem. It gets only valid problems that are not empty, and may raise the
    # exceptions below.
    planners: Mapping[type, Planner]
    # This gives a reason to leave a problem to the later back ends, if any of them takes it. A forced back
    # end is not asked.
    reluctance: Callable[[Linear], str | None] = lambda problem: None


def for_gpus(obstacle: Callable[[GpuFacts], str | None]) -> Obstacle:
    def on(device: torch.device) -> str | None:
        return obstacle(gpu_facts(device)) if is_gpu(device) else no_kernels(device)

    return on


def no_kernels(device: torch.device) -> str:
    return f"it has no kernels for the {device.type} device"


class Declined(Exception):
    """The back end cannot take the problem, for the reason given."""


class NeedsCopy(Exception):
    """The back end could take the problem with a contiguous copy of x, or of a conversion's input."""


class NeedsOwnResult(Exception):
    """The back end could take the problem without its `out`."""


class NeedsQuantizedX(Exception):
    """The back end could take the problem if x were quantized first, with its scales in this layout."""

    def __init__(self, scale_layout: str = "plain") -> None:
        self.scale_layout = scale_layout
