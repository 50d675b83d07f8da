"""A back end's answer to a problem: how to run it, how to explain it, and how to test it first."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from .problems import Problem

Result = TypeVar("Result")


@dataclass(frozen=True)
class Explanation:
    """Which kernel runs a call, and why."""

    backend: str
    kernel: str
    reason: str
    launches: tuple[str, ...] = ()
    in_fp8: bool = False  # whether the operands are rounded to FP8, as `activations="fp8"` permits

    def __str__(self) -> str:
        return "\n  ".join((f"{self.backend} {self.kernel}: {self.reason}", *self.launches))


class Sizes(NamedTuple):
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class SelfTest:
    """How to run the very kernels of a plan on a small problem of the same kind."""

    kernels: Hashable
    sizes: Sizes  # They must reach past the edges of the tiles, and suit any layout.
    plan: Callable[[Any], "Plan[Any, Any]"]
    mode: Hashable = None  # Kernels that can run in several ways are tested once in each.


@dataclass(frozen=True)
class Plan(Generic[Problem, Result]):
    """Solves every problem that has the shapes, strides, dtypes and alignment of the one it was made for.

    A plan holds no tensor.
    """

    run: Callable[[Problem], Result]
    explanation: Explanation
    self_test: SelfTest | None = None  # None if the project has run these kernels on this architecture
    provisional: bool = False  # A better plan may be possible later, so this one must not be cached.
    # Some plans of matmuls with an `out` can also run on bare tensors, of which they read only the addresses.
    # This takes those of each matmul in turn: x's, each projection's and `out`, with absent ones left out.
    # Its caller must see to it that no `out` overlaps another tensor.
    launch: Callable[..., None] | None = None
    # Whether `run` does nothing but allocate and call the CUDA back end's launches, which can be replayed.
    only_launches: bool = False
