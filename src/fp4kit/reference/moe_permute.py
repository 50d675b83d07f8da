"""The steps before and after an MoE layer's grouped GEMMs."""

import math
from functools import partial

import torch

from ..core.problems import Permute, Permuted, Unpermute


def permute(problem: Permute, checked: bool = True) -> Permuted:
    """Checking the ids reads them, which a tracer cannot do."""
    x, ids, experts = problem.x, problem.ids, problem.experts
    if checked:
        check_ids(ids, experts)
    order, offsets, positions = sort_slots(ids, experts)
    top_k = max(ids.shape[-1], 1)

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.detach().reshape(math.prod(x.shape[:-1]), tensor.shape[-1]).index_select(0, order // top_k)
        )

    if isinstance(x, torch.Tensor):
        return Permuted(rows(x), offsets, positions)
    global_scale = x.global_scale
    if global_scale is not None:
        common = global_scale.numel() == 1
        global_scale = (
            global_scale.view(()) if common else rows(global_scale.expand(x.shape[:-1])[..., None])[:, 0]
        )
    tokens = x._like(rows(x.codes.view(torch.uint8)), rows(x._scale_bytes()), global_scale)
    return Permuted(tokens, offsets, positions)


def sort_slots(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The slots in the order of their experts, where each expert's end, and each slot's position."""
    slots = ids.flatten()
    keys, order = slots.masked_fill(slots < 0, experts).clamp(max=experts).sort(stable=True)
    counting = partial(torch.arange, device=ids.device)
    offsets = torch.searchsorted(keys, counting(experts, dtype=keys.dtype), right=True, out_int32=True)
    positions = torch.empty_like(order, dtype=torch.int32).scatter_(0, order, counting(order.shape[0]).int())
    return order, offsets, positions


def check_ids(ids: torch.Tensor, experts: int) -> None:
    if ids.device.type == "cpu" and ids.numel() and (largest := int(ids.max())) >= experts:
        raise ValueError(f"topk_ids must be below the number of experts, {experts}, got {largest}")


def unpermute(problem: Unpermute) -> torch.Tensor:
    values, ids = problem.values, problem.ids
    rows = values if problem.positions is None else values.index_select(0, problem.positions)
    terms = rows.view(*ids.shape, values.shape[-1]) * problem.weights.detach().float().unsqueeze(-1)
    terms.masked_fill_((ids < 0).unsqueeze(-1), 0).masked_fill_(
        (ids >= problem.experts).unsqueeze(-1), math.nan
    )
    result = sum(terms.unbind(-2), values.new_zeros(problem.result_shape))
    return result.to(problem.result_dtype) if problem.out is None else problem.out.copy_(result)
