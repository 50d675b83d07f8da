"""What a dialect provides."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...formats import NVFP4
from ..documents import Json
from ..experts import Stack
from ..matrix import Matrix
from ..shards import Shards
from ..stored_fp4 import StoredFP4

Tensors = dict[str, torch.Tensor]


class Scheme(NamedTuple):
    format: str
    quantizes_activations: bool


class Contents(NamedTuple):
    """What a config must say."""

    schemes: dict[Scheme, list[str]]  # the modules of each, the commonest first
    unquantized: list[str]


@dataclass(frozen=True)
class Writer:
    formats: Collection[str]
    # Both give tensors under their full keys: `matrix` without the bias, and `stack` with the biases,
    # or None for what it cannot hold.
    matrix: Callable[[Matrix], Tensors] | None
    stack: Callable[[Stack], Tensors | None] | None
    config: Callable[[Contents], Json]  # config.json's quantization_config
    side_files: Callable[[Contents], dict[str, Json]] = lambda contents: {}
    caveat: Callable[[Sequence[Matrix]], str | None] | None = None  # for those who take the files elsewhere
    only_experts_of: Collection[str] = ()  # with no `matrix`: the model types whose stacks it holds


@dataclass(frozen=True)
class Dialect:
    """Tensors are found by their own names, whatever a config says. A config can only refuse them."""

    name: str
    methods: tuple[str, ...]  # its values of quant_method
    find: Callable[[Shards], Iterable[StoredFP4]]
    # Why a quantization_config needs something that we do not implement, if it does.
    obstacle: Callable[[Json], str | None] = lambda config: None
    declares_mxfp4_activations: Callable[[Json], bool] = lambda config: False
    writer: Writer | None = None
    config_files: tuple[str, ...] = ()  # that it has beside config.json; they are checked, and never copied


def named(shards: Shards, suffix: str) -> Iterator[tuple[str, str]]:
    """Each key that has the suffix, after what precedes it."""
    return ((key.removesuffix(suffix), key) for key in shards if key.endswith(suffix))


def stored_scales(scales: torch.Tensor, format: str) -> torch.Tensor:
    """E8M0 is stored as plain bytes."""
    return scales.view(NVFP4.scale_dtype if format == NVFP4.name else torch.uint8)


def scalar(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")
