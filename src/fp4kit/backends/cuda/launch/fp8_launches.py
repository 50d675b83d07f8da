"""Sets up kernels/fp8/fp8_prepare.cu, which comes before every matmul on FP8 tensor cores."""

import itertools
from collections.abc import Iterator

import torch

from ....runtime import memory
from ...common import abi
from ...common.abi import FLOAT_KINDS, Kind, Layout
from ...common.counting import ceil_div
from ..jit.compiler import Kernel
from ..jit.driver import Launch
from .structs import Divisor, Fp8Scales, Fp8Scan, Fp8Tokens

_SCALE_ALIGNMENTS = {Layout.PLAIN: (16, 4, 2), Layout.CUBLAS: (4, 2), Layout.AITER: ()}
_MIN_THREADS, _MAX_THREADS = 128, 512
# A thread holds so many vectors of 8 values. On an H200, twice as many are quicker for tokens above this K.
_VECTORS, _LONG_K = 4, 8192


class Preparation:
    """Converts x, whose batch has `x_batches` entries, to the FP8 type `kind`, and scans the weights."""

    def __init__(
        self, p: abi.LinearArgs, x_batches: int, gated: bool, kind: Kind, device: torch.device
    ) -> None:
        p = abi.LinearArgs.from_buffer_copy(p)
        self.columns = 128 * ceil_div(p.k, 128)
        has_batches = x_batches > 1  # In a grouped GEMM, every group reads the same x.
        self.x = abi.Strided(0, has_batches * p.m * self.columns, self.columns, 1)
        row_bytes = 8 * (1 + gated)
        self.scales = Fp8Scales(
            tokens=abi.Strided(0, has_batches * 4 * p.m, 4, 4),
            rows=abi.Strided(0, p.n * row_bytes, row_bytes, 8),
        )
        self._new_x = memory.allocator((x_batches * p.m, self.columns), torch.uint8, device)
        self._new_token_scales = memory.allocator((x_batches * p.m,), torch.float32, device)
        self._new_row_scales = memory.allocator((p.batches * p.n, row_bytes), torch.uint8, device)

        aligned = bool(p.x.kind != Kind.MXFP4 and p.x.vectorized)
        vectors = _vectors(kind, aligned, p.k)
        passes = ceil_div(self.columns, 8 * vectors * _MAX_THREADS)
        needed = ceil_div(self.columns, 8 * vectors * passes)
        token_threads = 32 * ceil_div(needed, 32) if needed > 32 else max(16, 1 << (needed - 1).bit_length())
        cta_tokens = max(1, _MIN_THREADS // token_threads)
        threads = cta_tokens * token_threads
        tokens = Fp8Tokens(
            self.x, abi.Strided(), Divisor.of(p.m), Divisor.of(token_threads), x_batches * p.m, passes
        )
        scales, scan = Fp8Scales.from_buffer_copy(self.scales), _scan(p, gated, threads)
        self.launch = Launch(
            _kernel(Kind(p.x.kind), kind, aligned, vectors),
            device,
            (p, tokens, scales, scan),
            (*p.pointers[:-1], tokens.offsets, tokens.values, scales.tokens, scales.rows),
            blocks=scan.ctas + ceil_div(tokens.count, cta_tokens),
            threads=threads,
        )
        self._inputs = len(p.pointers) - 1

    def __call__(self, tensors: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor, ...]:
        """Takes the tensors of a `Runner`, and returns x in FP8, the token scales and the row scales."""
        offsets = tensors[self._inputs + 1] if len(tensors) > self._inputs + 1 else None
        prepared = self._new_x(), self._new_token_scales(), self._new_row_scales()
        self.launch(*tensors[: self._inputs], offsets, *prepared)
        return prepared


def kernels() -> Iterator[Kernel]:
    for x_kind, kind, aligned in itertools.product(FLOAT_KINDS, (Kind.E5M2, Kind.E4M3), (True, False)):
        if (x_kind, kind) != (Kind.FLOAT32, Kind.E4M3):
            choices = sorted({_vectors(kind, aligned, k) for k in (_LONG_K, 2 * _LONG_K)})
            yield from (_kernel(x_kind, kind, aligned, vectors) for vectors in choices)
    yield _kernel(Kind.MXFP4, Kind.E5M2, False, _VECTORS)


def _vectors(kind: Kind, aligned: bool, k: int) -> int:
    """Only the leanest variant has the registers for more."""
    return 2 * _VECTORS if kind is Kind.E4M3 and aligned and k > _LONG_K else _VECTORS


def _kernel(x_kind: Kind, kind: Kind, aligned: bool, vectors: int) -> Kernel:
    return Kernel.of("fp8_prepare", x_kind=x_kind, kind=kind, aligned=aligned, vectors=vectors)


def _scan(p: abi.LinearArgs, gated: bool, threads: int) -> Fp8Scan:
    blocks = p.k // (16 if p.projections[0].weights.kind == Kind.NVFP4 else 32)
    # A short row has fewer lanes, so that each still has several loads in flight.
    lanes = 1 if blocks <= 32 else 2 if blocks <= 64 else 4
    ctas = ceil_div(p.batches * p.n * lanes, threads)

    def alignment(w: abi.Operand) -> int:
        choices = _SCALE_ALIGNMENTS[Layout(w.scale_layout)]
        return next((each for each in choices if blocks % each == 0 and w.scales.rows_aligned(each)), 1)

    return Fp8Scan(
        lanes=Divisor.of(lanes),
        batch_rows=Divisor.of(p.n),
        rows=p.batches * p.n,
        projection_ctas=ctas,
        ctas=(1 + gated) * ctas,
        alignments=tuple(alignment(projection.weights) for projection in p.projections),
    )
