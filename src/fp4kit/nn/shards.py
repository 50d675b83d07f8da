"""Layers that hold one rank's part, and the collectives that make their results whole."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .base import autocast
from .dense_view import DenseView
from .linear import FP4Linear


class Shard(torch.nn.Module):
    _mesh: Any  # a DeviceMesh of one dimension
    _run: slice  # this rank's rows, columns or experts
    _total: int  # of all ranks

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):  # another rank's would fit just as well
            raise RuntimeError(f"{prefix or 'this layer'} is one rank's part; load a state before sharding")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _shared(self, x: torch.Tensor) -> torch.Tensor:
        """Of a tensor that every rank has: its gradient is the sum of theirs."""
        if x.requires_grad and torch.is_grad_enabled():
            x = _SumGradients.apply(x, self._mesh.get_group())  # type: ignore[no-untyped-call, unused-ignore]
        return x

    def _summed(self, partial: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = _Sum.apply(partial, self._mesh.get_group())  # type: ignore[no-untyped-call, unused-ignore]
        return result


class _LinearShard(Shard, FP4Linear):
    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        _refuse_weight()


class ColumnShard(_LinearShard):
    """Takes the whole input, and gives this rank's outputs."""

    def _tokens(self, x: Any) -> Any:
        return self._shared(autocast(x))


class GatheredShard(Shard, FP4Linear):
    """Takes the whole input, and gives all outputs."""

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """Some models read its dtype."""
        like = torch.empty(self._total, self.in_features, dtype=self._dense_dtype, device="meta")
        return DenseView(like, self.fp4_weight.device, _refuse_weight)

    def forward(self, input: Any) -> torch.Tensor:
        own = self._project("", self._shared(autocast(input)), self.activations)
        # all_gather needs parts of one size. A sum with zeros is exact.
        return self._summed(torch.nn.functional.pad(own, (self._run.start, self._total - self._run.stop)))


class RowShard(_LinearShard):
    """Takes this rank's inputs, and gives all outputs. The ranks' sums meet in float32."""

    def forward(self, input: Any) -> torch.Tensor:
        x = autocast(input)
        if x.shape[-1] == self._total != self.in_features:
            x = self._shared(x)[..., self._run]
        y = self._summed(self._project("", x, self.activations, out_dtype=torch.float32, biased=False))
        return (y if self.bias is None else y + self.bias).to(x.dtype)


class ExpertShard(Shard):
    """Takes all tokens, and runs them through this rank's experts."""

    def __init__(self, experts: torch.nn.Module) -> None:
        super().__init__()
        self._experts: Any = experts

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        x, ids = autocast(x), topk_ids - self._run.start
        # An id past the last expert stays one on every rank.
        elsewhere = (topk_ids >= self._run.stop) & (topk_ids < self._total)
        own = self._experts._mix(
            self._shared(x), ids.masked_fill(elsewhere, -1), self._shared(topk_weights), torch.float32
        )
        return self._summed(own).to(x.dtype)


def _refuse_weight() -> NoReturn:
    raise RuntimeError("this layer holds one rank's part, so it has no weight to read or to adapt")


def _all_reduce(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, group: Any) -> torch.Tensor:
        return _all_reduce(partial, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _all_reduce(gradient, ctx.group), None
