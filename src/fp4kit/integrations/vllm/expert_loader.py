"""Creates the parameters of FP4 experts, and fills them with this rank's share of each expert.

The names and shapes are those that vLLM's models expect: "w13" holds gate and then up, and "w2" holds down.
vLLM's loader for them would cut inside a block, and treats scales by the name of the method's class.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...backends.common.counting import ceil_div
from ...core.problems import Projection
from ...core.tensor import FP4Tensor
from .scheme import SCALES, Scheme

BIAS = "bias"
# vLLM's names for the three projections.
ROLES = GATE, UP, DOWN = "w1", "w3", "w2"
# Shares are multiples of this, as MXFP4 and most GPU kernels need. vLLM cuts gpt-oss's experts likewise.
_SHARE_UNIT = 32


def inner_share(moe: Any) -> int:
    """How much of the inner size each rank holds. Zeros fill what the last ranks lack."""
    return _SHARE_UNIT * ceil_div(moe.intermediate_size, _SHARE_UNIT * moe.tp_size)


class ExpertLoader:
    def __init__(self, layer: Any, scheme: Scheme, interleaved: bool) -> None:
        """With `interleaved`, the rows of gate and up alternate, as they do in gpt-oss's files."""
        self._layer = layer
        self._moe = moe = layer.moe_config
        self._scheme = scheme
        self._interleaved = interleaved
        share = inner_share(moe)
        self.inner = range(moe.intermediate_size)[moe.tp_rank * share :][:share]
        self._multiplied: list[str] = []  # These parameters are what `projections` views.
        self._addresses: list[int] = []
        self._projections: list[Projection] = []

    def create_parameters(self, experts: int, dtype: torch.dtype) -> None:
        scheme, hidden, share = self._scheme, self._moe.hidden_dim, inner_share(self._moe)
        for stack, n, k, projections in ("w13", 2 * share, hidden, (2,)), ("w2", hidden, share, ()):
            tensors = {
                name: torch.zeros(experts, n, k // scheme.columns_per_byte(name), dtype=torch.uint8)
                for name in (scheme.names.codes, SCALES)
            }
            for name in scheme.scalars:
                tensors[name] = torch.full((experts, *projections), torch.nan, dtype=torch.float32)
            if self._moe.has_bias:
                tensors[BIAS] = torch.zeros(experts, n, dtype=dtype)
            for name, data in tensors.items():
                parameter: Any = torch.nn.Parameter(data, requires_grad=False)
                parameter.weight_loader = self._weight_loader(name)
                self._layer.register_parameter(f"{stack}_{name}", parameter)
                if name not in scheme.scalars or name == scheme.names.global_scale:
                    self._multiplied.append(f"{stack}_{name}")
        for role in ROLES:
            self._unpadded(self.tensor(role, SCALES), role, SCALES).fill_(scheme.nan_byte)

    def clear_the_rest(self) -> None:
        """Zeroes what this rank must not add to the result. A reload leaves anything there."""
        padding = range(len(self.inner), inner_share(self._moe))
        for role in ROLES:
            for name in self._scheme.names.codes, SCALES:
                self._cut(self.tensor(role, name), role, name, padding).zero_()
        if self._moe.has_bias:
            for role in GATE, UP:
                self._cut(self.tensor(role, BIAS), role, BIAS, padding).zero_()
            # The ranks' results are added up, so only one of them may add down's bias.
            if self._moe.tp_rank > 0:
                self.tensor(DOWN, BIAS).zero_()

    def parameters(self) -> list[torch.Tensor]:
        """The parameters that `projections` views. `getattr` would take several times as long."""
        return [self._layer._parameters[name] for name in self._multiplied]

    def projections(self) -> list[Projection]:
        """Gate, up and down, as views of the parameters.

        Making the views takes longer than launching the layer's kernels. So they are made again only if vLLM
        has moved or replaced a parameter, as it does when it offloads or reloads weights.
        """
        if torch.compiler.is_compiling():
            return [self._projection(role) for role in ROLES]
        addresses = [*map(torch.Tensor.data_ptr, self.parameters())]
        if addresses != self._addresses:
            self._projections = [self._projection(role) for role in ROLES]
            self._addresses = addresses
        return self._projections

    def forget_projections(self) -> None:
        """The views would keep weights on the GPU that vLLM is about to offload."""
        self._addresses = []
        self._projections = []

    def tensor(self, role: str, name: str) -> Any:
        """A view of one projection's part of a parameter, for all experts. It is None if there is none."""
        parameter = getattr(self._layer, f"{'w2' if role == DOWN else 'w13'}_{name}", None)
        return None if parameter is None else self._part(parameter.data, role, name)

    def local_expert(self, expert: int) -> int | None:
        local = self._layer.expert_map_manager.map_global_to_local(expert)
        return None if local < 0 else int(local)

    def store(self, role: str, name: str, local_expert: int, share: torch.Tensor) -> None:
        self._store(self.tensor(role, name), role, name, local_expert, share)

    def _projection(self, role: str) -> Projection:
        scheme = self._scheme
        global_scale = (
            self.tensor(role, scheme.names.global_scale)[:, None] if scheme.has_global_scale else None
        )
        codes, scales = self.tensor(role, scheme.names.codes), self.tensor(role, SCALES)
        w = FP4Tensor._unchecked(codes, scales, scheme.format.name, global_scale)
        return Projection(w, self.tensor(role, BIAS))

    def _weight_loader(self, name: str) -> Callable[..., bool]:
        """vLLM inspects a loader's name and arguments, so it must be a function with those of its own."""

        def weight_loader(
            param: torch.Tensor,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> bool:
            if expert_id is None:
                self._load_stack(name, param.data, loaded_weight, weight_name)
                return True
            if shard_id not in ROLES:
                raise self._scheme.fault(f"vLLM's model loads {weight_name} as the unknown {shard_id!r}")
            if (expert := self.local_expert(expert_id)) is None:
                return False
            share = self._share(shard_id, name, loaded_weight, weight_name)
            self._store(self._part(param.data, shard_id, name), shard_id, name, expert, share)
            return True

        vars(weight_loader)["supports_moe_loading"] = True
        return weight_loader

    def _share(self, role: str, name: str, stored: torch.Tensor, weight_name: str) -> torch.Tensor:
        """Checks one expert's tensor, and returns this rank's part of it."""
        n, k = self._moe.intermediate_size, self._moe.hidden_dim
        n, k = (k, n) if role == DOWN else (n, k)
        tensor = stored if name == BIAS else self._scheme.received(name, stored, k)
        if name in self._scheme.scalars:
            return tensor
        if tensor.shape[: 1 if name == BIAS else -1] != (n,):
            raise self._scheme.fault(f"{weight_name} must have {n} rows, got {list(tensor.shape)}")
        return self._cut(tensor, role, name, self.inner)

    def _load_stack(self, name: str, data: torch.Tensor, stack: torch.Tensor, weight_name: str) -> None:
        """vLLM's gpt-oss hands over all experts at once, and has cut them for this rank already."""
        if weight_name.endswith(f"w2_{name}"):
            k, target = len(self.inner), self._unpadded(data, DOWN, name)
        else:
            k, target = self._moe.hidden_dim, data[:, : 2 * len(self.inner)]
        stack = stack if name == BIAS else self._scheme.received(name, stack, k)
        if stack.shape != target.shape:
            raise self._scheme.fault(f"{weight_name} must be {list(target.shape)}, got {list(stack.shape)}")
        target.copy_(stack)

    def _store(self, part: torch.Tensor, role: str, name: str, expert: int, share: torch.Tensor) -> None:
        target = self._unpadded(part, role, name)[expert]
        target.copy_(share.view(torch.uint8) if name == SCALES else share)

    def _part(self, data: torch.Tensor, role: str, name: str) -> torch.Tensor:
        if role == DOWN:
            return data
        index = int(role == UP)
        if name in self._scheme.scalars:
            return data[:, index]
        return data[:, index::2] if self._interleaved else data.chunk(2, 1)[index]

    def _unpadded(self, part: torch.Tensor, role: str, name: str) -> torch.Tensor:
        if name in self._scheme.scalars:
            return part
        return self._cut(part, role, name, range(len(self.inner)))

    def _cut(self, tensor: torch.Tensor, role: str, name: str, inner: range) -> torch.Tensor:
        """Takes a range of the inner size, from the tensor of one expert or of all."""
        if name == BIAS:
            return tensor if role == DOWN else tensor[..., inner.start : inner.stop]
        if role != DOWN:
            return tensor[..., inner.start : inner.stop, :]
        columns = self._scheme.columns_per_byte(name)
        return tensor[..., inner.start // columns : inner.stop // columns]
