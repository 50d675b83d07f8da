"""Decides which matrices of a model share an NVFP4 global scale."""

import ast
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..checkpoints.fused_groups import fused_groups
from ..checkpoints.matrix import Matrix
from .exclusions import transformers_models
from .layers import ExpertsLayer, Layer
from .matching import LayerSpec


def scale_groups(
    model: torch.nn.Module,
    layers: Mapping[str, Layer],
    specs: Mapping[str, LayerSpec],
    stored_names: Mapping[str, str],
    share_global_scales: bool,
) -> dict[str, str]:
    """Maps each matrix's name to the name of its group, whose members share a global scale."""
    matrices: dict[str, Matrix] = {}
    for path, layer in layers.items():
        if isinstance(layer, ExpertsLayer):
            matrices |= {matrix.name: matrix for matrix in layer.matrices()}
        else:
            matrices[unwrapped(path)] = layer.matrix
    group_of = {matrix.name: name for name, matrix in matrices.items()}
    if share_global_scales:
        inputs = {name: matrix.shape[1] for name, matrix in matrices.items()}
        # In a layer that is only partly FP4, each dense expert has linear layers of its own.
        pairs = [[name, name.replace(".stacks.gate.", ".stacks.up.")] for name in inputs]
        for group in fused_groups(inputs, stored_names, [*with_one_input(model), *pairs]):
            group_of |= {matrices[name].name: group[0] for name in group}
    for path, layer in layers.items():
        if isinstance(layer, ExpertsLayer) and specs[path].transposed:
            # ModelOpt stores these experts as two stacks, with one global scale for each.
            for role, stack in layer.projections.items():
                name = f"{path}.{'down' if role == 'down' else 'gate_up'}"
                group_of |= {matrix.name: name for matrix in stack}
    return group_of


def unwrapped(path: str) -> str:
    """Returns the name that a layer has once its adapter is unloaded."""
    return path.removesuffix(".base_layer")


def with_one_input(model: torch.nn.Module) -> Iterator[list[str]]:
    """Yields the groups of layers that are called with the same input.

    vLLM fuses these when it has no code of its own for a model, and runs transformers' code.
    """
    for prefix, owner in transformers_models(model):
        for path, module in owner.named_modules(prefix=prefix.removesuffix(".")):
            forwards = (vars(kind).get("forward") for kind in type(module).__mro__)
            # A module that is fused already has a forward of ours in front of its own.
            forward = next(
                function
                for function in forwards
                if function and "fp4kit.nn" not in str(getattr(function, "__module__", ""))
            )
            for names in _calls_by_argument(forward):
                yield [f"{path}.{name}".removeprefix(".") for name in names]


@functools.cache
def _calls_by_argument(forward: Any) -> list[list[str]]:
    """Groups the children that are called as `self.child(x)` with the same value of `x`."""
    try:
        # The `if` lets a method's source keep its indentation.
        tree = ast.parse(f"if True:\n{inspect.getsource(forward)}")
    except (OSError, SyntaxError, TypeError):
        return []
    calls: dict[tuple[str, int], list[str]] = defaultdict(list)
    assignments = Counter[str]()

    def visit(node: ast.AST) -> None:
        # An assignment lists its targets first, but evaluates its value first.
        for child in (
            (node.value, *node.targets) if isinstance(node, ast.Assign) else ast.iter_child_nodes(node)
        ):
            visit(child)
        match node:
            case ast.Name(id=variable, ctx=ast.Store()):
                assignments[variable] += 1
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id="self"), attr=member), args=[ast.Name(id=variable)]
            ):
                calls[variable, assignments[variable]].append(member)

    visit(tree)
    return [members for members in calls.values() if len(members) > 1]
