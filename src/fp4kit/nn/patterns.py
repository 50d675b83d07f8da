"""Recognizes gated MLPs by what their `forward` does. Names would not do: many add a clamp or a factor."""

import copy
import operator
from typing import NamedTuple

import torch
from torch import fx


class GatedMLP(NamedTuple):
    """The children in `down(activation(gate(x)) * up(x))`."""

    gate: str
    up: str  # the same as `gate` if they are the two halves of one layer
    down: str
    activation: str | None  # None for a call of F.silu
    is_silu: bool


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return True


def gated_mlp(module: torch.nn.Module) -> GatedMLP | None:
    children = list(module.children())
    if len(children) > 4 or sum(isinstance(child, torch.nn.Linear) for child in children) not in (2, 3):
        return None
    in_training, in_evaluation = (_match(module, training) for training in (True, False))
    return in_training if in_training == in_evaluation else None


def _match(module: torch.nn.Module, training: bool) -> GatedMLP | None:
    stand_in = copy.copy(module)  # tracing runs the user's code, which may set attributes
    stand_in.training = training
    before = dict(vars(stand_in))
    try:
        x, *steps, output = _ChildTracer().trace(stand_in).nodes
    except Exception:  # whatever cannot be traced is more than this pattern
        return None
    if any(name not in before or before[name] is not value for name, value in vars(stand_in).items()):
        return None
    match output.args:
        case [fx.Node(op="call_module", args=[fx.Node(target=operator.mul) as product]) as down] if (
            not down.kwargs
        ):
            for activated, up in product.args, product.args[::-1]:
                match activated:
                    case fx.Node(args=[fx.Node() as gate]) if isinstance(up, fx.Node):
                        layers = _projections(x, gate, up)
                        if layers is not None and len(steps) == (7 if layers[0] == layers[1] else 5):
                            return _with_activation(module, (*layers, str(down.target)), activated)
    return None


def _projections(x: fx.Node, gate: fx.Node, up: fx.Node) -> tuple[str, str] | None:
    def projects(node: object) -> bool:
        return isinstance(node, fx.Node) and (node.op, node.args, node.kwargs) == ("call_module", (x,), {})

    if projects(gate) and projects(up) and gate.target != up.target:
        return str(gate.target), str(up.target)
    match gate, up:
        case (
            fx.Node(target=operator.getitem, args=[fx.Node(target="chunk") as halves, 0]),
            fx.Node(target=operator.getitem, args=[other, 1]),
        ) if other is halves and halves.op == "call_method":
            both, *options = *halves.args, *halves.kwargs.values()
            if options == [2, -1] and isinstance(both, fx.Node) and projects(both):
                return str(both.target), str(both.target)
    return None


def _with_activation(module: torch.nn.Module, layers: tuple[str, str, str], node: fx.Node) -> GatedMLP | None:
    if not all(name in module._modules for name in layers):
        return None
    if node.target is torch.nn.functional.silu:
        return GatedMLP(*layers, None, True)
    if node.op != "call_module" or node.kwargs or node.target not in module._modules:
        return None
    kind = type(module._modules[str(node.target)])
    if not kind.__module__.startswith(("torch.nn.modules.activation", "transformers.activations")):
        return None
    is_silu = kind.__name__ in ("SiLU", "SiLUActivation")
    return GatedMLP(*layers, str(node.target), is_silu) if is_silu or "GELU" in kind.__name__ else None
