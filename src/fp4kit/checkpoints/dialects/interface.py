"""What a dialect provides."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...core.formats import NVFP4
from ..experts import Stack
from ..files.json_io import Json
from ..files.shards import Shards
from ..fp8_scales import KVCache
from ..matrix import Matrix
from ..stored_fp4 import StoredFP4

Tensors = dict[str, torch.Tensor]
TOWER_REGEX, TOWER_GLOB = r"re:(.*\.)?{}\..*", "*{}.*"


class Scheme(NamedTuple):
    format: str
    activations: str | None  # "nvfp4", "mxfp4" or FP8, if they are quantized


class Contents(NamedTuple):
    """What a config must say."""

    schemes: dict[Scheme, list[str]]  # the modules of each, the commonest first
    unquantized: list[str]
    dense_experts: dict[str, int]  # the modules whose experts are all dense, and how many each has
    dense_towers: list[str]  # their own names, without a path
    kv_cache: KVCache | None

    def excluded(self, tower_pattern: str) -> list[str]:
        """The pattern, once a tower's name is put in, matches all that lies in the tower."""
        return sorted({*self.unquantized, *self.dense_experts, *map(tower_pattern.format, self.dense_towers)})


@dataclass(frozen=True)
class Writer:
    formats: Collection[str]
    # Both give tensors under their full keys: `matrix` without the bias, and `stack` with the biases,
    # or None for what it cannot hold.
    matrix: Callable[[Matrix], Tensors] | None
    stack: Callable[[Stack], Tensors | None] | None
    config: Callable[[Contents], Json]  # config.json's quantization_config
    side_files: Callable[[Contents], dict[str, Json]] = lambda contents: {}
    # The key of a KV cache's scale, from the attention's name and "q", "k" or "v". None if it declares none.
    kv_scale: Callable[[str, str], str] | None = None
    scalars_are_vectors: bool = False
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
    kv_cache: Callable[[Json], KVCache | None] = lambda config: None
    writer: Writer | None = None
    config_files: tuple[str, ...] = ()  # that it has beside config.json; they are checked, and never copied


def named(shards: Shards, suffix: str) -> Iterator[tuple[str, str]]:
    """Each key that has the suffix, after what precedes it."""
    return ((key.removesuffix(suffix), key) for key in shards if key.endswith(suffix))


def is_head(name: str) -> bool:
    """Whether it is a language model's output layer, which servers do not count as a linear one."""
    return name.rpartition(".")[2] in ("lm_head", "embed_out", "proj_out") or name in ("output", "head")


def stored_scales(scales: torch.Tensor, format: str) -> torch.Tensor:
    """E8M0 is stored as plain bytes."""
    return scales.view(NVFP4.scale_dtype if format == NVFP4.name else torch.uint8)


def scalar(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")
