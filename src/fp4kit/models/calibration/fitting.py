"""Quantizes some matrices for their inputs, and keeps only what beats rounding on held-out tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ...checkpoints.matrix import Matrix
from ...core.formats import FORMATS, NVFP4
from ...core.tensor import FP4Tensor
from ...ops.functional import dequantize, quantize
from ...reference import automatic_global_scale
from ..lazy_quantize import GroupAmax
from ..recipe import Recipe
from .folds import MAX_SCALE, Fold, row_divisors
from .gptq import gptq
from .inputs import Inputs

MIN_TOKENS = 32  # A matrix with fewer is rounded.
# The global scale leaves room for a weight whose row and column both get a fold's largest scale.
_HEADROOM = MAX_SCALE**2
_BATCH_ELEMENTS = 1 << 27


class Fitted(NamedTuple):
    weight: FP4Tensor  # It is on the CPU.
    is_rounded: bool
    tokens: int = 0
    input_amax: float = 0.0
    # These are sums of squares on the held-out tokens: of the outputs, their errors, and rounding's errors.
    outputs: float = 0.0
    errors: float = 0.0
    rounding_errors: float = 0.0


class Fitter:
    def __init__(
        self, recipe: Recipe, amax: GroupAmax, vectors: Callable[[str], Mapping[str, torch.Tensor]]
    ) -> None:
        """`vectors` returns a producer's bias, and a norm's weight, by name and in their own dtypes."""
        self._recipe, self._amax, self._vectors = recipe, amax, vectors
        self.changed: dict[str, torch.Tensor] = {}  # These are the vectors after the folds, by full name.

    def rounded(self, matrix: Matrix, device: torch.device) -> FP4Tensor:
        recipe, scale = self._recipe, self._global_scale(matrix, device)
        return quantize(_weights(matrix, device), recipe.format, rule=recipe.weight_rule, global_scale=scale)

    def fit(
        self, matrices: Mapping[str, Matrix], inputs: Mapping[str, Inputs], folds: Sequence[Fold]
    ) -> dict[str, Fitted]:
        rounded = {name: self._rounding(matrix, inputs[name]) for name, matrix in matrices.items()}
        usable = {name for name in matrices if inputs[name].count >= MIN_TOKENS}
        scales = {
            fold: self._fold_scales(fold, matrices, inputs) for fold in folds if _members(fold) <= usable
        }
        results = dict(rounded)
        pending = usable
        while pending:
            problems = [
                _Problem(name, matrix, inputs[name], *_scales_of(name, matrix, scales))
                for name, matrix in matrices.items()
                if name in pending
            ]
            for problem, q in self._solutions(problems):
                baseline = rounded[problem.name]
                results[problem.name] = baseline if q is None else problem.better_of(q, baseline)
            # A rounded matrix cannot take part in a fold, so the other members start again without it.
            failed = [fold for fold in scales if any(results[name].is_rounded for name in _members(fold))]
            pending = {name for fold in failed for name in _members(fold)}
            scales = {fold: own for fold, own in scales.items() if fold not in failed}
        for fold, own in scales.items():
            for name, vector in self._vectors(fold.producer).items():
                self.changed[f"{fold.producer}.{name}"] = fold.divided(name, vector, own).to(vector.dtype)
        return results

    def _global_scale(self, matrix: Matrix, device: torch.device) -> torch.Tensor | None:
        largest = self._amax.largest(matrix.name)
        scale = automatic_global_scale(torch.tensor([largest], dtype=torch.float32, device=device))
        return scale * _HEADROOM if self._recipe.format == NVFP4.name else None

    def _rounding(self, matrix: Matrix, inputs: Inputs) -> Fitted:
        q = self.rounded(matrix, inputs.device)
        if not inputs.count:
            return Fitted(q.to("cpu"), True)
        w = _weights(matrix, inputs.device)
        errors, largest = _squares(inputs, dequantize(q) - w), float(inputs.maxima.max())
        return Fitted(q.to("cpu"), True, inputs.count, largest, _squares(inputs, w), errors, errors)

    def _fold_scales(
        self, fold: Fold, matrices: Mapping[str, Matrix], inputs: Mapping[str, Inputs]
    ) -> torch.Tensor:
        shared = inputs[fold.consumers[0]]
        consumers = [_weights(matrices[name], shared.device) for name in fold.consumers]
        scales = fold.scales(shared.energies, consumers)
        if fold.offset is None:
            return scales
        return fold.exact_scales(self._vectors(fold.producer)["weight"], scales)

    def _solutions(self, problems: Sequence["_Problem"]) -> Iterator[tuple["_Problem", FP4Tensor | None]]:
        """Yields each problem with its result, or with None if its Hessian is singular.

        Matrices with one Hessian are stacked by rows. Stacks of one shape, such as those of experts, form a
        batch, since GPTQ takes a few small steps for each column whatever their size.
        """
        stacks = defaultdict(list)
        for problem in problems:
            stacks[problem.inputs, problem.fold].append(problem)
        by_shape = defaultdict(list)
        for (inputs, _), stack in stacks.items():
            n = sum(problem.matrix.shape[0] for problem in stack)
            by_shape[n, stack[0].matrix.shape[1], inputs.device].append(stack)
        for (n, k, device), alike in by_shape.items():
            size = max(_BATCH_ELEMENTS // (k * (n + k)), 1)
            for start in range(0, len(alike), size):
                yield from self._solve(alike[start : start + size], device)

    def _solve(
        self, stacks: Sequence[Sequence["_Problem"]], device: torch.device
    ) -> Iterator[tuple["_Problem", FP4Tensor | None]]:
        format = FORMATS[self._recipe.format]
        scale = {p.name: self._global_scale(p.matrix, device) for stack in stacks for p in stack}
        codes, scale_bytes, is_definite = gptq(
            torch.stack([torch.cat([p.folded(scale[p.name]) for p in stack]) for stack in stacks]),
            torch.stack([stack[0].hessian() for stack in stacks]),
            format,
        )
        for index, (stack, is_solved) in enumerate(zip(stacks, is_definite.tolist(), strict=True)):
            sizes = [problem.matrix.shape[0] for problem in stack]
            parts = zip(stack, codes[index].split(sizes), scale_bytes[index].split(sizes), strict=True)
            for problem, own_codes, own_bytes in parts:
                own_scales = own_bytes.clone().view(format.scale_dtype)
                q = FP4Tensor(own_codes.clone(), own_scales, format.name, scale[problem.name])
                yield problem, q if is_solved else None


class _Problem(NamedTuple):
    name: str
    matrix: Matrix
    inputs: Inputs
    fold: Fold | None  # This is the fold that scales its columns.
    columns: torch.Tensor  # These multiply its columns.
    rows: torch.Tensor  # These divide its rows.

    def folded(self, global_scale: torch.Tensor | None) -> torch.Tensor:
        w = _weights(self.matrix, self.inputs.device)
        w = w * self.columns.to(w) / self.rows.to(w)[:, None]
        return w if global_scale is None else w / global_scale

    def hessian(self) -> torch.Tensor:
        """Returns the Hessian of the folded inputs, with damping."""
        hessian = self.inputs.hessian()
        columns = self.columns.to(hessian)
        hessian.div_(columns).div_(columns[:, None])
        # The fewer tokens there are for each column, the more of the correlations are noise. Most of the
        # damping is relative to a column's own energy, so that a few strong columns do not flatten the rest.
        # The constants were tuned on SmolLM2, from 32 tokens to 16,000.
        damping = min(max(2 * len(hessian) / self.inputs.fitted, 0.05), 6.0)
        diagonal = hessian.diagonal()
        hessian /= diagonal.mean()
        diagonal.mul_(1 + damping).add_(damping / 5)
        return hessian

    def better_of(self, q: FP4Tensor, rounded: Fitted) -> Fitted:
        w = _weights(self.matrix, self.inputs.device)
        columns = self.columns.to(w)
        errors = _squares(self.inputs, dequantize(q).mul_(self.rows.to(w)[:, None]).div_(columns).sub_(w))
        if not errors < rounded.errors:  # This also catches NaN.
            return rounded
        input_amax = float((self.inputs.maxima / columns).max())
        return rounded._replace(weight=q.to("cpu"), is_rounded=False, input_amax=input_amax, errors=errors)


def _scales_of(
    name: str, matrix: Matrix, scales: Mapping[Fold, torch.Tensor]
) -> tuple[Fold | None, torch.Tensor, torch.Tensor]:
    n, k = matrix.shape
    consumed = next((fold for fold in scales if name in fold.consumers), None)
    produced = next((own for fold, own in scales.items() if name == fold.producer), torch.ones(n))
    columns = torch.ones(k) if consumed is None else scales[consumed][consumed.channels]
    return consumed, columns, row_divisors(produced, n)


def _members(fold: Fold) -> set[str]:
    """Returns the names of a fold's matrices."""
    return {*fold.consumers, fold.producer} if fold.offset is None else set(fold.consumers)


def _weights(matrix: Matrix, device: torch.device) -> torch.Tensor:
    w: torch.Tensor = matrix.whole().to(device).float()
    return w


def _squares(inputs: Inputs, w: torch.Tensor) -> float:
    return sum(
        float(torch.linalg.vector_norm(x @ w.T, dim=1).double().square().sum()) for x in inputs.held_out()
    )
