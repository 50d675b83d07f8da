"""Reads the source of an attention's `forward`, to tell whether it could change its input between q, k and v.

If it did, computing all three at once would be wrong. A check at run time cannot tell, because tensors have
no version counter in inference mode or under torch.compile.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

QKV = "q_proj", "k_proj", "v_proj"
_HARMLESS_BUILTINS = "len", "isinstance", "getattr", "hasattr"
_DEFERRED = ast.Lambda, ast.FunctionDef, ast.GeneratorExp


@functools.cache
def norms_between_projections(forward: Any) -> tuple[str, ...] | None:
    """Returns the norms that run between the projections, or None if other code there might write."""
    try:
        # The `if` lets a method's source keep its indentation.
        definition: Any = ast.parse(f"if True:\n{inspect.getsource(forward.__code__)}").body[0]
        steps = [list(ast.walk(step)) for step in _in_order(definition.body[0].body)]
    except (AttributeError, OSError, SyntaxError):
        return None
    places = [place for place, nodes in enumerate(steps) if any(_member(node) in QKV for node in nodes)]
    if not places:
        return None
    nodes = [node for step in steps[places[0] : places[-1] + 1] for node in step]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    projections = [call for call in calls if _member(call.func) in QKV]
    if len({_member(call.func) for call in projections}) < len(QKV) or any(map(_may_write, nodes)):
        return None
    inputs = {ast.dump(argument) for call in projections for argument in call.args}
    # Norms and rotary embeddings are trusted with the projections' results, but not with their input.
    elsewhere = [call for call in calls if inputs.isdisjoint(map(ast.dump, call.args))]
    norms = [call for call in elsewhere if "norm" in _member(call.func)]
    rotations = [call for call in elsewhere if ast.unparse(call.func) == "apply_rotary_pos_emb"]
    if not all(call in projections + norms + rotations or _only_reads(call) for call in calls):
        return None
    return tuple(sorted({_member(call.func) for call in norms}))


def _in_order(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """Flattens `if` statements, so that code after a branch's last projection does not count."""
    for statement in statements:
        if isinstance(statement, ast.If):
            yield statement.test
            yield from _in_order(statement.body + statement.orelse)
        else:
            yield statement


def _member(node: ast.AST) -> str:
    """Returns the name in `self.name`, or "" for any other expression."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return ""


def _may_write(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript | ast.Attribute):
        return not isinstance(node.ctx, ast.Load)
    return isinstance(node, (ast.AugAssign, *_DEFERRED))


def _only_reads(call: ast.Call) -> bool:
    """torch's functions and a tensor's methods write only if they end in an underscore or are given `out`."""
    if any(keyword.arg in ("out", None) for keyword in call.keywords) or _member(call.func):
        return False
    match call.func:
        case ast.Name(id=name):
            return name in _HARMLESS_BUILTINS
        case ast.Attribute(value=ast.Name(id="torch"), attr=name):
            return not name.endswith("_")
        case ast.Attribute(value=ast.Name(id="F") | ast.Attribute(attr="functional")):
            return False  # Many of these functions take `inplace`.
        case ast.Attribute(attr="get"):  # A decoder may ask its cache about a layer in this way.
            return True
        case ast.Attribute(attr=name):
            return hasattr(torch.Tensor, name) and not name.endswith("_")
    return False
