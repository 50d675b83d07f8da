"""Small random problems on the CPU, with the dtypes, formats, layouts and options of a real one."""

from collections.abc import Hashable
from typing import Any

import torch

from .. import layouts
from ..backends.common import linear_lists
from ..core import swizzles
from ..core.formats import FORMATS
from ..core.plans import Sizes
from ..core.problems import (
    Dequantization,
    InputGradient,
    Linear,
    LinearList,
    Permute,
    Projection,
    Quantization,
    Unpermute,
    map_operands,
)
from ..core.tensor import FP4Tensor

_BATCH = 2
_EXPERTS = 5
_TOP_K = 5  # This runs both the body and the remainder of a loop that is unrolled by four.
_AITER_ROWS = 16
# A row's scale bytes lie in a narrow band, so that no large scale hides a small one's error. The bands of a
# matmul cover every positive E4M3 value, and E8M0's on both sides of the byte's top bit.
_BAND = 8
_SCALE_BYTES = {"nvfp4": (0, 0x7F), "mxfp4": (112, 138)}
_X_SCALE_BYTES = {"nvfp4": (0, 0x7F), "mxfp4": (112, 132)}
# An input gradient sums over the rows, so all their bands lie close together.
_GRADIENT_SCALE_BYTES = {"nvfp4": (0x38, 0x48), "mxfp4": (124, 132)}
_NAN_BYTE = {"nvfp4": 0x7F, "mxfp4": 0xFF}


def traits(problem: Any) -> Hashable:
    """What the small problem takes from the real one. Problems with equal traits share a self-test."""

    def of(value: Any) -> Hashable:
        if isinstance(value, FP4Tensor):
            return value.format, value.scale_layout, value.code_layout, _scale_axes(value.global_scale)
        return str(value.dtype)

    if isinstance(problem, LinearList):
        return traits(problem[0])
    if isinstance(problem, Permute | Unpermute):
        return map_operands(of, problem._replace(experts=0))
    if isinstance(problem, Linear):
        epilogue = problem.epilogue._replace(out_dtype=problem.result_dtype)
        return map_operands(of, problem._replace(out=None, epilogue=epilogue)), problem.w.ndim
    return map_operands(of, problem)  # type: ignore[no-any-return]


def like(problem: Any, sizes: Sizes, seed: int) -> Any:
    random = _Random(seed)
    if isinstance(problem, Linear):
        return _linear(problem, sizes, random)
    if isinstance(problem, LinearList):
        # Each place in the list is a branch of the kernel.
        fillers = (Sizes(tokens, 24, 192) for tokens in range(2, linear_lists.capacity(len(problem))))
        entries = sizes, Sizes(5, 2 * sizes.n, 192), *fillers
        return LinearList(_list_entry(problem[0], own, random) for own in entries)
    if isinstance(problem, InputGradient):
        return _input_gradient(problem, sizes, random)
    if isinstance(problem, Permute | Unpermute):
        return _routed(problem, sizes, random)
    shape = _BATCH, sizes.n, sizes.k
    if isinstance(problem, Dequantization):
        return problem._replace(q=random.fp4(problem.q, random.finite_scales(problem.q, shape)))
    assert isinstance(problem, Quantization)
    # Rows of very different sizes reach many scales, and few significant bits make many ties.
    values = random.integers(-48, 49, shape) * 2.0 ** random.integers(-20, 1, (*shape[:-1], 1))
    values[0] *= 1 + random.uniform(shape[1:])
    values[0, 0, 0], values[0, 1, 0], values[0, 2] = torch.nan, torch.inf, 0
    if problem.scale_layout == "aiter":  # A kernel gets such a stack as one matrix.
        values = values.flatten(0, -2)
    global_scale = None if problem.global_scale is None else random.global_scale(values.shape[:-1])
    return problem._replace(x=values.to(problem.x.dtype), global_scale=global_scale)


def _linear(problem: Linear, sizes: Sizes, random: "_Random") -> Linear:
    batch = matrices = (_BATCH,) * problem.batch_axes
    x, m = problem.x, sizes.m
    if problem.grouped:
        offsets, m = _groups(m)
        problem, matrices = problem._replace(offsets=offsets), (len(offsets),)
    if isinstance(x, FP4Tensor) and x.code_layout == "aiter":
        m += -m % _AITER_ROWS
    x_shape = *batch, m, sizes.k
    w_shape = *matrices, sizes.n, sizes.k

    def small(real: Projection) -> Projection:
        scales = _with_rare_scales(random.bands(real.w, w_shape, _SCALE_BYTES), real.w.format)
        w = random.fp4(real.w, scales)
        if real.bias is None:
            return Projection(w)
        # Half of the biases are zero, since a bias would hide the error of a small row.
        bias = random.floats(w_shape[:-1]) * random.integers(0, 2, w_shape[:-1])
        return Projection(w, bias.to(real.bias.dtype))

    if isinstance(x, FP4Tensor):
        x = random.fp4(x, random.bands(x, x_shape, _X_SCALE_BYTES))
    else:
        x = random.floats(x_shape).to(x.dtype)
    projection = small(problem.projection)
    return problem._replace(x=x, projection=projection, up=problem.up and small(problem.up), out=None)


def _groups(largest: int) -> tuple[torch.Tensor, int]:
    """The offsets and the number of rows. One group is empty, and the last rows belong to no group."""
    ends = 3, 3, 3 + largest, 12 + largest
    return torch.tensor(ends, dtype=torch.int32, device="cpu"), ends[-1] + 2


def _input_gradient(problem: InputGradient, sizes: Sizes, random: "_Random") -> InputGradient:
    offsets, m = _groups(sizes.m)
    shape = len(offsets), sizes.n, sizes.k
    w = random.fp4(problem.w, random.bands(problem.w, shape, _GRADIENT_SCALE_BYTES))
    if w.global_scale is not None and w.global_scale.dim() and not problem.has_row_scales:
        w.global_scale = w.global_scale[:, :1]
    gradient = random.floats((m, sizes.n)).to(problem.gradient.dtype)
    return InputGradient(gradient, w, offsets, problem.result_dtype)


def _list_entry(real: Linear, sizes: Sizes, random: "_Random") -> Linear:
    entry = _linear(real, sizes, random)
    return entry._replace(out=torch.full(entry.result_shape, 1e4, dtype=entry.result_dtype, device="cpu"))


def _routed(problem: Permute | Unpermute, sizes: Sizes, random: "_Random") -> Permute | Unpermute:
    """`sizes.k` is the length of a row."""
    ids = random.integers(-1, _EXPERTS, (sizes.m, _TOP_K)).to(problem.ids.dtype)
    if isinstance(problem, Permute):
        x, shape = problem.x, (sizes.m, sizes.k)
        if isinstance(x, FP4Tensor):
            return Permute(random.fp4(x, random.finite_scales(x, shape)), ids, _EXPERTS)
        return Permute(random.floats(shape).to(x.dtype), ids, _EXPERTS)
    positions = None if problem.positions is None else random.uniform((ids.numel(),)).argsort().int()
    weights = random.floats(ids.shape).to(problem.weights.dtype)
    values = random.floats((ids.numel(), sizes.k))
    return Unpermute(values, ids, weights, positions, _EXPERTS, problem.result_dtype)


def _with_rare_scales(scales: torch.Tensor, format: str) -> torch.Tensor:
    """Adds the scales that take other paths: a NaN, and one that is negative or far from its row's others."""
    scales[..., 17, 5] = _NAN_BYTE[format]
    # Only one matrix gets the second, as a slow path computes its neighbours, which hides the fast one's.
    first = scales[0] if scales.ndim == 3 else scales
    first[1, 9] = first[1, 9] + 0x80 if format == "nvfp4" else 90
    return scales


def _blocks(q: FP4Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-1], shape[-1] // FORMATS[q.format].block


def _scale_axes(global_scale: torch.Tensor | None) -> bool | None:
    """Whether the global scale has more than one element, or None if there is no global scale."""
    return None if global_scale is None else global_scale.numel() > 1


class _Random:
    """Leaves torch's own generator alone, and ignores its default dtype and device."""

    def __init__(self, seed: int) -> None:
        self._options: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}

    def integers(self, low: int, high: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=torch.float32, **self._options)

    def uniform(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.rand(shape, dtype=torch.float32, **self._options)

    def global_scale(self, shape: tuple[int, ...]) -> torch.Tensor:
        return (1 + self.uniform(shape)) * 2.0**-9

    def floats(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self.uniform(shape) - 0.5

    def bands(self, q: FP4Tensor, shape: tuple[int, ...], ranges: dict[str, tuple[int, int]]) -> torch.Tensor:
        (low, high), blocks = ranges[q.format], _blocks(q, shape)
        return self.integers(low, high - _BAND + 1, (*shape[:-1], 1)) + self.integers(0, _BAND, blocks)

    def finite_scales(self, q: FP4Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        scales = self.integers(0, 0xFF, _blocks(q, shape))
        return scales.masked_fill(scales == _NAN_BYTE[q.format], 0)

    def fp4(self, model: FP4Tensor, scales: torch.Tensor) -> FP4Tensor:
        """A tensor in the format and layouts of `model`, with these plain scale bytes and random codes."""
        (*rows, blocks), has_axes, scales = scales.shape, _scale_axes(model.global_scale), scales.byte()
        codes = self.integers(0, 256, (*rows, blocks * FORMATS[model.format].block // 2)).byte()
        if model.code_layout == "aiter":
            codes = layouts.to_aiter_codes(codes)
        if model.scale_layout != "plain":
            scales = swizzles.SCALE_SWIZZLES[model.scale_layout].apply_to_each(scales)
        global_scale = None if has_axes is None else self.global_scale(tuple(rows) if has_axes else ())
        return model._like(codes, scales, global_scale)
