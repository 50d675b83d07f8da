"""What the public functions ask of a back end, and what a back end answers."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .tensor import FP4Tensor


class Gating(NamedTuple):
    """`g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + shift)`, where `g = min(gate, limit)`."""

    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


GATINGS = {"swiglu": Gating(), "gpt-oss": Gating(1.702, 7.0, 1.0)}


class Linear(NamedTuple):
    """`x w^T + bias`, or with `up`, `silu(x w^T + bias) * (x up^T + up_bias)`.

    With `offsets` it is "grouped": x is [M, K], and its rows up to each offset meet that matrix of w. Later
    rows give zeros. Offsets out of order or range raise on the CPU, and on a GPU make every output NaN.
    """

    x: torch.Tensor | FP4Tensor
    w: FP4Tensor
    bias: torch.Tensor | None = None
    up: FP4Tensor | None = None
    up_bias: torch.Tensor | None = None
    activations: str | None = None
    out_dtype: torch.dtype | None = None
    out: torch.Tensor | None = None
    allow_fp8: bool = False
    offsets: torch.Tensor | None = None
    gating: Gating | None = None  # only if grouped; None is plain SwiGLU

    @property
    def device(self) -> torch.device:
        return self.w.device

    @property
    def batch_axes(self) -> int:
        """Of x and of the result."""
        return self.w.ndim - 2 if self.offsets is None else 0

    @property
    def token_count(self) -> int:
        """M: of one entry in a batched product, and of all groups in a grouped one."""
        return math.prod(self.x.shape[self.batch_axes : -1])

    @property
    def tokens_format(self) -> str | None:
        """As they are multiplied; None for floats."""
        return self.x.format if isinstance(self.x, FP4Tensor) else self.activations

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.w.shape[-2])

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or float_dtype(self.x)


class LinearList(tuple[Linear, ...]):
    """Unrelated products on one device, of two NVFP4 matrices into a float16 `out`, with no other option.

    No `out` overlaps another tensor of the list. The result is the list of them.
    """

    __slots__ = ()


class MoE(NamedTuple):
    """A layer of experts. A "slot" is one entry of `ids`: a token's choice of an expert."""

    x: torch.Tensor | FP4Tensor
    gate: FP4Tensor
    up: FP4Tensor
    down: FP4Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_bias: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    gating: Gating = Gating()
    activations: str | None = None
    out_dtype: torch.dtype | None = None
    out: torch.Tensor | None = None

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.down.shape[-2])

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or float_dtype(self.x)


class Permute(NamedTuple):
    """Sorts the slots by expert, stably, and copies each one's token to its place.

    Slots without an expert come last. On the CPU, an id past the last expert raises.
    """

    x: torch.Tensor | FP4Tensor  # [..., K]; if FP4, in the plain layouts
    ids: torch.Tensor  # [..., top k]
    experts: int


class Permuted(NamedTuple):
    """All contiguous."""

    tokens: (
        torch.Tensor | FP4Tensor
    )  # [slots, K]. A global scale of one element is kept; others become [slots]
    offsets: torch.Tensor  # int32 [experts]
    positions: torch.Tensor  # int32 [slots]: each one's row of `tokens`


class Unpermute(NamedTuple):
    """Each token's sum of its slots' rows of `values` times their `weights`, in float32 and in their order.

    A slot with a negative id adds nothing, whatever its row and weight hold. One past the last expert adds
    NaN.
    """

    values: torch.Tensor  # float32 [slots, N], contiguous
    ids: torch.Tensor
    weights: torch.Tensor
    positions: torch.Tensor | None  # None if the rows are in the slots' order
    experts: int
    result_dtype: torch.dtype
    out: torch.Tensor | None = None

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.ids.shape[:-1], self.values.shape[-1])


def float_dtype(x: torch.Tensor | FP4Tensor) -> torch.dtype:
    """Of what is computed from these tokens, by default."""
    return torch.bfloat16 if isinstance(x, FP4Tensor) else x.dtype


class Quantization(NamedTuple):
    x: torch.Tensor
    format: str
    rule: str | None = None
    global_scale: torch.Tensor | None = None
    scale_layout: str = "plain"


class Dequantization(NamedTuple):
    q: FP4Tensor
    dtype: torch.dtype


@dataclass(frozen=True)
class Explanation:
    """Which kernel runs a call, and why."""

    backend: str
    kernel: str
    reason: str
    launches: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join((f"{self.backend} {self.kernel}: {self.reason}", *self.launches))


class Sizes(NamedTuple):
    tokens: int
    rows: int
    k: int


@dataclass(frozen=True)
class SelfTest:
    """How to run a plan's very kernels on a small problem of the same kind."""

    kernels: Hashable
    sizes: Sizes  # they must reach past the edges of tiles, and suit any layout
    plan: Callable[[Any], "Plan[Any, Any]"]
    mode: Hashable = None  # of running them, if they have several; each is tried


Problem = TypeVar("Problem")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Plan(Generic[Problem, Result]):
    """Solves every problem that has the shapes, strides, dtypes and alignment of the one it was made for.

    A plan holds no tensor.
    """

    run: Callable[[Problem], Result]
    explanation: Explanation
    self_test: SelfTest | None = None  # unless we have run its kernels on this architecture
    provisional: bool = False  # a better one may be had later, so it must not be kept
