"""What a back end offers to dispatch, and how it turns a problem down."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...core.plans import Plan
from ...core.problems import Linear
from ...runtime.device import GpuFacts, gpu_facts, is_gpu

Planner = Callable[[Any], Plan[Any, Any]]
Obstacle = Callable[[torch.device], str | None]  # why a back end has nothing for a device


@dataclass(frozen=True)
class Backend:
    name: str
    obstacle: Obstacle
    # By the type of a problem, which is valid and not empty. A planner may raise the exceptions below.
    planners: Mapping[type, Planner]
    # Why it leaves a product to later back ends, unless it is forced.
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
    """It could take the problem with a contiguous copy of the tokens, or of a conversion's input."""


class NeedsOwnResult(Exception):
    """It could take the product without its `out`."""


class NeedsQuantizedTokens(Exception):
    """It could take the product with its tokens quantized beforehand."""

    def __init__(self, scale_layout: str = "plain") -> None:
        self.scale_layout = scale_layout
