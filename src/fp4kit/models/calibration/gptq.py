"""GPTQ with a search of each block's scale, for a batch of matrices.

For each row w it looks for the FP4 row q with the least (w - q) H (w - q)^T, where the Hessian H is the sum
of x^T x over the layer's inputs. With H = R R^T and R upper triangular, that loss is |(w - q) R|^2, so the
columns can be rounded in order, and each makes up for the errors of those before it.
"""

import torch

from ...core.formats import E2M1_MAX, MXFP4, NVFP4, Format
from ...reference import decoding, encoding

# These are the offsets from the default scale byte that are tried. The default is first, so it wins ties.
_OFFSETS = {NVFP4: (0, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8), MXFP4: (0, -1, 1)}
_EXPONENT_BITS = 0x7F800000
# Adding this multiple of a power of two to a float32 leaves one mantissa bit for that binade, as E2M1 has.
_ROUNDER = 1.5 * 2**22


def gptq(w: torch.Tensor, hessian: torch.Tensor, format: Format) -> tuple[torch.Tensor, ...]:
    """Quantizes float32 [B, N, K], which is already divided by any global scale.

    Returns the codes and the scale bytes, and whether each of the Hessians [B, K, K] was positive definite.
    The result for any other Hessian is meaningless.
    """
    order = _activation_order(hessian.diagonal(0, 1, 2), format.block)
    hessian = _reordered(_reordered(hessian, order, 1), order, 2)
    rounding = _Rounding(_reordered(w.mT, order, 1), format)
    factor, is_definite = _upper_cholesky(hessian)
    rounding.sweep(factor)
    del factor
    rounding.refine(hessian)
    nibbles = _reordered(encoding.e2m1_nibbles(rounding.values).mT, order.argsort(), 2)
    scale_bytes = _reordered(rounding.scale_bytes.mT, order[:, :: format.block].argsort(), 2)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scale_bytes, is_definite


class _Rounding:
    """The state of the search. Its tensors are transposed to [B, K, N], so that a column is contiguous."""

    def __init__(self, w: torch.Tensor, format: Format) -> None:
        self._format = format
        self._offsets = torch.tensor(_OFFSETS[format], device=w.device)[:, None]
        self._blocks = [slice(start, start + format.block) for start in range(0, w.shape[1], format.block)]
        self._errors = w  # This is w - q, and q starts as zero.
        self.values = torch.empty_like(w)
        self.scale_bytes = w.new_empty(len(w), len(self._blocks), w.shape[2], dtype=torch.uint8)

    def sweep(self, factor: torch.Tensor) -> None:
        """Rounds the blocks in order, and counts on the later ones to make up for each."""
        errors = self._errors
        inverses = _inverse(self._diagonal_blocks(factor))
        for index, (block, inverse) in enumerate(zip(self._blocks, inverses, strict=True)):
            feedback = factor[:, : block.start, block] @ inverse
            target = torch.baddbmm(errors[:, block], feedback.mT, errors[:, : block.start])
            self.values[:, block], self.scale_bytes[:, index] = self._search(target, inverse)
            errors[:, block] -= self._decoded(self.values[:, block], self.scale_bytes[:, index])

    def refine(self, hessian: torch.Tensor) -> None:
        """Rounds each block again with all others fixed (coordinate descent), where that lowers the loss."""
        factors, _ = _upper_cholesky(self._diagonal_blocks(hessian))
        for index, (block, inverse) in enumerate(zip(self._blocks, _inverse(factors), strict=True)):
            old = self._decoded(self.values[:, block], self.scale_bytes[:, index])
            target = torch.baddbmm(old, inverse.mT @ inverse, hessian[:, block] @ self._errors)
            values, scale_bytes = self._search(target, inverse)
            new = self._decoded(values, scale_bytes)
            unit = decoding.scale_values(scale_bytes[:, None], self._format)
            before, after = ((factors[index].mT @ ((target - q) / unit)).square().sum(1) for q in (old, new))
            is_better = after < before
            self.values[:, block] = values.where(is_better[:, None], self.values[:, block])
            self.scale_bytes[:, index] = scale_bytes.where(is_better, self.scale_bytes[:, index])
            self._errors[:, block] += (old - new) * is_better[:, None]

    def _search(self, target: torch.Tensor, inverse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs GPTQ through one block under every candidate scale, and keeps the best for each row of w.

        `inverse` is that of the block's own R. Returns the E2M1 values and the scale bytes.
        """
        default = encoding.scale_bytes_by_rule(target.abs().amax(1, keepdim=True), self._format)
        candidates = encoding.offset_scale_bytes(default, self._offsets, self._format)  # [B, candidates, N]
        scales = decoding.scale_values(candidates, self._format)
        pivots = inverse.diagonal(0, 1, 2)
        feedback = (inverse / pivots[:, :, None]).mT

        # All candidates run side by side, in units of their scale. Each column is replaced by its error.
        x = (target[:, :, None] / scales[:, None]).flatten(2)
        values = torch.empty_like(x)
        for index, (column, value) in enumerate(zip(x.split(1, 1), values.split(1, 1), strict=True)):
            column.baddbmm_(feedback[:, index : index + 1, :index], x[:, :index], alpha=-1)
            torch.clamp(column, -E2M1_MAX, E2M1_MAX, out=value)
            binade = (value.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1)
            column -= value.add_(binade, alpha=_ROUNDER).sub_(binade, alpha=_ROUNDER)

        # Losses are in units of the default scale, since the square of an MXFP4 scale can overflow.
        losses = (pivots[:, None] ** -2 @ x.square_()).view_as(scales) * (scales / scales[:, :1]).square()
        best = losses.min(1, keepdim=True).indices
        values = values.unflatten(2, scales.shape[1:]).take_along_dim(best[:, None], 2)
        return values.squeeze(2), candidates.gather(1, best).squeeze(1)

    def _decoded(self, values: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
        return values * decoding.scale_values(scale_bytes[:, None], self._format)

    def _diagonal_blocks(self, matrices: torch.Tensor) -> torch.Tensor:
        return torch.stack([matrices[:, block, block] for block in self._blocks])


def _activation_order(energies: torch.Tensor, size: int) -> torch.Tensor:
    """Orders the blocks, and the columns within each, by falling energy. The weak ones absorb the errors."""
    blocks = energies.reshape(len(energies), -1, size)
    starts = torch.arange(0, energies.shape[1], size, device=energies.device)
    columns = blocks.argsort(dim=2, descending=True, stable=True) + starts[:, None]
    outer = blocks.sum(2).argsort(dim=1, descending=True, stable=True)
    return _reordered(columns, outer, 1).flatten(1)


def _reordered(matrices: torch.Tensor, order: torch.Tensor, dim: int) -> torch.Tensor:
    return matrices.gather(dim, order.unsqueeze(3 - dim).expand_as(matrices))


def _upper_cholesky(hessian: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns R, which is the usual factor with the indices reversed, and whether it exists."""
    lower, failures = torch.linalg.cholesky_ex(hessian.flip(-2, -1))
    # On a GPU, NaN is no failure. Wherever it lies, it spreads to the diagonal.
    return lower.flip(-2, -1), (failures == 0) & lower.diagonal(0, -2, -1).isfinite().all(-1)


def _inverse(upper: torch.Tensor) -> torch.Tensor:
    identity = torch.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
    inverse: torch.Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse
