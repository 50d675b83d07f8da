"""Decides how each FP4 layer is sharded among the ranks."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..core.checks import check_name
from ..core.formats import FORMATS
from ..nn.fusion.patterns import gated_mlp
from .layers import ExpertsLayer, Layer, LinearLayer, Part
from .recipe import matches

COLUMN, GATHERED, ROW, EXPERTS = STYLES = "column", "column-gather", "row", "experts"
# A shard is whole blocks of both formats. NVFP4's 16 would do, but the fast Triton kernels need K in
# multiples of 32.
_UNIT = max(format.block for format in FORMATS.values())
_ATTENTION = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
# A model splits the results of these layers itself, which fails on one rank's part of them.
_FUSED_PROJECTIONS = (
    "gate_up_proj",
    "qkv_proj",
    "qkv",
    "query_key_value",
    "c_attn",
    "in_proj",
    "kv_a_proj_with_mqa",
)


class Partition(NamedTuple):
    """One rank's share of a layer: the `span` of its `total` rows, columns or experts."""

    style: str
    span: slice
    total: int

    @property
    def part(self) -> Part:
        if self.style == EXPERTS:
            return Part(experts=self.span)
        return Part(columns=self.span) if self.style == ROW else Part(rows=self.span)


class ShardPlanner(NamedTuple):
    """Plans this rank's partitions. Every rank makes the same decisions, and raises the same errors."""

    rank: int
    ranks: int

    def by_plan(self, layers: Mapping[str, Layer], plan: Mapping[str, str]) -> dict[str, Partition]:
        partitions = {}
        for pattern, style in plan.items():
            check_name(f"the style for {pattern!r}", style, STYLES)
            if not (paths := [path for path in layers if matches(path, pattern)]):
                raise ValueError(f"the pattern {pattern!r} matches no FP4 layer")
            for path in paths:
                if (partition := self._partition(layers[path], style)) is None:
                    raise ValueError(f"{path} cannot be cut among {self.ranks} ranks in the style {style!r}")
                partitions[path] = partition
        for path, partition in partitions.items():
            if partition.style == COLUMN and path.rpartition(".")[2] in _FUSED_PROJECTIONS:
                raise ValueError(f"{path} holds several projections, so its style must be {GATHERED!r}")
        return partitions

    def automatic(self, model: torch.nn.Module, layers: Mapping[str, Layer]) -> dict[str, Partition]:
        """Makes the default plan: groups that need one all-reduce, and other layers on their own."""
        partitions = {}
        for path, layer in layers.items():
            if path.endswith(".dt_proj"):  # Mamba reads this layer's weight, and never calls it.
                continue
            if partition := self._partition(layer, GATHERED if isinstance(layer, LinearLayer) else EXPERTS):
                partitions[path] = partition
        for group in self.groups(model, layers).values():
            partitions |= group
        return partitions

    def groups(self, model: torch.nn.Module, layers: Mapping[str, Layer]) -> dict[str, dict[str, Partition]]:
        """Finds the MLPs and attentions that can be column- and then row-parallel, with their partitions."""
        groups = {}
        for path, module in model.named_modules():
            prefix = f"{path}." if path else ""
            children = {name: layers.get(prefix + name) for name, _ in module.named_children()}
            linears = {name: layer for name, layer in children.items() if isinstance(layer, LinearLayer)}
            if len(linears) >= 3:
                group = dict(self._mlp(module, linears)) or dict(self._attention(module, linears))
                if group and all(group.values()):
                    groups[path] = {
                        prefix + name: partition for name, partition in group.items() if partition
                    }
        return groups

    def _mlp(
        self, module: torch.nn.Module, linears: Mapping[str, LinearLayer]
    ) -> Iterator[tuple[str, Partition | None]]:
        if (mlp := gated_mlp(module)) is not None and set(mlp[:3]) == set(linears):
            for name, style in (mlp.gate, COLUMN), (mlp.up, COLUMN), (mlp.down, ROW):
                yield name, self._partition(linears[name], style)

    def _attention(
        self, module: Any, linears: Mapping[str, LinearLayer]
    ) -> Iterator[tuple[str, Partition | None]]:
        """Shards by heads, if the architecture's own plan does so and no other tensor depends on the head."""
        config = getattr(module, "config", None)
        plan = getattr(config, "base_model_tp_plan", None) or {}
        styles = {
            name: style for name in _ATTENTION for key, style in plan.items() if key.endswith(f"attn.{name}")
        }
        if getattr(config, "num_kv_shared_layers", 0):
            return  # Other layers, which are not sharded by heads, use this one's keys and values.
        head = getattr(module, "head_dim", None)
        if styles != _ATTENTION or set(linears) != set(_ATTENTION) or not isinstance(head, int):
            return
        state = module.state_dict().items()
        others = {name: tensor for name, tensor in state if name.partition(".")[0] not in linears}
        (q, _), (k, _), (v, _), (_, o) = (linears[name].matrix.shape for name in _ATTENTION)
        block = FORMATS[str(linears["o_proj"].matrix.format)].block
        fits = q == o and k == v and k % (head * self.ranks) == 0 and q % (block * self.ranks) == 0
        if fits and all("_norm." in name and tensor.shape == (head,) for name, tensor in others.items()):
            for name, size in zip(_ATTENTION, (q, k, v, o), strict=True):
                yield name, self._split_evenly(ROW if name == "o_proj" else COLUMN, size, size // self.ranks)

    def _partition(self, layer: Layer, style: str) -> Partition | None:
        if isinstance(layer, ExpertsLayer):
            count = len(layer.projections["down"])
            return self._split_evenly(style, count, 1) if style == EXPERTS and layer.routed else None
        if style == EXPERTS:
            return None
        # One layer's outputs are the next one's inputs, so both styles must split a size at the same places.
        size = layer.matrix.shape[style == ROW]
        unit = next((unit for unit in (_UNIT, 16) if size % unit == 0 and size >= unit * self.ranks), 1)
        if style == ROW and unit % FORMATS[str(layer.matrix.format)].block:
            return None
        return self._split_evenly(style, size, unit)

    def _split_evenly(self, style: str, total: int, unit: int) -> Partition | None:
        units = total // unit
        start, stop = (math.ceil(units * rank / self.ranks) * unit for rank in (self.rank, self.rank + 1))
        return Partition(style, slice(start, stop), total) if units >= self.ranks else None
