"""Recognizes gated MLPs by tracing their `forward`. Names are not enough, as many add a clamp or a factor."""

import copy
import dis
import operator
from typing import NamedTuple

import torch
from torch import fx

from ..overrides import Method

# Apart from its children, the `forward` of a gated MLP may mention only these names.
_OTHER_NAMES = "torch", "nn", "functional", "F", "silu", "chunk"


class GatedMLP(NamedTuple):
    """The names of the children in `down(activation(gate(x)) * up(x))`."""

    gate: str
    up: str  # It equals `gate` if they are the two halves of one layer.
    down: str
    activation: str | None  # It is None for a call of F.silu.
    is_silu: bool


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return True


def gated_mlp(module: torch.nn.Module) -> GatedMLP | None:
    """Returns the roles of the children if `forward` is exactly a gated MLP, with SiLU or a GELU."""
    # A fused module's `forward` is ours, and is not traced.
    if isinstance(known := vars(module).get("_mlp"), GatedMLP):
        silu = vars(module)["_silu"]
        is_same = silu is None or type(module._modules.get(str(known.activation))) is silu.kind
        return known if is_same else None
    children = list(module.children())
    if len(children) > 4 or sum(isinstance(child, torch.nn.Linear) for child in children) not in (2, 3):
        return None
    if Method(type(module)).is_replaced() or not _is_fixed_formula(module):
        return None
    try:
        x, *steps, output = _ChildTracer().trace(copy.copy(module)).nodes
    except Exception:  # A `forward` that cannot be traced does more than this pattern.
        return None
    match output.args:
        case [fx.Node(op="call_module", args=[fx.Node(target=operator.mul) as product]) as down] if (
            not down.kwargs
        ):
            for activated, up in product.args, product.args[::-1]:
                match activated:
                    case fx.Node(args=[fx.Node() as gate]) if isinstance(up, fx.Node):
                        layers = _projections(x, gate, up)
                        # The steps are gate, up, activation, multiply and down. With one layer for gate
                        # and up, a chunk and two indexings take the second layer's place.
                        if layers is not None and len(steps) == (7 if layers[0] == layers[1] else 5):
                            return _with_activation(module, (*layers, str(down.target)), activated)
    return None


def _is_fixed_formula(module: torch.nn.Module) -> bool:
    """Returns whether `forward` has no branch, reads no setting and stores no attribute.

    A trace would show only one branch, with the settings of that moment and without side effects.
    """
    code = getattr(type(module).forward, "__code__", None)
    if code is None or code.co_freevars or not set(code.co_names) <= {*module._modules, *_OTHER_NAMES}:
        return False
    opnames = (step.opname for step in dis.get_instructions(code))
    return not any("JUMP" in name or name == "STORE_ATTR" for name in opnames)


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
