"""Vendors' layouts of scales and codes, each a permutation of the digits of an index within a tile."""

import math
from dataclasses import dataclass

import torch

from .checks import check_tensor
from .formats import CODE_DTYPES


@dataclass(frozen=True)
class Swizzle:
    """Cuts a padded matrix into tiles, stored row-major, and permutes the digits of the index in a tile."""

    name: str
    row_digits: tuple[int, ...]  # sizes of the digits of a row index within a tile, most significant first
    column_digits: tuple[int, ...]
    order: tuple[int, ...]  # the digits (rows', then columns') from slowest to fastest in memory
    row_padding: int
    fill: int = 0
    pads_stack_once: bool = False  # whether a stack [E, N, C] is shuffled as the one matrix [E * N, C]

    @property
    def tile_rows(self) -> int:
        return math.prod(self.row_digits)

    @property
    def tile_columns(self) -> int:
        return math.prod(self.column_digits)

    def padded_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows + -rows % self.row_padding, columns + -columns % self.tile_columns

    def stored_shape(self, batch: tuple[int, ...], rows: int, columns: int) -> tuple[int, ...]:
        """The shape of the buffer that the vendor makes of a stack of matrices."""
        if self.pads_stack_once:
            return self.padded_shape(math.prod(batch) * rows, columns)
        return (*batch, *self.padded_shape(rows, columns))

    def view(
        self, argument: str, buffer: torch.Tensor, batch: tuple[int, ...], rows: int, columns: int
    ) -> torch.Tensor:
        """View a buffer of any shape as bytes [*batch, rows in whole tiles, padded columns].

        If a stack was padded once and its matrices share tiles, there is no such view, and the result is the
        whole stack as one matrix.
        """
        buffer = buffer.view(torch.uint8)
        shape, separate = self.stored_shape(batch, rows, columns), (*batch, *self.padded_shape(rows, columns))
        sizes = math.prod(shape), math.prod(separate)
        if self._has_own_tiles(buffer, batch, rows, columns):
            # Slicing leaves the fewest whole tiles, and padding each matrix the most. Any other number could
            # come from cutting a stack that was padded once into equal parts, which mixes its matrices.
            if buffer.numel() == sizes[0] and rows + self.tile_rows <= buffer.shape[-2] < separate[-2]:
                raise self._ambiguity(argument, buffer, shape, separate)
            return buffer
        if buffer.numel() not in sizes:
            raise ValueError(
                f"{argument} in the {self.name} layout must hold the {sizes[0]} bytes of shape "
                f"{shape}, got {buffer.numel()} in shape {tuple(buffer.shape)}"
            )
        if not buffer.is_contiguous():
            raise ValueError(
                f"{argument} in the {self.name} layout must be contiguous, got strides {buffer.stride()} "
                f"for shape {tuple(buffer.shape)}"
            )
        same_bytes = rows % self.row_padding == 0 or math.prod(batch) <= 1
        if shape == separate or same_bytes or buffer.numel() != sizes[0]:
            return buffer.view(separate)
        if sizes[0] == sizes[1] and buffer.shape != shape:
            raise self._ambiguity(argument, buffer, shape, separate)
        if rows % self.tile_rows:
            return buffer.view(shape)
        return buffer.view(shape)[: math.prod(batch) * rows].view(*batch, rows, shape[-1])

    def matrices(
        self, argument: str, buffer: torch.Tensor, batch: tuple[int, ...], rows: int, columns: int
    ) -> torch.Tensor:
        """Like `view`, but matrices that share tiles are copied into tiles of their own."""
        view = self.view(argument, buffer, batch, rows, columns)
        if view.dim() == len(batch) + 2:
            return view
        return self.apply_to_each(
            self.undo(view, math.prod(batch) * rows, columns).view(*batch, rows, columns)
        )

    def apply(self, plain: torch.Tensor) -> torch.Tensor:
        """The vendor's buffer for [..., rows, columns]."""
        return self.apply_to_each(plain.flatten(0, -2) if self.pads_stack_once else plain)

    def apply_to_each(self, plain: torch.Tensor) -> torch.Tensor:
        *batch, rows, columns = plain.shape
        shape = (*batch, *self.padded_shape(rows, columns))
        padded = torch.full(shape, self.fill, dtype=torch.uint8, device=plain.device)
        padded[..., :rows, :columns] = plain.view(torch.uint8)
        digits = padded.view(self._digit_sizes(shape)).permute(self._permutation())
        return digits.contiguous().view(shape).view(plain.dtype)

    def undo(self, matrices: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        sizes, permutation = self._digit_sizes(matrices.shape), self._permutation()
        digits = matrices.reshape([sizes[axis] for axis in permutation])
        padded = digits.permute([permutation.index(axis) for axis in range(len(sizes))])
        return padded.reshape(matrices.shape)[..., :rows, :columns].contiguous()

    def _has_own_tiles(self, buffer: torch.Tensor, batch: tuple[int, ...], rows: int, columns: int) -> bool:
        """Whether each matrix has whole tiles. Tiles of padding, which nothing reads, may be missing."""
        padded_rows, padded_columns = self.padded_shape(rows, columns)
        return (
            buffer.dim() == len(batch) + 2
            and buffer.shape[:-2] == batch
            and buffer.shape[-1] == padded_columns
            and buffer.shape[-2] % self.tile_rows == 0
            and rows <= buffer.shape[-2] <= padded_rows
            and (buffer.stride()[-2:] == (padded_columns, 1) or buffer.numel() == 0)
        )

    def _ambiguity(
        self, argument: str, buffer: torch.Tensor, shape: tuple[int, ...], separate: tuple[int, ...]
    ) -> ValueError:
        return ValueError(
            f"{argument} in the {self.name} layout must have shape {shape} if the stack was padded once, or "
            f"{separate} if each matrix was, got {tuple(buffer.shape)}, which could be either"
        )

    def _digit_sizes(self, shape: tuple[int, ...]) -> list[int]:
        tiles_down = math.prod(shape[:-1]) // self.tile_rows
        return [tiles_down, *self.row_digits, shape[-1] // self.tile_columns, *self.column_digits]

    def _permutation(self) -> list[int]:
        tiles_across = len(self.row_digits) + 1
        return [0, tiles_across, *(digit + (1 if digit + 1 < tiles_across else 2) for digit in self.order)]


CUBLAS_SCALES = Swizzle("cublas", (4, 32), (4,), order=(1, 0, 2), row_padding=128)
AITER_SCALES = Swizzle(
    "aiter", (2, 16), (2, 4), order=(3, 1, 2, 0), row_padding=256, fill=0x7F, pads_stack_once=True
)
AITER_CODES = Swizzle("aiter", (16,), (16,), order=(0, 1), row_padding=16)

SCALE_SWIZZLES = {"cublas": CUBLAS_SCALES, "aiter": AITER_SCALES}
SCALE_LAYOUTS = ("plain", *SCALE_SWIZZLES)
CODE_LAYOUTS = ("plain", "aiter")


def scales_shape(shape: tuple[int, ...], block: int, scale_layout: str) -> tuple[int, ...]:
    """The shape of the scales that `quantize` gives a tensor of logical `shape`."""
    if scale_layout == "plain":
        return (*shape[:-1], shape[-1] // block)
    rows = shape[-2] if len(shape) > 1 else 1
    return SCALE_SWIZZLES[scale_layout].stored_shape(tuple(shape[:-2]), rows, shape[-1] // block)


def check_aiter_codes(codes: torch.Tensor) -> None:
    check_tensor("codes", codes, CODE_DTYPES)
    if codes.dim() < 2 or codes.shape[-2] % 16 or codes.shape[-1] % 16:
        raise ValueError(
            "codes in the aiter layout must have shape [..., N, K/2] with N and K/2 multiples of 16, "
            f"got {tuple(codes.shape)}"
        )
