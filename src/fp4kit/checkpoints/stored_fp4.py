"""Makes matrices of the stored tensors that a dialect names, and refuses any that cannot be right."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .. import layouts
from ..core import swizzles
from ..core.formats import E4M3_NAN_BYTE, E8M0_NAN_BYTE, MXFP4, NVFP4, Format
from ..core.tensor import FP4Tensor
from . import experts
from .errors import check_limit
from .files import limits
from .files.shards import PACKED, Shards
from .matrix import Matrix, packed_columns
from .side_tensors import activation_scale, bias_reader, check_one_float_each, one_float


@dataclass(frozen=True)
class StoredFP4:
    """The keys of one FP4 weight, which is a matrix or a stack of experts. Some keys may be absent."""

    shards: Shards
    name: str
    codes: str
    scales: str
    global_scale: str = ""
    activation_scale: str = ""
    bias: str = ""
    global_scale_is_optional: bool = False
    divides: bool = False  # The two global scales are stored as their reciprocals.
    transposed: bool = False  # The codes are [E, K/2, N].
    blocked: bool = False  # The codes are [E, N, K/32, 16].
    swizzled: bool = False  # The scales are in cuBLAS's layout.

    @property
    def count(self) -> int:
        """The number of matrices that it holds."""
        return math.prod(self._shape(self._format())[:-2])

    def matrices(self) -> Iterator[Matrix]:
        shards = self.shards
        format = self._format()
        *stack, n, k = self._shape(format)
        numbers = [self.global_scale, self.activation_scale] if format is NVFP4 else []
        present = tuple(key for key in (self.codes, self.scales, self.bias, *numbers) if key in shards)
        for key in numbers:
            if key in present:
                check_one_float_each(shards, key, math.prod(stack))
        for expert in range(math.prod(stack)):
            index = (expert,) if stack else ()
            reader = _Reader(self, format, index, n, k)
            yield Matrix(
                experts.expert_name(self.name, expert) if stack else self.name,
                (n, k),
                format.name,
                reader.read,
                bias_reader(shards, self.bias, (*stack, n), *index),
                activation_scale(shards, self.activation_scale, expert, divides=self.divides)
                if self.activation_scale in present
                else None,
                present,
                reader.stored_scales,
                shards[self.codes].file,
                self.bias,
            )

    def _format(self) -> Format:
        shards = self.shards
        if shards[self.codes].dtype not in PACKED:
            raise shards.fault(self.codes, f"is {shards[self.codes]}, so it does not hold FP4 codes")
        if self.scales not in shards:
            raise shards.fault(self.codes, f"has no block scales: {self.scales} is missing")
        dtype = shards[self.scales].dtype
        has_global_scale = self.global_scale in shards
        if dtype not in ("F8_E4M3", "F8_E8M0", "U8"):
            raise shards.fault(self.scales, f"must hold E4M3 or E8M0 scales, got {shards[self.scales]}")
        if dtype == "F8_E4M3" and not has_global_scale and not self.global_scale_is_optional:
            raise shards.fault(self.codes, f"has no global scale: {self.global_scale} is missing")
        return NVFP4 if dtype == "F8_E4M3" or (dtype == "U8" and has_global_scale) else MXFP4

    def _shape(self, format: Format) -> tuple[int, ...]:
        codes, scales = self.shards[self.codes], self.shards[self.scales]
        shape = codes.shape
        if self.blocked:
            shape = (*shape[:2], shape[2] * 16) if len(shape) == 4 and shape[3] == 16 else ()
        elif self.transposed:
            shape = (shape[0], shape[2], shape[1])
        if len(shape) not in (2, 3) or 0 in shape or 2 * shape[-1] % format.block:
            raise self.shards.fault(
                self.codes, f"is {codes}, which is not rows of whole {format.name} blocks"
            )
        *stack, n, k = *shape[:-1], 2 * shape[-1]
        if stack and experts.parse(experts.expert_name(self.name, 0)) is None:
            raise self.shards.fault(self.codes, f"is {codes}, but only experts' projections can be stacks")
        check_limit(f"{codes.file}: {self.codes}", math.prod(stack), "experts", limits.EXPERTS)
        expected = [*stack, k // format.block, n] if self.transposed else [*stack, n, k // format.block]
        if self.swizzled:
            padded = swizzles.scales_shape((n, k), format.block, "cublas")
            expected = [*stack, padded[0] // 4, padded[1] * 4]
        if list(scales.shape) != expected and not (self.swizzled and scales.size == math.prod(expected)):
            wanted = f"{expected} for {format.name} codes of shape {list(codes.shape)}"
            raise self.shards.fault(self.scales, f"must have shape {wanted}, got {list(scales.shape)}")
        return (*stack, n, k)


@dataclass(frozen=True)
class _Reader:
    stored: StoredFP4
    format: Format
    index: tuple[int, ...]  # This is the expert's index in a stack, or empty for a single matrix.
    n: int
    k: int

    def read(self, rows: slice, columns: slice) -> FP4Tensor:
        stored = self.stored
        shards = self.stored.shards
        scales = self._scales(rows, columns)
        global_scale = self._global_scale()
        if nans := int(is_nan(scales, self.format).sum()):
            raise shards.fault(stored.scales, f"holds NaN, in {nans} of its scales")
        if global_scale is not None and not 0 < global_scale < math.inf:
            found = float(one_float(shards, stored.global_scale, *self.index))
            raise shards.fault(stored.global_scale, f"must be positive and finite, got {found}")
        if stored.blocked:
            codes = self._part(stored.codes, rows, packed_columns(columns, self.k, 32)).flatten(1)
        else:
            codes = self._part(stored.codes, rows, packed_columns(columns, self.k, 2))
        scale = (
            None if global_scale is None else torch.tensor(global_scale, dtype=torch.float32, device="cpu")
        )
        return FP4Tensor(codes, scales, self.format.name, scale)

    def stored_scales(self) -> tuple[torch.Tensor, float | None]:
        return self._scales(slice(None), slice(None)), self._global_scale()

    def _scales(self, rows: slice, columns: slice) -> torch.Tensor:
        blocks = packed_columns(columns, self.k, self.format.block)
        if not self.stored.swizzled:
            return self._part(self.stored.scales, rows, blocks)
        shards = self.stored.shards
        stack = shards[self.stored.codes].shape[: len(self.index)]
        tiles = shards.read(self.stored.scales, *self.index, seen_as=(*stack, -1)).view(torch.uint8)
        scales = layouts.from_cublas_scales(tiles, self.n, self.k // self.format.block)
        return scales[rows, blocks].contiguous()

    def _part(self, key: str, rows: slice, columns: slice) -> torch.Tensor:
        if self.stored.transposed:
            return self.stored.shards.read(key, *self.index, columns, rows).view(torch.uint8).T.contiguous()
        return self.stored.shards.read(key, *self.index, rows, columns).view(torch.uint8)

    def _global_scale(self) -> float | None:
        if self.format is not NVFP4:
            return None
        if self.stored.global_scale not in self.stored.shards:
            return 1.0
        number = one_float(self.stored.shards, self.stored.global_scale, *self.index)
        return float(number.reciprocal() if self.stored.divides else number)


def is_nan(scale_bytes: torch.Tensor, format: Format) -> torch.Tensor:
    return scale_bytes & 0x7F == E4M3_NAN_BYTE if format is NVFP4 else scale_bytes == E8M0_NAN_BYTE
