"""Reads the experts of gpt-oss and Llama 4 with fp4kit's own reader, and hides them from vLLM.

Producers store these models' experts transposed, interleaved, stacked or apart. vLLM's models know only some
of those layouts, and drop the scales of the others.
"""

import functools
import re
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.models.utils import extract_layer_index

from ...checkpoints import experts
from ...checkpoints.errors import CheckpointError
from ...checkpoints.files import folder
from ...checkpoints.matrix import Matrix
from ...checkpoints.reader import Checkpoint
from .expert_loader import BIAS, DOWN, GATE, UP, ExpertLoader
from .scheme import SCALES, Scheme

_ROLES = {"gate": GATE, "up": UP, "down": DOWN}


class StackedExperts:
    def __init__(self, model: str, interleaved: bool) -> None:
        self._model = model
        self._interleaved = interleaved
        self._hub_options: dict[str, Any] = {}
        self._patterns: list[re.Pattern[str]] = []
        self._has_loaded = False

    def claim(self, prefix: str) -> None:
        """Takes on the experts of one layer. vLLM builds every layer before it loads any."""
        config = get_current_vllm_config()
        is_target = config.model_config.model == self._model
        revision = config.model_config.revision if is_target else None
        self._hub_options = {"revision": revision, "cache_dir": config.load_config.download_dir}
        self._patterns.append(_pattern(prefix))

    def hidden_tensors(self) -> list[re.Pattern[str]]:
        """Patterns for the tensors that vLLM must not load. It asks for them whenever it loads weights."""
        if self._has_loaded:
            raise CheckpointError(f"fp4kit cannot reload the experts of {self._model}, so restart the server")
        return self._patterns

    def load(self, loader: ExpertLoader, scheme: Scheme, inner: int, hidden: int) -> None:
        self._has_loaded = True
        if scheme.is_dummy:
            return
        pattern = _pattern(scheme.prefix)
        share = slice(loader.inner.start, loader.inner.stop)
        for matrix in self._matrices:
            name = experts.parse(matrix.name)
            if name is None or not pattern.search(matrix.name):
                continue
            role = _ROLES[name.role]
            shape = (hidden, inner) if role == DOWN else (inner, hidden)
            if (matrix.format, matrix.shape) != (scheme.format.name, shape):
                raise matrix.fault(f"must be {scheme.format.name} of the shape {list(shape)}, by the config")
            if (expert := loader.local_expert(name.expert)) is not None:
                part = matrix.part(columns=share) if role == DOWN else matrix.part(share)
                for key, tensor in _tensors(part, scheme).items():
                    loader.store(role, key, expert, tensor)

    @functools.cached_property
    def _matrices(self) -> list[Matrix]:
        checkpoint = Checkpoint(folder.find(self._model, **self._hub_options))
        fp4 = (matrix for matrix in checkpoint.matrices.values() if matrix.is_fp4)
        return list(experts.unfused(fp4, self._interleaved))


def _pattern(prefix: str) -> re.Pattern[str]:
    """vLLM and checkpoints agree on a layer's number, but not on the names before it."""
    return re.compile(rf"(^|\.)layers\.{extract_layer_index(prefix)}\.\w+\.experts\.")


def _tensors(matrix: Matrix, scheme: Scheme) -> dict[str, torch.Tensor]:
    q = matrix.whole()
    tensors = {scheme.names.codes: q.codes, SCALES: q.scales}
    if q.global_scale is not None:
        tensors[scheme.names.global_scale] = q.global_scale
    if matrix.activation_scale is not None:
        tensors[scheme.names.activation_scale] = torch.tensor(matrix.activation_scale, dtype=torch.float32)
    if matrix.bias is not None:
        tensors[BIAS] = matrix.bias()
    return tensors
