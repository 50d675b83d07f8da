"""Plans quantize and dequantize: kernels/convert.py."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ...core.formats import FORMATS, MX_RULE_CARRY, NVFP4
from ...core.plans import Explanation, Plan, SelfTest
from ...core.problems import Dequantization, Quantization
from ...core.tensor import FP4Tensor
from ...runtime import memory
from ..common import abi, conversions
from ..common.abi import FLOAT_KINDS, FP4_KINDS, Kind
from ..common.conversions import extent, matrices
from ..common.counting import ceil_div
from ..common.interface import Declined, NeedsCopy
from . import arguments
from .arguments import ConversionSizes, operand_layout
from .compiler import Kernel, constants
from .launch import Launch

_BLOCK_M = 8
_BLOCK_K = 256
_MAX_PARTIAL_MAXIMA = 512
_MAX_SIZE = 2**30  # The kernels count rows and columns in 32 bits.


def plan_quantization(problem: Quantization) -> Plan[Quantization, FP4Tensor]:
    if problem.rule == "mse":
        raise Declined('there is no kernel for the rule "mse"')
    x = problem.x
    floats = matrices(x)
    if not floats.vectorized:
        raise NeedsCopy
    format = FORMATS[problem.format]
    allocate = conversions.quantization_allocator(problem)
    q = allocate(problem.global_scale)
    sizes = _sizes(floats, matrices(q), extent(x.shape, 1), extent(q.scales.shape, 1), format.block)._replace(
        rule_carry=MX_RULE_CARRY.get(problem.rule or "even", 0),
        padding_byte=conversions.padding_byte(problem.scale_layout),
    )
    kind = abi.KINDS[x.dtype]
    amax = None
    if format is NVFP4 and problem.global_scale is None:
        amax = Launch(_amax_kernel(kind), x.device, sizes.partials, sizes)
    quantize = Launch(_quantize_kernel(kind, abi.KINDS[problem.format]), x.device, sizes.tiles, sizes)
    new_partial_maxima = memory.allocator((sizes.partials,), torch.float32, x.device)

    def run(problem: Quantization) -> FP4Tensor:
        q = allocate(problem.global_scale)
        partial_maxima = None if amax is None else new_partial_maxima()
        all_addresses = addresses(problem.x, arguments.fp4_addresses(q), partial_maxima)
        if amax is not None:
            amax(all_addresses)
        quantize(all_addresses)
        return q

    launches = tuple(str(launch) for launch in (amax, quantize) if launch)
    explanation = Explanation(
        "triton", "quantize", f"writes {problem.scale_layout} scales directly", launches
    )
    return Plan(run, explanation, SelfTest(quantize.kernel, conversions.SELF_TEST_SIZES, plan_quantization))


def plan_dequantization(problem: Dequantization) -> Plan[Dequantization, torch.Tensor]:
    q = problem.q
    launch = dequantize_launch(matrices(q), abi.KINDS[problem.dtype], extent(q.shape, 1), q.device)
    allocate = memory.allocator(q.shape, problem.dtype, q.device)

    def run(problem: Dequantization) -> torch.Tensor:
        result = allocate()
        launch(addresses(result, arguments.fp4_addresses(problem.q)))
        return result

    explanation = Explanation("triton", "dequantize", "one pass over any layout", (str(launch),))
    return Plan(run, explanation, SelfTest(launch.kernel, conversions.SELF_TEST_SIZES, plan_dequantization))


def dequantize_launch(q: abi.Operand, kind: Kind, shape: abi.Extent, device: torch.device) -> Launch:
    """The launch writes a contiguous tensor of `kind`."""
    size = 4 if kind is Kind.FLOAT32 else 2
    row_bytes = shape.columns * size
    floats = abi.Operand(abi.Strided(batch=shape.rows * row_bytes, row=row_bytes, column=size))
    sizes = _sizes(floats, q, shape, shape, 1)
    return Launch(_dequantize_kernel(kind, Kind(q.kind)), device, sizes.tiles, sizes)


def addresses(
    floats: torch.Tensor, q: tuple[int, int, int], partial_maxima: torch.Tensor | None = None
) -> tuple[Any, ...]:
    """Returns the fields of `arguments.ConversionAddresses`."""
    return arguments.address(floats), q, arguments.address(partial_maxima)


def kernels() -> Iterator[Kernel]:
    yield from map(_amax_kernel, FLOAT_KINDS)
    for kind, format in itertools.product(FLOAT_KINDS, FP4_KINDS):
        yield _quantize_kernel(kind, format)
        yield _dequantize_kernel(kind, format)


def _sizes(
    floats: abi.Operand, q: abi.Operand, shape: abi.Extent, covered: abi.Extent, block_size: int
) -> ConversionSizes:
    """The grid covers `covered`, which may include padding, and counts columns in units of `block_size`."""
    if max(shape.rows, shape.columns) >= _MAX_SIZE:
        raise Declined(f"it has {_MAX_SIZE} rows or columns, or more")
    m_tiles = ceil_div(covered.rows, _BLOCK_M)
    k_tiles = ceil_div(covered.columns * block_size, _BLOCK_K)
    tiles = shape.batches * m_tiles * k_tiles
    return ConversionSizes(
        floats=operand_layout(floats),
        q=operand_layout(q),
        m=shape.rows,
        k=shape.columns,
        padded_m=covered.rows,
        padded_blocks=covered.columns,
        m_tiles=m_tiles,
        k_tiles=k_tiles,
        tiles=tiles,
        partials=min(tiles, _MAX_PARTIAL_MAXIMA),
    )


def _amax_kernel(kind: Kind) -> Kernel:
    return Kernel("convert", "find_amax", constants(kind=kind, block_m=_BLOCK_M, block_k=_BLOCK_K))


def _quantize_kernel(kind: Kind, format: Kind) -> Kernel:
    values = constants(
        kind=kind, format=format, block_m=_BLOCK_M, block_k=_BLOCK_K, max_partials=_MAX_PARTIAL_MAXIMA
    )
    return Kernel("convert", "quantize", values)


def _dequantize_kernel(kind: Kind, format: Kind) -> Kernel:
    values = constants(kind=kind, format=format, block_m=_BLOCK_M, block_k=_BLOCK_K)
    return Kernel("convert", "dequantize", values)
