"""Compares a new graph's logits with those of the same step in the plain loop."""

from typing import Any

import torch

from ....nn.base import FP4Module
from ...graphs.fingerprint import restoring_attributes
from ...graphs.lookups import Lookups
from ...graphs.tracing import CannotCapture
from ...graphs.watching import watch
from . import static_cache
from .trust import is_trusted

# In 16 bits, rounding alone moves the logits of a random Llama-8B by 6%. Quantized activations amplify
# rounding in any dtype.
_MOST_ERROR, _MOST_FLOAT32_ERROR = 0.2, 1e-3
# A graph may also differ by this many times what the model's own rounding does to its logits.
_NOISE_FACTOR = 3


def check_against_model(
    logits: torch.Tensor, model: Any, arguments: dict[str, Any], cache_name: str, lookups: Lookups
) -> None:
    """The step does not advance the cache that is among the arguments."""

    def step(factor: float = 1) -> Any:
        cache = static_cache.fork(arguments[cache_name], factor)
        with restoring_attributes(model):
            return model(**arguments | {cache_name: cache}, return_dict=True).logits[:, -1].float()

    # This step runs code that the traced one does not, such as the methods of the dynamic cache.
    expected = watch(step, is_trusted, lookups)
    error = _distance(logits, expected)
    quantizes = any(isinstance(own, FP4Module) and own.activations for own in model.modules())
    if error <= (_MOST_ERROR if quantizes or model.dtype.itemsize < 4 else _MOST_FLOAT32_ERROR):
        return
    # Where rounding changes the choice of experts, it can move the logits much further. Changing the last
    # bit of the cache shows how far.
    epsilon = torch.finfo(model.dtype).eps
    if not any(error <= _NOISE_FACTOR * _distance(step(1 + own), expected) for own in (epsilon, -epsilon)):
        raise CannotCapture(f"a graph's logits differed from the model's by {error:.1%}")


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative error of a row. It leaves out the tokens that the model forbids altogether."""
    is_forbidden = (found == expected) & (expected.abs() > 1e30)
    found, expected = found.masked_fill(is_forbidden, 0), expected.masked_fill(is_forbidden, 0)
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())
