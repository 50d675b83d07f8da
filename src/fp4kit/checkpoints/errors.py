"""The error that refuses a checkpoint, and helpers for its messages."""

from collections.abc import Collection
from itertools import islice

_KEPT_AT_EACH_END = 1000


class CheckpointError(ValueError):
    """A checkpoint is refused. The message names the file, and the tensor or setting."""

    def __init__(self, message: str) -> None:
        if len(message) > 3 * _KEPT_AT_EACH_END:  # A message may quote a huge value from the file.
            message = f"{message[:_KEPT_AT_EACH_END]} ... {message[-_KEPT_AT_EACH_END:]}"
        super().__init__(message)


def check_limit(origin: object, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise CheckpointError(f"{origin} has {count:,} {what}, over the limit of {limit:,}")


def some_of(names: Collection[str]) -> str:
    shown = ", ".join(islice(names, 3))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
