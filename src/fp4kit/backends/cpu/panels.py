"""Many tokens: tokens and weights are expanded to float32 a panel at a time, and torch's BLAS multiplies."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from ...runtime import memory
from ...runtime.device import flushes_subnormals
from ..common import abi
from . import structs
from .calls import Call

# The most in a panel. With a gate, the scratch then takes 24 MiB.
TOKENS, ROWS, COLUMNS = 1024, 1024, 2048
_COLUMN_MULTIPLE = 256  # where kernels/decode.h can start
_ONEDNN_MODES = "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"
_CPU = torch.device("cpu")

# Takes the tensors of `abi.LinearArgs.pointers`, and each batch or group to multiply, with its tokens.
Multiply = Callable[[Sequence[torch.Tensor | None], Iterable[tuple[int, slice]]], None]


def pitch(columns: int) -> int:
    """Of expanded rows. The kernels write a vector past the end, and powers of two would share cache sets."""
    return columns + 16


def multiplier(p: abi.LinearArgs, gated: bool) -> tuple[Multiply, tuple[str, ...]]:
    """It may run only while `blas_is_exact`."""
    projections = 1 + gated
    tokens, rows = _even_step(p.m, TOKENS, 1), _even_step(p.n, ROWS, 16)
    columns = _even_step(p.k, COLUMNS, _COLUMN_MULTIPLE)
    expand_x = _expansion(p.x, tokens, columns)
    expand_w = [_expansion(projection.weights, rows, columns) for projection in p.projections[:projections]]
    arguments = structs.Finishing(p, abi.Strided(0, 4 * tokens * rows, 4 * rows, 4))
    slots = *arguments.product.pointers, arguments.sums
    finish = Call("panels", "finish", arguments, slots, tokens * rows)
    shapes = (tokens, pitch(columns)), (rows, pitch(columns)), (projections, tokens, rows)
    sizes = [math.prod(shape) for shape in shapes]
    # In one piece, which malloc keeps for the next call. It would give three back, to be faulted in again.
    new_scratch = memory.allocator((sum(sizes),), torch.float32, _CPU)

    def run(tensors: Sequence[torch.Tensor | None], parts: Iterable[tuple[int, slice]]) -> None:
        x, weights = tensors[:3], (tensors[3:6], tensors[7:10])
        x_panel, w_panel, sums = map(torch.Tensor.view, new_scratch().split(sizes), shapes)
        bands = (
            (batch, own.start + first, m)
            for batch, own in parts
            for first, m in _runs(own.stop - own.start, _even_step(own.stop - own.start, tokens, 1))
        )
        for (batch, token, m), (row, n) in itertools.product(bands, _runs(p.n, rows)):
            for k, count in _runs(p.k, columns):
                if row == 0 or p.k > columns:
                    expand_x(*x, x_panel, ending=(batch, token, m, k, count))
                a, b = x_panel[:m, :count], w_panel[:n, :count].T
                for expand, w, own in zip(expand_w, weights, sums[:, :m, :n], strict=False):
                    expand(*w, w_panel, ending=(batch, row, n, k, count))
                    own.addmm_(a, b, beta=int(k > 0))  # in place, which autocast leaves alone
            finish(*tensors, sums, ending=(batch, token, m, row, n))

    return run, (str(expand_w[0]), f"torch's matmul, on up to {tokens} x {rows} x {columns}", str(finish))


def blas_is_exact() -> bool:
    """Whether torch's matmul would leave its operands as they are."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    # On Arm, torch multiplies through oneDNN, which has a switch of its own.
    strict = all(os.environ.get(name, "").upper() in ("", "STRICT") for name in _ONEDNN_MODES)
    return precision in ("none", "ieee") and strict and not flushes_subnormals()


def _expansion(source: abi.Operand, rows: int, columns: int) -> Call:
    arguments = structs.Expansion(source, abi.Strided(0, 0, 4 * pitch(columns), 4))
    slots = *arguments.source.pointers, arguments.panel
    return Call("panels", "expand", arguments, slots, rows * columns)


def _even_step(size: int, most: int, multiple: int) -> int:
    """The length of the fewest equal runs that cover `size`."""
    step = -(-size // -(-size // most))
    return step + -step % multiple


def _runs(size: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(step, size - start)) for start in range(0, size, step))
