"""The argument structures that only the CUDA kernels have, as kernels/*.cuh declare them."""

import ctypes
import functools

from ...common.abi import Extent, LinearArgs, Operand, Routing, Strided, fields


class Divisor(ctypes.Structure):
    _fields_ = tuple(fields(ctypes.c_uint32, "value multiplier shift"))

    @classmethod
    def of(cls, value: int) -> "Divisor":
        """Exact for dividends below 2^31."""
        shift = 31 + (value - 1).bit_length()
        return cls(value, -(-(1 << shift) // value), shift)


class GemvSchedule(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "team_clusters token_groups steps warp_steps cluster_rows"),
        *fields(ctypes.c_int, "group_tokens fewest_tiles fuller_clusters split tokens_in_place brief"),
        ("partial_sums", Strided),
    )


class GemmSchedule(ctypes.Structure):
    _fields_ = (
        ("partial_sums", Strided),
        ("references", Strided * 2),
        *fields(
            Divisor, "steps batch_tiles band_tiles band_width last_band_width sharing_blocks shared_steps"
        ),
        *fields(ctypes.c_int, "tiles full_bands shared_tiles most_tokens shorter_tiles"),
        ("cluster", Divisor),
        *fields(ctypes.c_int, "plain_output in_pairs"),
    )


@functools.cache
def groups_of(capacity: int) -> type[ctypes.Structure]:
    class Groups(ctypes.Structure):
        _fields_ = (
            ("products", LinearArgs * capacity),
            *fields(Strided, "staged device_offsets"),
            ("listed_offsets", ctypes.c_int * capacity),
            *fields(ctypes.c_int, "count reads_weights_again permutes_out"),
        )

    return Groups


class Part(ctypes.Structure):
    _fields_ = (*fields(Strided, "source target"), ("units", Divisor), ("copy", ctypes.c_int))


class Permute(ctypes.Structure):
    _fields_ = (
        ("slots", Routing),
        ("parts", Part * 3),
        *fields(Strided, "offsets positions"),
        *fields(ctypes.c_int, "block_tokens chunk_tokens"),
    )


class Unpermute(ctypes.Structure):
    _fields_ = (
        ("slots", Routing),
        *fields(Strided, "values weights positions out"),
        *fields(ctypes.c_int, "weight_kind out_kind columns"),
        ("token_blocks", Divisor),
    )


class Quantization(ctypes.Structure):
    _fields_ = (
        *fields(Operand, "x q"),
        ("partial_maxima", Strided),
        ("groups", Extent),
        *fields(ctypes.c_int64, "padded_rows rows blocks"),
        *fields(ctypes.c_int, "partial_count rule_carry padding_byte"),
    )
