"""Notes for our own loader, which are kept in a shard's metadata, where no other reader looks."""

import json
from collections.abc import Collection
from typing import NamedTuple

from ..errors import CheckpointError
from .json_io import parse_json
from .shards import Shards

_KEY = "fp4kit"


class Notes(NamedTuple):
    # The model had no place for these tensors when they were written, as for draft layers of any name. On
    # loading, any other tensor without a place means that the config does not fit, and is refused.
    left_out: frozenset[str] = frozenset()
    own_class: str | None = None  # This names the model's class, if its code is not in the checkpoint.


def as_metadata(left_out: Collection[str], own_class: str | None) -> dict[str, str]:
    if not left_out and own_class is None:
        return {}
    return {_KEY: json.dumps({"left_out": sorted(left_out), "own_class": own_class})}


def read_notes(shards: Shards) -> Notes:
    if _KEY not in shards.metadata:
        return Notes()
    origin = f"{shards.folder}: the metadata {_KEY!r}"
    match parse_json(shards.metadata[_KEY].encode(), origin):
        case {"left_out": list(keys), "own_class": str() | None as own_class}:
            return Notes(frozenset(map(str, keys)), own_class)
    raise CheckpointError(f"{origin} is not in the form that fp4kit writes")
