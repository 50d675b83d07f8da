"""The GEMM for large M. kernels/panels.c packs both operands to float32, and torch's BLAS multiplies them.

They are packed a "panel" at a time, which is a block of rows and columns, so that the scratch stays small.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator

import torch

from ...core.problems import Linear
from ...runtime import memory
from ...runtime.device import flushes_subnormals
from ..common import abi, linear_plans
from ..common.counting import ceil_div
from . import structs
from .calls import Call

# These are the largest sizes of a panel. With gating, the scratch then takes 24 MiB.
MAX_M, MAX_N, MAX_K = 1024, 1024, 2048
_K_MULTIPLE = 256  # kernels/decode.h can start a row only at such a column.
_ONEDNN_MODES = "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"


def pitch(columns: int) -> int:
    """The floats from one packed row to the next.

    The kernels write up to a vector past a row's end. The padding also keeps rows out of the same cache sets.
    """
    return columns + 16


def blas_is_exact() -> bool:
    """Whether torch's matmul would now use its float32 operands as they are, without rounding or flushing."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    # On Arm, torch multiplies through oneDNN, which has a switch of its own.
    strict = all(os.environ.get(name, "").upper() in ("", "STRICT") for name in _ONEDNN_MODES)
    return precision in ("none", "ieee") and strict and not flushes_subnormals()


class PanelGemm:
    """It may be called only while `blas_is_exact`."""

    def __init__(self, args: abi.LinearArgs, gated: bool) -> None:
        projections = args.projections[: 1 + gated]
        self._n = args.n
        self._k = args.k
        self._block_m = m = _even_size(args.m, MAX_M)
        self._block_n = n = _even_size(args.n, MAX_N, multiple=16)
        self._block_k = k = _even_size(args.k, MAX_K, _K_MULTIPLE)

        self._pack_x = _pack_call(args.x, m, k)
        self._pack_weights = [_pack_call(projection.weights, n, k) for projection in projections]
        arguments = structs.Epilogue(args, acc=abi.Strided(batch=4 * m * n, row=4 * n, column=4))
        self._epilogue = Call(
            "panels", "epilogue", arguments, (*arguments.linear.pointers, arguments.acc), m * n
        )
        self.launches = (
            str(self._pack_weights[0]),
            f"torch's matmul, on up to {m} x {n} x {k}",
            str(self._epilogue),
        )

        # The scratch holds a panel of x, a panel of weights, and the accumulators. It is one allocation,
        # which malloc keeps for the next call. Three would go back to the system, and be faulted in again.
        self._shapes = (m, pitch(k)), (n, pitch(k)), (len(projections), m, n)
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._new_scratch = memory.allocator((sum(self._sizes),), torch.float32, torch.device("cpu"))

    def __call__(self, problem: Linear, out: torch.Tensor, work: Iterable[tuple[int, slice]]) -> None:
        """`work` pairs entries of the batch, or groups, with their rows of x. `problem` has no offsets."""
        x_tensors = abi.tensors(problem.x)
        w_tensors = [abi.tensors(projection.w) for projection in problem.projections]
        all_tensors = linear_plans.tensors(problem, out)
        x_panel, w_panel, acc = map(torch.Tensor.view, self._new_scratch().split(self._sizes), self._shapes)
        m_blocks = (
            (batch, rows.start + first, m)
            for batch, rows in work
            for first, m in _blocks(rows.stop - rows.start, _even_size(rows.stop - rows.start, self._block_m))
        )
        for (batch, first_m, m), (first_n, n) in itertools.product(m_blocks, _blocks(self._n, self._block_n)):
            for first_k, k in _blocks(self._k, self._block_k):
                # If one panel covers all of K, that of x stays valid while the weights pass by.
                if first_n == 0 or self._k > self._block_k:
                    self._pack_x(
                        *x_tensors,
                        x_panel,
                        batch=batch,
                        first_row=first_m,
                        rows=m,
                        first_k=first_k,
                        columns=k,
                    )
                a = x_panel[:m, :k]
                b = w_panel[:n, :k].T
                for pack, w, c in zip(self._pack_weights, w_tensors, acc[:, :m, :n], strict=True):
                    pack(*w, w_panel, batch=batch, first_row=first_n, rows=n, first_k=first_k, columns=k)
                    c.addmm_(a, b, beta=int(first_k > 0))  # Autocast leaves an in-place op alone.
            self._epilogue(*all_tensors, acc, batch=batch, first_m=first_m, m=m, first_n=first_n, n=n)


def _pack_call(source: abi.Operand, rows: int, columns: int) -> Call:
    arguments = structs.Pack(source, panel=abi.Strided(row=4 * pitch(columns), column=4))
    return Call("panels", "pack", arguments, (*arguments.source.pointers, arguments.panel), rows * columns)


def _even_size(total: int, largest: int, multiple: int = 1) -> int:
    """Returns the size of the fewest equal blocks that cover `total`, rounded up to a multiple."""
    size = ceil_div(total, ceil_div(total, largest))
    return ceil_div(size, multiple) * multiple


def _blocks(total: int, size: int) -> Iterator[tuple[int, int]]:
    """Yields the start and the length of each block."""
    return ((start, min(size, total - start)) for start in range(0, total, size))
