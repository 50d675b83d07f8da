"""The epilogues of the baselines' GEMMs in plain PyTorch, for the CPU and for the expected results."""

import importlib
from typing import Any

import torch

from ... import reference
from ...core.problems import Gating


def on(device: torch.device) -> Any:
    """Returns the module of epilogues for a device. On a GPU, unfused ones would slow the baselines down."""
    name = ".triton_epilogues" if device.type == "cuda" else ".epilogues"
    return importlib.import_module(name, __package__)


def activate(
    y: torch.Tensor, gating: Gating, bias: torch.Tensor | None = None, ids: torch.Tensor | None = None
) -> torch.Tensor:
    """y [M, 2N] holds gate and up side by side. `ids` gives each row its row of `bias`."""
    gate, up = (y if bias is None else y + bias[ids]).chunk(2, -1)
    return reference.gated(gate, up, gating)


def weighted_sum(
    y: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """`positions` gives each slot its row of y, and `ids` its row of `bias`."""
    terms = (y if positions is None else y[positions]).view(*weights.shape, -1)
    terms = terms if bias is None else terms + bias[ids]
    return (terms * weights.unsqueeze(-1)).sum(1).to(y.dtype)
