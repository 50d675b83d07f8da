"""The problems that the public functions pose to a back end, and the named parts that they are made of.

Each argument is declared here and nowhere else in Python. The operators' schemas (ops/schema.py) and the keys
of the plan cache are derived from these fields, so a new option is one more field of a `Prologue` or an
`Epilogue`. Read fields by name, never by position.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from .formats import FP8
from .tensor import FP4Tensor

Problem = TypeVar("Problem")


class Projection(NamedTuple):
    """The weights of `x w^T + bias`, with their bias."""

    w: FP4Tensor
    bias: torch.Tensor | None = None


class Prologue(NamedTuple):
    """How the activations may be rounded on their way into a matmul."""

    activations: str | None = None  # the FP4 format to which a float x is quantized
    activation_rule: str | None = None  # None stands for that format's default rule
    allow_fp8: bool = False
    # This stands for `activations="fp8"`. It is a permission, so a back end that ignores it is still right.
    fp8_activations: bool = False

    @classmethod
    def of(cls, activations: str | None, rule: str | None = None, allow_fp8: bool = False) -> "Prologue":
        """The prologue that the public options stand for. They are not checked yet."""
        if isinstance(activations, str) and activations == FP8:
            return cls(None, rule, allow_fp8, True)
        return cls(activations, rule, allow_fp8)

    @property
    def public_activations(self) -> str | None:
        """The option `activations`, as the caller gave it."""
        return FP8 if self.fp8_activations else self.activations

    @property
    def needs_own_pass(self) -> bool:
        """Whether x must be quantized before the matmul, even for a kernel that can quantize it.

        Those kernels know only MXFP4's rule "even", and NVFP4's global scale needs all of x first.
        """
        return self.activations == "nvfp4" or self.activation_rule not in (None, "even")

    def quantization(self, x: torch.Tensor | FP4Tensor, scale_layout: str = "plain") -> "Quantization":
        """The problem of quantizing x in a pass of its own."""
        assert isinstance(x, torch.Tensor)
        assert self.activations is not None
        return Quantization(x, self.activations, self.activation_rule, scale_layout=scale_layout)


class Gating(NamedTuple):
    """`g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + shift)`, where `g = min(gate, limit)`."""

    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


GATINGS = {"swiglu": Gating(), "gpt-oss": Gating(1.702, 7.0, 1.0)}


class Epilogue(NamedTuple):
    """How the float32 accumulators become the result."""

    out_dtype: torch.dtype | None = None  # None stands for `float_dtype(x)`
    gating: Gating | None = None  # None stands for plain SwiGLU; only the kernels for experts take another


# Building a part costs host time, so the calls that give no option share these two.
DEFAULT_PROLOGUE = Prologue()
DEFAULT_EPILOGUE = Epilogue()


class Linear(NamedTuple):
    """`x w^T + bias`. With `up`, `projection` is the gate, and the result is `silu(gate(x)) * up(x)`.

    With `offsets` it is a grouped GEMM: x is [M, K], and its rows up to each offset are multiplied by that
    matrix of w. Later rows give zeros. Offsets that are out of order or out of range raise on the CPU, and on
    a GPU they make every output NaN.
    """

    x: torch.Tensor | FP4Tensor
    projection: Projection
    up: Projection | None = None
    prologue: Prologue = DEFAULT_PROLOGUE
    epilogue: Epilogue = DEFAULT_EPILOGUE
    offsets: torch.Tensor | None = None
    out: torch.Tensor | None = None

    @property
    def w(self) -> FP4Tensor:
        """The weights, or the gate's. Those of `up` have the same shape and format."""
        return self.projection.w

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.projection,) if self.up is None else (self.projection, self.up)

    @property
    def gated(self) -> bool:
        return self.up is not None

    @property
    def grouped(self) -> bool:
        return self.offsets is not None

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def batch_axes(self) -> int:
        """How many leading axes of x, and of the result, select a matrix of w."""
        return self.w.ndim - 2 if self.offsets is None else 0

    @property
    def m(self) -> int:
        """The rows of x in one entry of a batch, or in all the groups together."""
        return math.prod(self.x.shape[self.batch_axes : -1])

    @property
    def x_format(self) -> str | None:
        """The FP4 format in which x is multiplied, or None if it stays a float tensor."""
        return self.x.format if isinstance(self.x, FP4Tensor) else self.prologue.activations

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.w.shape[-2])

    @property
    def result_dtype(self) -> torch.dtype:
        return self.epilogue.out_dtype or float_dtype(self.x)


class LinearList(tuple[Linear, ...]):
    """Unrelated matmuls on one device, each of two NVFP4 matrices into a float16 `out`, with no other option.

    No `out` overlaps another tensor of the list. The result is the list of the outputs.
    """

    __slots__ = ()

    @property
    def device(self) -> torch.device:
        return self[0].device


class MoE(NamedTuple):
    """A mixture-of-experts layer. A "slot" is one entry of `ids`: one of a token's top k choices."""

    x: torch.Tensor | FP4Tensor
    gate: Projection
    up: Projection
    down: Projection
    ids: torch.Tensor
    weights: torch.Tensor
    prologue: Prologue = DEFAULT_PROLOGUE
    epilogue: Epilogue = DEFAULT_EPILOGUE
    out: torch.Tensor | None = None

    @property
    def experts(self) -> int:
        return self.gate.w.shape[0]

    @property
    def may_round_slots(self) -> bool:
        """Whether each slot's result may be rounded to bfloat16 before the weighted sum."""
        return isinstance(self.x, torch.Tensor) and self.x.dtype == self.result_dtype == torch.bfloat16

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.down.w.shape[-2])

    @property
    def result_dtype(self) -> torch.dtype:
        return self.epilogue.out_dtype or float_dtype(self.x)


class Permute(NamedTuple):
    """Sorts the slots by expert with a stable sort, and copies each slot's token to its sorted position.

    Slots without an expert come last. On the CPU, an id past the last expert raises.
    """

    x: torch.Tensor | FP4Tensor  # [..., K]; an FP4Tensor has the plain layouts
    ids: torch.Tensor  # [..., top k]
    experts: int

    @property
    def device(self) -> torch.device:
        return self.x.device


class Permuted(NamedTuple):
    """The result of a `Permute`. All its tensors are contiguous."""

    # [slots, K]. A global scale of one element is kept as it is, and any other becomes [slots].
    tokens: torch.Tensor | FP4Tensor
    offsets: torch.Tensor  # int32 [experts]: where each expert's rows end
    positions: torch.Tensor  # int32 [slots]: each slot's row of `tokens`


class Unpermute(NamedTuple):
    """For each token, adds up its slots' rows of `values` times their `weights`, in float32 and in order.

    A slot with a negative id adds nothing, whatever its row and weight hold. An id past the last expert adds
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
    def device(self) -> torch.device:
        return self.values.device

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.ids.shape[:-1], self.values.shape[-1])


class InputGradient(NamedTuple):
    """`gradient w`, batched or grouped as the forward pass was."""

    gradient: torch.Tensor
    w: FP4Tensor
    offsets: torch.Tensor | None
    result_dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.gradient.device

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.gradient.shape[:-1], self.w.shape[-1])

    @property
    def has_row_scales(self) -> bool:
        """Whether the global scale may differ among the rows of a matrix, which the product sums over."""
        return self.w.global_scale is not None and math.prod(self.w.global_scale.shape[-1:]) > 1


class Quantization(NamedTuple):
    x: torch.Tensor
    format: str
    rule: str | None = None
    global_scale: torch.Tensor | None = None
    scale_layout: str = "plain"

    @property
    def device(self) -> torch.device:
        return self.x.device


class Dequantization(NamedTuple):
    q: FP4Tensor
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.q.device


def float_dtype(x: torch.Tensor | FP4Tensor) -> torch.dtype:
    """The default dtype of what is computed from x."""
    return torch.bfloat16 if isinstance(x, FP4Tensor) else x.dtype


def operands(problem: Iterable[Any]) -> Iterator[torch.Tensor | FP4Tensor]:
    """Every tensor and FP4Tensor of a problem, those inside its parts too."""
    for value in problem:
        if isinstance(value, torch.Tensor | FP4Tensor):
            yield value
        elif isinstance(value, Projection | Linear):
            yield from operands(value)


def map_operands(function: Callable[[Any], Any], problem: Problem) -> Problem:
    """The same problem, with each of its `operands` replaced by what `function` makes of it."""

    def mapped(value: Any) -> Any:
        if isinstance(value, torch.Tensor | FP4Tensor):
            return function(value)
        return map_operands(function, value) if isinstance(value, Projection | Linear) else value

    values = map(mapped, problem)  # type: ignore[call-overload]
    return LinearList(values) if isinstance(problem, LinearList) else type(problem)(*values)  # type: ignore[return-value]
