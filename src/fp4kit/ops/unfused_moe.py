"""An MoE layer as separate steps that autograd can follow, for what `moe` cannot do in one call."""

from collections.abc import Callable

import torch

from .. import reference


def moe(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    mlp: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The layer's result in float32. `mlp` takes the slots' tokens, sorted by expert, and their offsets."""
    order, offsets, positions = reference.sort_slots(ids, experts)
    # With each row selected once, the gradient's sums have a fixed order.
    rows = x.unsqueeze(-2).expand(*ids.shape, -1).flatten(0, -2).index_select(0, order)
    values = mlp(rows, offsets).index_select(0, positions)
    shares = weights.float().masked_fill(ids < 0, 0).masked_fill(ids >= experts, torch.nan)
    return (values.view(*ids.shape, values.shape[-1]) * shares.unsqueeze(-1)).sum(-2)


def group_of_each(rows: int, offsets: torch.Tensor) -> torch.Tensor:
    """The group of each row. Rows past the last offset get the number of groups."""
    numbers = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), numbers, right=True)


def sum_by_group(rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """The sum of each group's rows, in float64."""
    groups = group_of_each(rows.shape[0], offsets)
    members = groups == torch.arange(offsets.shape[0], device=groups.device).unsqueeze(1)
    # A matmul has a fixed order, unlike index_add, and neither TF32 nor autocast degrades float64.
    return members.double() @ rows.double()
