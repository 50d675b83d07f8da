"""Parses and writes the JSON of configs, indexes and metadata."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, check_limit
from . import limits

Json = dict[str, Any]


def parse_json(text: bytes, origin: str) -> Json:
    # A comma or a bracket precedes each value, and a parsed value takes up to 30 times its text's size.
    check_limit(origin, sum(map(text.count, b",[{")), "values", limits.JSON_VALUES)
    too_deep = CheckpointError(f"{origin} is nested deeper than the limit of {limits.JSON_DEPTH}")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, got {type(document).__name__}")
    level: list[Any] = [document]
    for _ in range(limits.JSON_DEPTH):
        level = [child for node in level for child in _containers(node)]
    if level:
        raise too_deep
    return document


def write_json(path: Path, document: Json) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def objects(setting: Any) -> Iterator[Json]:
    """Yields every JSON object in a setting, at any depth, in the file's order."""
    waiting = _containers([setting])
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
        waiting += reversed(_containers(node))


def _containers(node: Json | list[Any]) -> list[Any]:
    children = node.values() if isinstance(node, dict) else node
    return [child for child in children if isinstance(child, (dict, list))]


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key!r} twice")
    return members
