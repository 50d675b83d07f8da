"""The arguments of the C kernels. Each structure mirrors one in kernels/*.c, which describes its fields."""

import ctypes

from ..common.abi import Extent, LinearArgs, Operand, Routing, Strided, fields


class Linear(ctypes.Structure):
    _fields_ = (("linear", LinearArgs), ("packed", Strided), *fields(ctypes.c_int64, "pack_batches pack_m"))


class Grouped(ctypes.Structure):
    _fields_ = (
        ("linear", LinearArgs),
        *fields(Strided, "packed offsets"),
        *fields(ctypes.c_int64, "pack_m panel_min_m"),
    )


class Bf16Gemm(ctypes.Structure):
    _fields_ = (
        ("linear", LinearArgs),
        *fields(Strided, "offsets packed acc"),
        *fields(ctypes.c_int64, "pack_m block_m block_n min_m acc_threads"),
    )


class Pack(ctypes.Structure):
    _fields_ = (
        ("source", Operand),
        ("panel", Strided),
        *fields(ctypes.c_int64, "batch first_row rows first_k columns"),
    )


class Epilogue(ctypes.Structure):
    _fields_ = (
        ("linear", LinearArgs),
        ("acc", Strided),
        *fields(ctypes.c_int64, "batch first_m m first_n n"),
    )


class Quantization(ctypes.Structure):
    _fields_ = (
        *fields(Operand, "x q"),
        ("extent", Extent),
        *fields(ctypes.c_int, "rule_carry least_squares finds_global_scale"),
    )


class Dequantization(ctypes.Structure):
    _fields_ = (*fields(Operand, "q result"), ("extent", Extent))


class CopiedRows(ctypes.Structure):
    _fields_ = (*fields(Strided, "source target"), ("bytes", ctypes.c_int64))


class Permute(ctypes.Structure):
    _fields_ = (("routing", Routing), *fields(Strided, "offsets positions"), ("copied", CopiedRows * 3))


class Unpermute(ctypes.Structure):
    _fields_ = (
        ("routing", Routing),
        *fields(Strided, "values weights positions out"),
        *fields(ctypes.c_int, "weight_kind out_kind"),
        ("n", ctypes.c_int64),
    )
