"""Records what each matrix multiplies during calibration, and computes statistics of that."""

import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..layers import ExpertsLayer

_HELD_OUT = 8  # One token in this many is held out.
_CHUNK_ELEMENTS = 1 << 24
_LONGEST_TOKEN = 4.0  # This is a multiple of the median length.


@dataclass(eq=False)
class Inputs:
    """The tokens that some matrices multiply. They stay on the host, and are read in chunks."""

    parts: list[torch.Tensor]  # Each is [tokens, K]. Joining them would take as much memory again.
    device: torch.device
    shares: torch.Tensor | None = None  # These are the routing weights of an expert's tokens.

    @property
    def count(self) -> int:
        return sum(map(len, self.parts))

    @property
    def fitted(self) -> int:
        """The number of tokens that the weights are fitted to. The rest, at the end, are held out."""
        return self.count - self.count // _HELD_OUT

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[torch.Tensor]:
        """Yields those tokens on the device, in float32. If there are none, it yields one empty chunk."""
        end = self.count if end is None else end
        part_starts = list(itertools.accumulate(map(len, self.parts), initial=0))
        for first in range(start, max(end, start + 1), self._chunk_rows):
            last = min(first + self._chunk_rows, end)
            pieces = [
                part[max(first - at, 0) : last - at].to(self.device, non_blocking=part.is_pinned())
                for part, at in zip(self.parts, part_starts, strict=False)
                if at <= last and first <= at + len(part)
            ]
            yield torch.cat(pieces).float()

    def held_out(self) -> Iterator[torch.Tensor]:
        return self.chunks(self.fitted)

    @functools.cached_property
    def maxima(self) -> torch.Tensor:
        """Each column's largest magnitude."""
        return torch.stack([chunk.abs().amax(0) for chunk in self.chunks()]).amax(0)

    @functools.cached_property
    def energies(self) -> torch.Tensor:
        """The Hessian's diagonal."""
        return torch.stack([chunk.square().sum(0) for chunk in self._weighted()]).sum(0)

    def hessian(self) -> torch.Tensor:
        k = self.parts[0].shape[1]
        total = torch.zeros(k, k, dtype=torch.float32, device=self.device)
        for chunk in self._weighted():
            total.addmm_(chunk.T, chunk)
        return total

    def _weighted(self) -> Iterator[torch.Tensor]:
        weights = self._token_weights.split(self._chunk_rows)
        for chunk, own in zip(self.chunks(end=self.fitted), weights, strict=True):
            yield chunk * own[:, None]

    @functools.cached_property
    def _token_weights(self) -> torch.Tensor:
        """Scales the tokens to about unit length, and caps the longest.

        An attention sink can be thousands of times longer than other tokens, and would drown them out.
        """
        lengths = torch.cat([chunk.norm(dim=1) for chunk in self.chunks(end=self.fitted)])
        usual = lengths.where(lengths > 0, torch.nan).nanmedian().nan_to_num(1.0)
        weights = 1 / (lengths / _LONGEST_TOKEN).clamp(min=usual)
        return weights if self.shares is None else weights * self.shares[: self.fitted].to(weights)

    @property
    def _chunk_rows(self) -> int:
        return max(_CHUNK_ELEMENTS // self.parts[0].shape[1], 1)


class Recorder:
    """Keeps copies of the arguments of each layer's calls."""

    def __init__(self) -> None:
        self.calls: dict[str, list[list[torch.Tensor]]] = defaultdict(list)
        self.devices: dict[str, torch.device] = {}
        self._last: tuple[Any, Any, list[torch.Tensor]] = None, None, []

    def record(self, path: str, arguments: list[torch.Tensor], masks: list[Any]) -> None:
        """Takes the tokens, and for experts their ids and weights. The masks may tell which are padding."""
        x = arguments[0]
        # Layers that take the same tensor, as q, k and v do, share one copy and so one Hessian.
        state = len(arguments), None if x.is_inference() else x._version
        if x is not self._last[0] or state != self._last[1] or x.is_inference() or len(arguments) > 1:
            rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in arguments]
            if (kept := _not_padding(masks, len(rows[0]))) is not None:
                rows = [own[kept.to(own.device)] for own in rows]
            if not rows[0].isfinite().all():
                raise ValueError(f"the calibration data gives {path or 'the model'} inputs with NaN or Inf")
            self._last = x, state, [_host_copy(own) for own in rows]
        self.calls[path].append(self._last[2])
        self.devices[path] = x.device

    def pop_linear(self, paths: list[str]) -> dict[str, Inputs]:
        shared: dict[tuple[int, ...], Inputs] = {}
        calls = {path: self.calls.pop(path) for path in paths}
        for path, own in calls.items():
            if (key := tuple(map(id, own))) not in shared:
                shared[key] = Inputs([x for x, *_ in own], self.devices[path])
        return {path: shared[tuple(map(id, own))] for path, own in calls.items()}

    def pop_experts(self, path: str, layer: ExpertsLayer) -> Iterator[dict[str, Inputs]]:
        """Yields the inputs of one expert's matrices at a time, by name."""
        calls = self.calls.pop(path)
        device = self.devices[path]
        count = len(layer.projections["down"])
        if layer.routed:
            x, ids, shares = map(torch.cat, zip(*calls, strict=True))
        for expert in range(count):
            if layer.routed:
                token, slot = (ids == expert).nonzero(as_tuple=True)
                inputs = Inputs([x[token]], device, shares[token, slot])
            else:  # Every expert gets every token, and those that are not routed to it are zero.
                tokens = torch.cat([own.chunk(count)[expert] for own, *_ in calls])
                inputs = Inputs([tokens[tokens.any(1)]], device)
            matrices = {role: stack[expert] for role, stack in layer.projections.items()}
            down = matrices.pop("down")
            hidden = _hidden(inputs, matrices, layer.activation)
            if not hidden.isfinite().all():
                raise ValueError(f"the calibration data gives {down.name} inputs with NaN or Inf")
            yield {m.name: inputs for m in matrices.values()} | {
                down.name: Inputs([hidden], device, inputs.shares)
            }


def arguments_of(module: torch.nn.Module, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Lists the tensors that a call passes, in the order of the signature."""
    given = inspect.signature(module.forward).bind(*args, **kwargs).args
    return [value for value in given if isinstance(value, torch.Tensor)]


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Pinned memory is several times quicker for a GPU to read, and torch reuses it for the next layer."""
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)


def _not_padding(masks: list[Any], count: int) -> torch.Tensor | None:
    """Keeps a token if any mask of the right size does. If a mask is missing, it could keep them all."""
    if not all(isinstance(mask, torch.Tensor) and mask.dim() == 2 for mask in masks):
        return None
    fitting = [mask.flatten() != 0 for mask in masks if mask.numel() == count]
    return torch.stack(fitting).any(0) if fitting else None


def _hidden(inputs: Inputs, matrices: Mapping[str, Any], activation: Any) -> torch.Tensor:
    """Computes what an expert's down projection multiplies, which no hook can see."""

    def floats(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(inputs.device, torch.float32)

    operands = [(floats(m.whole()), m.bias and floats(m.bias())) for m in matrices.values()]
    chunks = (
        activation.forward(*(torch.nn.functional.linear(x, *own) for own in operands))
        for x in inputs.chunks()
    )
    return torch.cat([chunk.cpu() for chunk in chunks])
