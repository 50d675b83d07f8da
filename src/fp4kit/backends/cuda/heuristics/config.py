"""What the choice of a matmul's kernel depends on: the matmul's shape, and the GPU's capacity."""

from dataclasses import dataclass, field, replace
from enum import IntEnum

from ...common.counting import m_bucket

MAX_CLUSTER = 8
# A workspace of partial sums may be this many times as large as x and the output together, in 16 bits.
_MAX_WORKSPACE_RATIO = 8
REMEMBERED_CHOICES = 8192  # This is enough for every bucket of M of two dozen shapes of layer.


class XSource(IntEnum):
    """How the activations become a 16-bit operand. Mirrors kernels/common/activations.cuh."""

    COPY_BFLOAT16 = 0
    COPY_FLOAT16 = 1
    EXPAND_FP4 = 2
    QUANTIZE_MXFP4 = 3

    @property
    def copies(self) -> bool:
        return self in (XSource.COPY_BFLOAT16, XSource.COPY_FLOAT16)


class Decoding(IntEnum):
    """How gemm decodes its weights. Mirrors kernels/gemm/weight_decoder.cuh.

    IN_ORDER takes x as it is stored. The others need a pass over x first, which reorders it along K.
    """

    IN_ORDER = 0
    INTERLEAVED = 1
    TO_FP8 = 2


class Output(IntEnum):
    """Which epilogue can store an output. Mirrors kernels/gemm/epilogue.cuh."""

    PLAIN_16_BITS = 0
    PLAIN_FLOAT32 = 1
    ANY_OUTPUT = 2
    SLOT_VALUES = 3  # See kernels/moe/values_epilogue.cuh.


@dataclass(frozen=True)
class Shape:
    """A matmul's sizes, and what its operands allow."""

    batches: int
    m: int
    n: int  # A gated matmul has this many rows in each of its two projections.
    k: int
    projections: int = 1
    source: XSource = XSource.COPY_BFLOAT16
    decodings: tuple[Decoding, ...] = (Decoding.IN_ORDER, Decoding.INTERLEAVED)
    gemv_stage_bytes: int | None = 2304  # None means that gemv cannot take the weights' scales.
    can_stream_x: bool = False  # See kernels/gemv/x_streamed.cuh.
    suits_mma_gemm: bool = False
    has_simple_scales: bool = True  # whether they are in the plain layout, with rows that start on words
    float32_out: bool = False
    plain_output: bool = True  # whether the output is `Output.PLAIN_16_BITS`
    has_windows: bool = False  # See kernels/common/scale_window.cuh. Only MoE layers set this.

    def bucketed(self) -> "Shape":
        """The shape for which the heuristics choose."""
        return replace(self, m=m_bucket(self.m)[-1])


@dataclass(frozen=True)
class Capacity:
    multiprocessors: int
    # For each cluster size, this is how many CTAs run at once, with one on each SM. A cluster must fit into
    # one GPC, so larger clusters leave some SMs idle.
    resident_blocks: dict[int, int] = field(hash=False)
    memory_bytes_per_us: float
    shared_bytes: int = 227 * 1024  # the most that one CTA can have

    @property
    def is_hopper(self) -> bool:
        """Hopper is the only chip on which we use clusters, TMA and wgmma."""
        return 2 in self.resident_blocks

    def gemm_workers(self, multicast: bool) -> int:
        """How many of gemm's CTAs run at once, or with multicast, how many pairs of them."""
        return self.resident_blocks[2] // 2 if multicast else self.multiprocessors

    def shared_budget(self, ctas_per_sm: int) -> int:
        """The most shared memory with which so many CTAs fit an SM. The system takes one KiB for each."""
        return ((self.shared_bytes // 1024 + 1) // ctas_per_sm - 1) * 1024


def workspace_is_modest(shape: Shape, workspace_bytes: int) -> bool:
    # One config serves the whole bucket, so the limit must hold for its smallest M.
    least_m = m_bucket(shape.m)[0]
    return workspace_bytes <= _MAX_WORKSPACE_RATIO * 2 * shape.batches * least_m * (shape.k + shape.n)
