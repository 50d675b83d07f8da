"""The argument structures that only the CUDA kernels have. Their declarations there explain the fields."""

import ctypes
import functools
from enum import IntEnum

from ...common.abi import Extent, LinearArgs, Operand, Routing, Strided, fields


class Divisor(ctypes.Structure):
    _fields_ = tuple(fields(ctypes.c_uint32, "value multiplier shift"))

    @classmethod
    def of(cls, value: int) -> "Divisor":
        """Finds the multiplier and shift that divide every number below 2^31 by `value` exactly."""
        shift = 31 + (value - 1).bit_length()
        return cls(value, -(-(1 << shift) // value), shift)


class GemvSchedule(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "n_clusters m_blocks k_tiles warp_steps cluster_outputs"),
        *fields(ctypes.c_int, "block_m min_tiles fuller_clusters split_k x_is_aligned is_short"),
        ("partials", Strided),
    )


class MmaGemmSchedule(ctypes.Structure):
    _fields_ = (
        ("partials", Strided),
        *fields(Divisor, "band_tiles n_tiles bands row_vectors tokens"),
        *fields(ctypes.c_int, "split_k split_columns stores_vectors"),
    )


class Fp8Scales(ctypes.Structure):
    _fields_ = tuple(fields(Strided, "tokens rows"))


class GemmSchedule(ctypes.Structure):
    _fields_ = (
        ("partials", Strided),
        ("fp8", Fp8Scales),
        *fields(Divisor, "k_tiles batch_tiles band_tiles band_m_tiles last_band_m_tiles"),
        *fields(Divisor, "stream_k_workers stream_k_iterations"),
        *fields(ctypes.c_int, "tiles full_bands stream_k_tiles tile_m shorter_tiles"),
        ("split_k", Divisor),
        *fields(ctypes.c_int, "plain_output multicast"),
    )


@functools.cache
def grouped_args(max_problems: int) -> type[ctypes.Structure]:
    class GroupedArgs(ctypes.Structure):
        _fields_ = (
            ("problems", LinearArgs * max_problems),
            *fields(Strided, "interleaved_x device_offsets order x_rows"),
            ("fp8", Fp8Scales),
            ("listed_offsets", ctypes.c_int * max_problems),
            *fields(ctypes.c_int, "groups reads_weights_again interleaves_out"),
        )

    return GroupedArgs


class Fp8Tokens(ctypes.Structure):
    _fields_ = (
        *fields(Strided, "values offsets"),
        *fields(Divisor, "batch_tokens threads"),
        *fields(ctypes.c_int, "count passes"),
    )


class Fp8Scan(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "lanes batch_rows"),
        *fields(ctypes.c_int, "rows projection_ctas ctas"),
        ("alignments", ctypes.c_int * 2),
    )


class Copy(IntEnum):
    """The unit in which moe_permute copies a tensor's rows."""

    NOTHING = 0
    BYTES = 1
    VECTORS = 2
    INTERLEAVED_VECTORS = 3


class Part(ctypes.Structure):
    _fields_ = (*fields(Strided, "source target"), ("units", Divisor), ("copy", ctypes.c_int))


class PermuteArgs(ctypes.Structure):
    _fields_ = (
        ("routing", Routing),
        ("parts", Part * 3),
        *fields(Strided, "offsets positions x_rows order"),
        *fields(ctypes.c_int, "cta_tokens chunk_tokens"),
    )


class MoeGemvSchedule(ctypes.Structure):
    _fields_ = (
        ("routing", Routing),
        *fields(Divisor, "slots_per_x_row k_tiles group_units ctas"),
        ("reads_weights_again", ctypes.c_int),
    )


class SlotGemvSchedule(ctypes.Structure):
    _fields_ = (
        ("routing", Routing),
        *fields(Divisor, "k_tiles slot_units ctas"),
        *fields(ctypes.c_int, "trigger_steps guessed_steps reads_weights_again"),
    )


class WeightedSum(ctypes.Structure):
    _fields_ = (*fields(Strided, "weights out"), *fields(ctypes.c_int, "weight_kind out_kind"))


class UnpermuteArgs(ctypes.Structure):
    _fields_ = (
        ("routing", Routing),
        ("sum", WeightedSum),
        *fields(Strided, "values positions"),
        *fields(ctypes.c_int, "columns format discards_values"),
        ("ctas_per_token", Divisor),
    )


class Quantization(ctypes.Structure):
    _fields_ = (
        *fields(Operand, "x q"),
        ("partial_maxima", Strided),
        ("groups", Extent),
        *fields(ctypes.c_int64, "padded_rows rows blocks"),
        *fields(ctypes.c_int, "partial_count rule_carry padding_byte"),
    )
