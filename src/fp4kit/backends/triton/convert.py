"""Plans quantize and dequantize: kernels/convert.py."""

import itertools
from collections.abc import Iterator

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
from .arguments import Conversion, operand_layout
from .compiler import Kernel, constants
from .launch import Launch

_ROWS, _COLUMNS = 8, 256
_MOST_PARTIAL_MAXIMA = 512
_MAX_SIZE = 2**30  # the kernels count rows and columns in 32 bits


def plan_quantization(problem: Quantization) -> Plan[Quantization, FP4Tensor]:
    x, format, rule = problem.x, problem.format, problem.rule
    global_scale, scale_layout = problem.global_scale, problem.scale_layout
    conversions.require_direct_rule(problem)
    floats, device, kinds = matrices(x), x.device, (abi.KINDS[x.dtype], abi.KINDS[format])
    if not floats.vectorized:
        raise NeedsCopy
    allocate = conversions.quantization_allocator(problem)
    q, spec = allocate(global_scale), FORMATS[format]
    c = _conversion(floats, matrices(q), extent(x.shape, 1), extent(q.scales.shape, 1), spec.block)._replace(
        rule_carry=MX_RULE_CARRY.get(rule or "even", 0), padding_byte=conversions.padding_byte(scale_layout)
    )
    automatic = spec is NVFP4 and global_scale is None
    amax = Launch(_amax_kernel(kinds[0]), device, c.partials, c) if automatic else None
    launch = Launch(_quantize_kernel(*kinds), device, c.tiles, c)
    new_partial_maxima = memory.allocator((c.partials,), torch.float32, device)

    def run(problem: Quantization) -> FP4Tensor:
        q, partial_maxima = allocate(problem.global_scale), None if amax is None else new_partial_maxima()
        tensors = arguments.addresses((problem.x, q.codes, q.scales, q.global_scale, partial_maxima))
        if amax is not None:
            amax(tensors)
        launch(tensors)
        return q

    launches = tuple(str(step) for step in (amax, launch) if step)
    explanation = Explanation("triton", "quantize", f"writes {scale_layout} scales directly", launches)
    return Plan(run, explanation, SelfTest(launch.kernel, conversions.SELF_TEST_SIZES, plan_quantization))


def plan_dequantization(problem: Dequantization) -> Plan[Dequantization, torch.Tensor]:
    q, dtype = problem.q, problem.dtype
    launch = dequantizing(matrices(q), abi.KINDS[dtype], extent(q.shape, 1), q.device)
    allocate = memory.allocator(q.shape, dtype, q.device)

    def run(problem: Dequantization) -> torch.Tensor:
        result = allocate()
        launch(arguments.addresses((result, *abi.tensors(problem.q), None)))
        return result

    explanation = Explanation("triton", "dequantize", "one pass over any layout", (str(launch),))
    return Plan(run, explanation, SelfTest(launch.kernel, conversions.SELF_TEST_SIZES, plan_dequantization))


def dequantizing(q: abi.Operand, kind: Kind, sizes: abi.Extent, device: torch.device) -> Launch:
    """To a dense tensor of `kind`."""
    size = 4 if kind is Kind.FLOAT32 else 2
    floats = abi.Operand(abi.Strided(0, sizes.rows * sizes.columns * size, sizes.columns * size, size))
    c = _conversion(floats, q, sizes, sizes, 1)
    return Launch(_dequantize_kernel(kind, Kind(q.kind)), device, c.tiles, c)


def kernels() -> Iterator[Kernel]:
    yield from map(_amax_kernel, FLOAT_KINDS)
    for kinds in itertools.product(FLOAT_KINDS, FP4_KINDS):
        yield from (_quantize_kernel(*kinds), _dequantize_kernel(*kinds))


def _conversion(
    floats: abi.Operand, q: abi.Operand, real: abi.Extent, padded: abi.Extent, block: int
) -> Conversion:
    """`padded` counts columns in units of `block`."""
    if max(real.rows, real.columns) >= _MAX_SIZE:
        raise Declined(f"it has {_MAX_SIZE} rows or columns, or more")
    row_tiles, column_tiles = ceil_div(padded.rows, _ROWS), ceil_div(padded.columns * block, _COLUMNS)
    tiles = real.batches * row_tiles * column_tiles
    sizes = real.rows, real.columns, padded.rows, padded.columns, row_tiles, column_tiles, tiles
    return Conversion(
        operand_layout(floats), operand_layout(q), *sizes, min(tiles, _MOST_PARTIAL_MAXIMA), 0, 0
    )


def _amax_kernel(kind: Kind) -> Kernel:
    return Kernel("convert", "find_amax", constants(kind=kind, rows=_ROWS, columns=_COLUMNS))


def _quantize_kernel(kind: Kind, format: Kind) -> Kernel:
    values = constants(
        kind=kind, format=format, rows=_ROWS, columns=_COLUMNS, most_partials=_MOST_PARTIAL_MAXIMA
    )
    return Kernel("convert", "quantize", values)


def _dequantize_kernel(kind: Kind, format: Kind) -> Kernel:
    return Kernel("convert", "dequantize", constants(kind=kind, format=format, rows=_ROWS, columns=_COLUMNS))
