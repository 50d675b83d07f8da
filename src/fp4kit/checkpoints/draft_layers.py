"""Draft layers, also called multi-token prediction (MTP), which only speculative decoding runs."""

import copy
import re
from collections.abc import Collection, Iterator

from .files.json_io import Json, objects

_NAME = re.compile(r"(^|[._-])(mtp|nextn|draft|eagle|medusa)(\d*)([._-]|$)")
_NUMBERED_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]{1,9})\.")
# Only a draft layer has these modules, which join the next token's embedding with the hidden state.
_OWN_MODULES = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head)\.")
_COUNT = re.compile(r"(\w+_)?(mtp|nextn)_(\w+_)?(layers|modules)|use_mtp")


def has_draft_name(name: str) -> bool:
    return _NAME.search(name) is not None


def find_keys(keys: Collection[str], config: Json) -> set[str]:
    """Returns the keys of draft layers, which have a telling name or are numbered past the last layer."""
    text = nested if isinstance(nested := config.get("text_config"), dict) else config
    found = {key for key in keys if has_draft_name(key)}
    if not isinstance(depth := text.get("num_hidden_layers"), int):
        return found
    numbers = {key: int(match[1]) for key in keys if (match := _NUMBERED_LAYER.search(key))}
    declared = max((holder[name] for holder, name in _counts(config)), default=0)
    marked = {number for key, number in numbers.items() if _OWN_MODULES.search(key)}
    return found | {
        key
        for key, number in numbers.items()
        if number >= depth and (number < depth + declared or number in marked)
    }


def removed_from_config(config: Json) -> Json:
    """Returns a config that declares no draft layers, so that a server does not look for their weights."""
    config = copy.deepcopy(config)
    for holder, name in list(_counts(config)):
        holder[name] = type(holder[name])(0)
    return config


def _counts(config: Json) -> Iterator[tuple[Json, str]]:
    for holder in objects(config):
        for name, count in holder.items():
            if isinstance(count, int) and _COUNT.fullmatch(name):
                yield holder, name
