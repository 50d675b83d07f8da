"""How a checkpoint is refused."""

from collections.abc import Collection
from itertools import islice


class CheckpointError(ValueError):
    """Its message names the file, and the tensor or setting."""


def some_of(names: Collection[str]) -> str:
    shown = ", ".join(islice(names, 3))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
