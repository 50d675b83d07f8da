"""A compiler pass that turns an FP4 gate_up_proj and the SiluAndMul after it into one call of `swiglu`.

vLLM's models apply the activation themselves, so only the compiled graph shows that the two belong together.
"""

from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from .linear_op import OPERATOR, Arguments

_aten = torch.ops.aten
_ELEMENTWISE = {
    _aten.add.Tensor: "add",
    _aten.div.Tensor: "div",
    _aten.exp.default: "exp",
    _aten.mul.Tensor: "mul",
    _aten.neg.default: "neg",
    _aten.sigmoid.default: "sigmoid",
}
# Releases of torch decompose SiLU in one of these two ways.
_SWIGLUS = (
    ("mul", ("div", "gate", ("add", ("exp", ("neg", "gate")), 1)), "up"),
    ("mul", ("mul", "gate", ("sigmoid", "gate")), "up"),
)
_MAX_DEPTH = 8  # This is more than either has, with its casts.


def install() -> bool:
    """Adds the pass through Inductor's hook, unless the user has put one there. Returns whether it will run.

    vLLM has such a hook too, but its Transformers back end reads that before it builds any layer.
    """
    if inductor_config.post_grad_custom_pre_pass is None:
        inductor_config.post_grad_custom_pre_pass = FuseSwiGLU()
    return isinstance(inductor_config.post_grad_custom_pre_pass, FuseSwiGLU)


class FuseSwiGLU(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        linears = graph.find_nodes(op="call_function", target=OPERATOR)
        for linear in linears:
            whole = _view_of(linear) or linear
            if (result := _swiglu_of(whole)) is None:
                continue
            with graph.inserting_before(whole):
                arguments = Arguments._make(linear.args)._replace(gated=True)
                fused = graph.call_function(OPERATOR, tuple(arguments))
                both = linear.meta["val"]
                fused.meta["val"] = both.new_empty((*both.shape[:-1], both.shape[-1] // 2))
                if whole is not linear:
                    sizes = *whole.args[1][:-1], both.shape[-1] // 2
                    fused = graph.call_function(whole.target, (fused, sizes))
                    fused.meta["val"] = result.meta["val"]
            result.replace_all_uses_with(fused)
        if linears:  # Every graph of the process comes here.
            graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        """The compiler's caches are keyed by this."""
        return get_hash_for_files((__file__,))


def _view_of(linear: Node) -> Any:
    """vLLM's Transformers back end gives the result an axis for the batch, by such a view."""
    view = next(iter(linear.users), None)
    if (
        len(linear.users) != 1
        or view is None
        or view.target not in (_aten.view.default, _aten.reshape.default)
    ):
        return None
    widths = view.meta["val"].shape[-1], linear.meta["val"].shape[-1]
    return view if all(type(width) is int for width in widths) and widths[0] == widths[1] else None


def _swiglu_of(whole: Node) -> Node | None:
    """The node that holds SwiGLU of the two halves of this result, if nothing else reads the result."""
    halves = {user: _half(user, whole.meta["val"]) for user in whole.users}
    if len(halves) != 2 or set(halves.values()) != {"gate", "up"}:
        return None
    dtype = whole.meta["val"].dtype

    def expression(value: Any, depth: int = 0) -> Any:
        if not isinstance(value, Node) or value.kwargs or depth > _MAX_DEPTH:
            return value
        if value in halves:
            return halves[value]
        if value.target is torch.ops.prims.convert_element_type.default:
            keeps_precision = value.args[1] in (dtype, torch.float32)
            return expression(value.args[0], depth + 1) if keeps_precision else value
        if value.target in _ELEMENTWISE:
            return _ELEMENTWISE[value.target], *(expression(each, depth + 1) for each in value.args)
        return value

    (up,) = (node for node, half in halves.items() if half == "up")
    matches = (user for user in up.users if expression(user) in _SWIGLUS and user.meta["val"].dtype == dtype)
    return next(matches, None) if len(up.users) == 1 else None


def _half(node: Node, whole: torch.Tensor) -> str | None:
    """Says whether a node is the first or the second half of the columns."""
    if node.target is not _aten.slice.Tensor or len(node.args) != 4:
        return None
    arguments: Any = node.args
    _, axis, start, end = arguments
    n = whole.shape[-1]
    if axis not in (-1, whole.ndim - 1) or not all(type(each) is int for each in (start, end, n)) or n % 2:
        return None
    return {range(n // 2): "gate", range(n // 2, n): "up"}.get(range(n)[slice(start, end)])
