"""What the choice of a product's kernel depends on: its shape, and the GPU's capacity."""

from dataclasses import dataclass
from enum import IntEnum

MAX_CLUSTER = 8
_PARTIAL_SUMS_SHARE = 8  # the most that they may take, over the bytes of 16-bit tokens and outputs


class TokenSource(IntEnum):
    """How tokens become 16-bit operands; see kernels/tokens.cuh."""

    COPY_BFLOAT16 = 0
    COPY_FLOAT16 = 1
    EXPAND_FP4 = 2
    QUANTIZE_MXFP4 = 3

    @property
    def copies(self) -> bool:
        return self in (TokenSource.COPY_BFLOAT16, TokenSource.COPY_FLOAT16)


class Decoding(IntEnum):
    """See kernels/gemm_decode.cuh. All but the first need a pass over the tokens beforehand."""

    IN_ORDER = 0
    PERMUTED = 1
    FOLDED = 2


class Output(IntEnum):
    """See kernels/gemm_epilogue.cuh."""

    PLAIN_16_BITS = 0
    PLAIN_FLOAT32 = 1
    ANY_OUTPUT = 2


@dataclass(frozen=True)
class Shape:
    """A product's sizes, and what its operands allow."""

    batches: int
    tokens: int
    rows: int
    k: int
    projections: int = 1
    source: TokenSource = TokenSource.COPY_BFLOAT16
    decodings: tuple[Decoding, ...] = (Decoding.IN_ORDER, Decoding.PERMUTED)
    gemv_slot_bytes: int | None = 2304  # of one step in a warp's ring; None if gemv cannot take the scales
    streamable_tokens: bool = False  # see kernels/gemv_token_stream.cuh
    float32_out: bool = False
    plain_output: bool = True  # see kernels/gemm_schedule.cuh


@dataclass(frozen=True)
class Capacity:
    multiprocessors: int
    # By blocks to a cluster, at one block to an SM. A cluster must fit one group of SMs, so some stay idle.
    resident_blocks: dict[int, int]
    memory_bytes_per_us: float
    shared_bytes: int = 227 * 1024  # the most for one block

    @property
    def is_hopper(self) -> bool:
        """Only there do we use clusters, TMA and wgmma."""
        return 2 in self.resident_blocks

    def places(self, paired: bool) -> int:
        """How many of gemm's blocks, or pairs of them, run at once."""
        return self.resident_blocks[2] // 2 if paired else self.multiprocessors

    def shared_budget(self, blocks_per_sm: int) -> int:
        """The system takes one KiB of an SM's for each block."""
        return ((self.shared_bytes // 1024 + 1) // blocks_per_sm - 1) * 1024


def is_modest(shape: Shape, partial_bytes: int) -> bool:
    return partial_bytes <= _PARTIAL_SUMS_SHARE * 2 * shape.batches * shape.tokens * (shape.k + shape.rows)
