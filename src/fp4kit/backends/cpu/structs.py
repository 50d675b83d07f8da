"""The arguments of the C kernels, as kernels/*.c declare them."""

import ctypes

from ..common.abi import Extent, LinearArgs, Operand, Routing, Strided, fields


class Multiplication(ctypes.Structure):
    _fields_ = (
        ("product", LinearArgs),
        ("staged", Strided),
        *fields(ctypes.c_int64, "slab_batches slab_tokens"),
    )


class GroupedMultiplication(ctypes.Structure):
    _fields_ = (
        ("product", LinearArgs),
        *fields(Strided, "staged offsets"),
        *fields(ctypes.c_int64, "slab_tokens panel_tokens"),
    )


class Expansion(ctypes.Structure):
    _fields_ = (
        ("source", Operand),
        ("panel", Strided),
        *fields(ctypes.c_int64, "batch first_row rows k columns"),
    )


class Finishing(ctypes.Structure):
    _fields_ = (
        ("product", LinearArgs),
        ("sums", Strided),
        *fields(ctypes.c_int64, "batch first_token tokens first_row rows"),
    )


class Quantization(ctypes.Structure):
    _fields_ = (
        *fields(Operand, "x q"),
        ("extent", Extent),
        *fields(ctypes.c_int, "rule_carry least_squares finds_global_scale"),
    )


class Dequantization(ctypes.Structure):
    _fields_ = (*fields(Operand, "q result"), ("extent", Extent))


class Part(ctypes.Structure):
    _fields_ = (*fields(Strided, "source target"), ("bytes", ctypes.c_int64))


class Permute(ctypes.Structure):
    _fields_ = (("slots", Routing), *fields(Strided, "offsets positions"), ("parts", Part * 3))


class Unpermute(ctypes.Structure):
    _fields_ = (
        ("slots", Routing),
        *fields(Strided, "values weights positions out"),
        *fields(ctypes.c_int, "weight_kind out_kind"),
        ("columns", ctypes.c_int64),
    )
