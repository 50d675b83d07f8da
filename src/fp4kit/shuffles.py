"""Vendors' layouts of scales and codes, each a permutation of the digits of an index within a tile."""

import math
from dataclasses import dataclass

import torch

from .arguments import check_tensor
from .formats import CODE_DTYPES


@dataclass(frozen=True)
class Shuffle:
    """Cuts a padded matrix into tiles, stored row-major, and permutes the digits of the index in a tile."""

    name: str
    row_digits: tuple[int, ...]  # sizes of the digits of a row index within a tile, most significant first
    column_digits: tuple[int, ...]
    order: tuple[int, ...]  # the digits (rows', then columns') from slowest to fastest in memory
    row_padding: int
    fill: int = 0

    @property
    def tile_rows(self) -> int:
        return math.prod(self.row_digits)

    @property
    def tile_columns(self) -> int:
        return math.prod(self.column_digits)

    def padded_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows + -rows % self.row_padding, columns + -columns % self.tile_columns

    def matrices(
        self, argument: str, buffer: torch.Tensor, batch: tuple[int, ...], rows: int, columns: int
    ) -> torch.Tensor:
        """View a vendor's buffer of any shape as bytes [*batch, padded rows, padded columns]."""
        padded_rows, padded_columns = self.padded_shape(rows, columns)
        buffer = buffer.view(torch.uint8)
        if (
            buffer.dim() == len(batch) + 2
            and buffer.shape[:-2] == batch
            and buffer.shape[-1] == padded_columns
        ):
            # A slice of whole tiles lacks the padding rows, which nothing reads.
            whole_tiles = buffer.shape[-2] % self.tile_rows == 0 and rows <= buffer.shape[-2] <= padded_rows
            if whole_tiles and (buffer.stride()[-2:] == (padded_columns, 1) or buffer.numel() == 0):
                return buffer
        shape = (*batch, padded_rows, padded_columns)
        if buffer.numel() != math.prod(shape):
            raise ValueError(
                f"{argument} in the {self.name} layout must hold the {math.prod(shape)} bytes of shape "
                f"{shape}, got {buffer.numel()} in shape {tuple(buffer.shape)}"
            )
        if not buffer.is_contiguous():
            raise ValueError(
                f"{argument} in the {self.name} layout must be contiguous, got strides {buffer.stride()} "
                f"for shape {tuple(buffer.shape)}"
            )
        return buffer.view(shape)

    def apply(self, plain: torch.Tensor) -> torch.Tensor:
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

    def _digit_sizes(self, shape: tuple[int, ...]) -> list[int]:
        tiles_down = math.prod(shape[:-1]) // self.tile_rows
        return [tiles_down, *self.row_digits, shape[-1] // self.tile_columns, *self.column_digits]

    def _permutation(self) -> list[int]:
        tiles_across = len(self.row_digits) + 1
        return [0, tiles_across, *(digit + (1 if digit + 1 < tiles_across else 2) for digit in self.order)]


CUBLAS_SCALES = Shuffle("cublas", (4, 32), (4,), order=(1, 0, 2), row_padding=128)
AITER_SCALES = Shuffle("aiter", (2, 16), (2, 4), order=(3, 1, 2, 0), row_padding=256, fill=0x7F)
AITER_CODES = Shuffle("aiter", (16,), (16,), order=(0, 1), row_padding=16)

SCALE_SHUFFLES = {"cublas": CUBLAS_SCALES, "aiter": AITER_SCALES}
SCALE_LAYOUTS = ("plain", *SCALE_SHUFFLES)
CODE_LAYOUTS = ("plain", "aiter")


def scales_shape(shape: tuple[int, ...], block: int, scale_layout: str) -> tuple[int, ...]:
    """The shape of the scales that `quantize` gives a tensor of logical `shape`."""
    if scale_layout == "plain":
        return (*shape[:-1], shape[-1] // block)
    rows = shape[-2] if len(shape) > 1 else 1
    return (*shape[:-2], *SCALE_SHUFFLES[scale_layout].padded_shape(rows, shape[-1] // block))


def check_aiter_codes(codes: torch.Tensor) -> None:
    check_tensor("codes", codes, CODE_DTYPES)
    if codes.dim() < 2 or codes.shape[-2] % 16 or codes.shape[-1] % 16:
        raise ValueError(
            "codes in the aiter layout must have shape [..., N, K/2] with N and K/2 multiples of 16, "
            f"got {tuple(codes.shape)}"
        )
