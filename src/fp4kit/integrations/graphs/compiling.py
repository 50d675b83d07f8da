"""Compiles the stretches of a trace that lie between its matmuls.

A compiler can fuse nothing across those anyway. A model's layers repeat the same few stretches, so this
compiles about one layer's code, where compiling the whole step would compile every layer's.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from . import fused_ops
from .tracing import Trace

_MATMULS = (
    torch.ops.fp4kit._linear.default,
    torch.ops.fp4kit._moe.default,
    torch.ops.aten.linear.default,
    fused_ops.attention,
    fused_ops.grouped_matmul,
)


def compiled(trace: Trace, options: dict[str, Any]) -> Callable[[], object]:
    """Rebuilds the trace's graph round calls of `torch.compile(stretch, **options)`."""
    graph = trace.graph
    names: dict[str, str] = {}
    modules: dict[str, Any] = {}
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for is_matmul, group in itertools.groupby(calls, lambda node: node.target in _MATMULS):
        nodes = list(group)
        if is_matmul or all(map(_is_view, nodes)):
            continue
        stretch, inputs, outputs = _extract(nodes)
        kind = f"{stretch.python_code('self').src}{[own.meta.get('value') for own in inputs]}"
        name = names.setdefault(kind, f"stretch_{len(names)}")
        if name not in modules:
            modules[name] = torch.compile(fx.GraphModule({}, stretch), **options)
        with graph.inserting_before(nodes[0]):
            call = graph.call_module(name, tuple(inputs))
            for index, output in enumerate(outputs):
                item = graph.call_function(operator.getitem, (call, index))
                item.meta = output.meta
                output.replace_all_uses_with(item)
        for node in reversed(nodes):
            graph.erase_node(node)
    # Without this, a stretch would be compiled once for parameters and again for other tensors.
    trace.inputs = {node: tensor.detach() for node, tensor in trace.inputs.items()}
    return trace.function(modules)


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _extract(nodes: list[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """Copies the nodes into a graph whose names do not depend on the layer."""
    inside = set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes if source not in inside)
    inputs = list(dict.fromkeys(sources))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(tuple(copies[node] for node in outputs))
    return graph, inputs, outputs
