"""Tensor and expert parallelism over a torch.distributed DeviceMesh.

Every rank runs the same model on the same inputs, and gets the whole result. A plan maps patterns for layers'
names, as in `quantize_model`, to styles:

- "column": the rank holds some outputs of a linear layer, and gives only those.
- "row": it holds some inputs, in whole blocks. It takes a column's result, or the whole input.
- "column-gather": as "column", but the result is whole.
- "experts": it holds some of the experts.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from .models import cuts
from .models.describing import fp4_layer, fp4_modules
from .models.layers import Layer, Part, Target
from .nn import shards
from .nn.fusion import fuse

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["load_model", "shard"]

_LINEAR_SHARDS = {
    cuts.COLUMN: shards.ColumnShard,
    cuts.GATHERED: shards.GatheredShard,
    cuts.ROW: shards.RowShard,
}


def load_model(
    name_or_path: str | os.PathLike[str],
    mesh: "DeviceMesh",
    plan: Mapping[str, str] | None = None,
    **options: Any,
) -> Any:
    """`fp4kit.load_model`, with each rank reading only its part of the FP4 layers. All else is replicated.

    Args:
        mesh: of one dimension; take `mesh["tp"]` of a larger one. Its device is the default one.
        plan: as in `shard`.
        options: those of `fp4kit.load_model`.
    """
    from .integrations import loading

    cutter, chosen = _cutter(mesh), {}

    def divide(model: torch.nn.Module, layers: Mapping[str, Layer]) -> dict[str, Part]:
        chosen.update(cutter.automatic(model, layers) if plan is None else cutter.by_plan(layers, plan))
        return {path: cut.part for path, cut in chosen.items()}

    options.setdefault("device", mesh.device_type)
    model = loading.load(name_or_path, divide, **options)
    for path, cut in chosen.items():
        model.set_submodule(path, _as_shard(model.get_submodule(path), cut, mesh))
    return model


def shard(
    model: torch.nn.Module, mesh: "DeviceMesh", plan: Mapping[str, str] | None = None
) -> torch.nn.Module:
    """Keep only this rank's part of a model's FP4 layers, in place, and return the model.

    Every rank must start with the same weights. A model that is itself an FP4 layer is not changed: use the
    result, with a plan such as `{"*": "row"}`.

    Args:
        mesh: of one dimension.
        plan: styles by pattern, of which the last match counts; other layers stay whole. By default, gated
            MLPs and attention become columns and a row, experts are dealt out, and other layers are gathered.
    """
    cutter, modules = _cutter(mesh), fp4_modules(model)
    if not modules or any(isinstance(module, shards.Shard) for module in model.modules()):
        raise ValueError("model must have FP4 layers, and none that is sharded already")
    layers = {path: fp4_layer(path, module) for path, module in modules.items()}
    chosen = cutter.automatic(model, layers) if plan is None else cutter.by_plan(layers, plan)
    for path in chosen:
        if modules[path]._forward_hooks or modules[path]._forward_pre_hooks:
            raise ValueError(f"{path} has a hook, which would be lost; add hooks after sharding")
    for path, cut in chosen.items():
        old = modules.pop(path)
        module = layers.pop(path).part(cut.part).build(_target(old)).train(old.training)
        trained = {name for name, own in old.named_parameters() if own.requires_grad}
        for name, own in module.named_parameters():
            own.requires_grad_(name in trained)
        new = _as_shard(module, cut, mesh)
        if not path:
            return new
        model.set_submodule(path, new)
    fuse(model)
    return model


def _cutter(mesh: "DeviceMesh") -> cuts.Cutter:
    if not isinstance(mesh, torch.distributed.device_mesh.DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, got shape {tuple(mesh.shape)}; index it by a name")
    return cuts.Cutter(mesh.get_local_rank(), mesh.size())


def _target(module: torch.nn.Module) -> Target:
    dtypes = [own.dtype for own in module.parameters()] + [getattr(module, "_dense_dtype", torch.float32)]
    activations = next(filter(None, (getattr(own, "activations", None) for own in module.modules())), None)
    return Target(next(module.buffers()).device, dtypes[0], activations)


def _as_shard(module: torch.nn.Module, cut: cuts.Cut, mesh: "DeviceMesh") -> torch.nn.Module:
    if cut.style == cuts.EXPERTS:
        module = shards.ExpertShard(module).train(module.training)
    else:
        module.__class__ = _LINEAR_SHARDS[cut.style]
    vars(module).update(_mesh=mesh, _run=cut.run, _total=cut.total)
    return module
