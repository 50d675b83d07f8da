"""Replaces runs of small operators in a trace with torch's fused ones.

In a graph each launch costs over a microsecond however little it does, and a Llama layer makes about 40 of
them round its four matmuls. The rules match arithmetic, and know no model. Each replacement computes the same
formula, and differs only in where it rounds.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from . import fused_ops
from .tracing import Trace, Value, arguments

aten = torch.ops.aten
_CASTS = aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.type_as.default


class Call(NamedTuple):
    """A replacement. Among its arguments may be further calls, which layers then share if they are equal."""

    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]


Rule = Callable[[Node], Call | None]


def rewrite(trace: Trace, rules: Sequence[Rule]) -> None:
    _share_equal_nodes(trace.graph)
    # Going backwards meets the largest match first, and then the nodes that it has left unused.
    for node in reversed(list(trace.graph.nodes)):
        if node.meta.get("has_effect"):
            continue
        if node.users and "value" in node.meta:
            call = next(filter(None, (rule(node) for rule in rules)), None)
            if call is not None and _is_safe(node, call):
                with trace.graph.inserting_before(node):
                    replacement = _insert(trace.graph, call, node.meta["time"])
                replacement.meta["value"] = _value(node)
                node.replace_all_uses_with(replacement)
        if not node.users:
            trace.inputs.pop(node, None)
            trace.graph.erase_node(node)
    _share_equal_nodes(trace.graph)


def rms_norm(node: Node) -> Call | None:
    """Matches `x * rsqrt(mean(x ** 2) + eps)` in float32, with any casts and weight round it."""
    inner = _uncast(node)
    for normalized, weight in (inner, None), *_factors(inner):
        if (found := _normalized(_uncast(normalized))) is None:
            continue
        wide, eps = found
        x, dtype, size = _of_dtype(wide, _value(node).dtype), _value(node).dtype, _value(wide).shape[-1:]
        if weight is not None:
            weight = _of_dtype(weight, dtype)
            if weight is None or _value(weight).shape != size:
                return None
        return None if x is None else Call(fused_ops.rms_norm, (x, weight, eps))
    return None


def rotary_embedding(node: Node) -> Call | None:
    """Matches the two usual ways to rotate the halves of each head, for a single token."""
    if (found := _rotation_by_sum(node) or _rotation_by_halves(node)) is None:
        return None
    x, cos, sin = map(_value, found)
    is_one_token = len(x.shape) == len(cos.shape) == 4 and (x.shape[2], *cos.shape[1:3]) == (1, 1, 1)
    if not is_one_token or x.shape != _value(node).shape or cos.shape != sin.shape:
        return None
    # A float32 matmul may be allowed to round its operands.
    is_exact = x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision != "tf32"
    if not is_exact or not x.dtype == cos.dtype == sin.dtype:
        return None
    return Call(fused_ops.rotate, (found[0], Call(fused_ops.rotation_matrix, (*found[1:], x.shape[-1]))))


def grouped_attention(node: Node) -> Call | None:
    """Matches masked attention for a single token, so that heads share their keys without copying them."""
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    given = arguments(node.target, node.args, node.kwargs)
    q, k, v, mask = given["query"], given["key"], given["value"], given["attn_mask"]
    if mask is None or given["is_causal"] or len(_value(q).shape) != 4 or _value(mask).shape[1:-1] != (1, 1):
        return None
    if (keys := _unrepeated(k)) is not None and (values := _unrepeated(v)) is not None:
        k, v = keys, values
    batch, heads = _value(q).shape[:2]
    if _value(k).shape[:-1] != _value(v).shape[:-1] or _value(k).shape[:-3] != (batch,):
        return None
    if heads % _value(k).shape[1]:
        return None
    additive = Call(fused_ops.additive_mask, (mask, _value(q).dtype))
    return Call(fused_ops.attention, (q, k, v, additive, given["scale"]))


def grouped_matmul(node: Node) -> Call | None:
    """Does the same for the two matmuls of an attention that is written out."""
    if node.target is not aten.matmul.default:
        return None
    a, b = _inputs(node)
    is_transposed = b.target is aten.transpose.int and set(b.args[1:]) in ({2, 3}, {-1, -2})
    if (shared := _unrepeated(_inputs(b)[0] if is_transposed else b)) is None:
        return None
    if _value(a).shape[:-2] != _value(b).shape[:-2]:
        return None
    return Call(fused_ops.grouped_matmul, (a, shared, is_transposed))


# A compiler fuses the norms and rotations with their neighbours, which is better still.
BEFORE_COMPILING = grouped_attention, grouped_matmul
ALL = (*BEFORE_COMPILING, rms_norm, rotary_embedding)


def _value(node: Node) -> Value:
    return node.meta["value"]


def _inputs(node: Node) -> Any:
    return node.args


def _operands(node: Any, target: Any) -> Any:
    """The arguments of the node if it is a call of that operator without options, and otherwise nothing."""
    return node.args if isinstance(node, Node) and node.target is target and not node.kwargs else ()


def _either_order(node: Any, target: Any) -> list[tuple[Node, Node]]:
    match _operands(node, target):
        case Node() as a, Node() as b:
            return [(a, b), (b, a)]
    return []


def _factors(node: Any) -> list[tuple[Node, Node]]:
    return _either_order(node, aten.mul.Tensor)


def _uncast(node: Node) -> Node:
    if node.target in _CASTS and _value(node).dtype.is_floating_point:
        return _inputs(node)[0]
    return node


def _of_dtype(node: Node, dtype: torch.dtype) -> Node | None:
    """The node if it has that dtype, or else the tensor of that dtype from which it was widened."""
    if _value(node).dtype == dtype:
        return node
    return (
        _uncast(node) if (_value(node).dtype, _value(_uncast(node)).dtype) == (torch.float32, dtype) else None
    )


def _normalized(node: Node) -> tuple[Node, float] | None:
    for x, factor in _factors(node):
        match _operands(factor, aten.rsqrt.default) or _operands(factor, aten.pow.Tensor_Scalar):
            case [total] | [total, -0.5]:
                match _operands(total, aten.add.Tensor):
                    case mean, float(eps):
                        match _operands(mean, aten.mean.dim):
                            case square, [-1], True if _operands(square, aten.pow.Tensor_Scalar) == (x, 2):
                                return (x, eps) if _value(x).dtype == torch.float32 else None
    return None


def _half(node: Any) -> tuple[Node, int] | None:
    """Returns x and 0 or 1 if the node is that half of x's last axis."""
    match _operands(node, operator.getitem):
        case chunks, index if _operands(chunks, aten.chunk.default)[1:] == (2, -1):
            x = _inputs(chunks)[0]
            return (x, index) if _value(x).shape[-1] % 2 == 0 else None
    match _operands(node, aten.slice.Tensor):
        case x, axis, start, _ if axis in (-1, len(_value(x).shape) - 1):
            size = _value(node).shape[-1]
            if 2 * size == _value(x).shape[-1] and start in (0, size):
                return x, int(start > 0)
    return None


def _joined(node: Any) -> Any:
    match _operands(node, aten.cat.default):
        case [first, second], -1:
            return first, second
    return None, None


def _rotation_by_sum(node: Node) -> tuple[Node, Node, Node] | None:
    """Matches `x * cos + cat(-second, first) * sin`."""
    for straight, turned in _either_order(node, aten.add.Tensor):
        for swapped, sin in _factors(turned):
            negated, first = _joined(swapped)
            for x, cos in _factors(straight):
                halves = [_half(first), *map(_half, _operands(negated, aten.neg.default))]
                if halves == [(x, 0), (x, 1)] and _value(cos).shape[-1:] == _value(x).shape[-1:]:
                    return x, cos, sin
    return None


def _rotation_by_halves(node: Node) -> tuple[Node, Node, Node] | None:
    """Matches `cat(first * cos - second * sin, second * cos + first * sin)`."""
    difference, total = _joined(node)
    products = *_operands(difference, aten.sub.Tensor), *_operands(total, aten.add.Tensor)
    match [_operands(product, aten.mul.Tensor) for product in products]:
        case [first, Node() as cos], [second, Node() as sin], *others if others == [
            (second, cos),
            (first, sin),
        ]:
            half = _half(first)
            is_whole = half is not None and (half[1], _half(second)) == (0, (half[0], 1))
            if half is not None and is_whole and _value(cos).shape[-1:] == _value(first).shape[-1:]:
                return half[0], cos, sin
    return None


def _unrepeated(node: Node) -> Node | None:
    """Matches `x[:, :, None].expand(...).reshape(...)`, which repeats each head of x, and returns x."""
    match _operands(node, aten.reshape.default):
        case expanded, _ if expanded.target is aten.expand.default:
            match _operands(_unsliced(_inputs(expanded)[0]), aten.unsqueeze.default):
                case x, 2 if len(shape := _value(x).shape) == 4:
                    repeats = _value(expanded).shape[2]
                    is_repeat = _value(expanded).shape == (*shape[:2], repeats, *shape[2:])
                    if is_repeat and _value(node).shape == (shape[0], shape[1] * repeats, *shape[2:]):
                        return _unsliced(x)
    return None


def _unsliced(node: Node) -> Node:
    """Skips the slices that select everything."""
    while node.target is aten.slice.Tensor and _value(node).shape == _value(_inputs(node)[0]).shape:
        node = _inputs(node)[0]
    return node


def _leaves(call: Call) -> Iterator[Node]:
    for argument in call.args:
        if isinstance(argument, Call):
            yield from _leaves(argument)
        elif isinstance(argument, Node):
            yield argument


def _writes(node: Node) -> list[int]:
    return _value(node).writes if "value" in node.meta else []


def _is_written(node: Node, after: int, before: int) -> bool:
    return any(after <= time < before for time in _writes(node))


def _is_safe(node: Node, call: Call) -> bool:
    """Returns whether no write in place can tell the call from the operators that it replaces."""
    leaves, replaced = set(_leaves(call)), [node]
    for step in replaced:
        # The second argument of a cast only lends its dtype.
        sources = step.all_input_nodes[:1] if step.target in _CASTS else step.all_input_nodes
        replaced += [own for own in sources if own not in leaves and own not in replaced]
    start, end = min(own.meta["time"] for own in replaced), node.meta["time"]
    if any(_is_written(own, start, end) for own in (*leaves, *replaced)):
        return False
    # The call's result is contiguous, so an operator that used to copy the node may now return a view of it.
    return _value(node).is_contiguous or not any(map(_writes, (node, *node.users)))


def _insert(graph: fx.Graph, call: Call, time: int) -> Node:
    args = tuple(_insert(graph, own, time) if isinstance(own, Call) else own for own in call.args)
    node = graph.call_function(call.function, args)
    node.meta["time"] = time
    return node


def _share_equal_nodes(graph: fx.Graph) -> None:
    """Eliminates common subexpressions, where neither the operands nor the results are written to."""
    earlier: dict[tuple[Any, str], Node] = {}
    for node in list(graph.nodes):
        parts = node.users if "value" not in node.meta else ()  # These are the items of a tuple.
        if node.op != "call_function" or node.meta.get("has_effect") or any(map(_writes, (node, *parts))):
            continue
        key = node.target, f"{node.args}{node.kwargs}"
        twin = earlier.get(key)
        if twin is None or any(
            _is_written(own, twin.meta["time"], node.meta["time"]) for own in node.all_input_nodes
        ):
            earlier[key] = node
        else:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
