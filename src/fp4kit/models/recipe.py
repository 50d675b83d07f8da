"""Which layers are quantized, and how."""

import functools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from .. import reference
from ..arguments import check_name
from ..checkpoints.errors import some_of
from ..checkpoints.matrix import Matrix
from ..formats import FORMATS, NVFP4
from ..functional import quantize
from ..tensor import FP4Tensor
from .forms import ExpertsForm, LinearForm, form_of
from .layers import Layer

Form = LinearForm | ExpertsForm
Observer = Callable[[str, torch.Tensor, FP4Tensor], None]

_HEADS = "score", "classifier", "qa_outputs"  # of transformers' other tasks
_ADAPTERS = "lora_A", "lora_B"
_ROUTERS = "gate", "router", "shared_expert_gate"
# Layers that servers run as one, with one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FUSED_WITH = {name: names[0] for names in _FUSED for name in names}


@dataclass(frozen=True)
class Recipe:
    format: str
    rule: str | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    share_global_scales: bool

    @staticmethod
    def of(
        format: str,
        rule: str | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        share_global_scales: bool = False,
    ) -> "Recipe":
        check_name("format", format, FORMATS)
        if rule is not None:
            check_name(f"rule for {format}", rule, FORMATS[format].rules)
        patterns = (
            _patterns("include", "*" if include is None else include),
            _patterns("exclude", exclude or ()),
        )
        return Recipe(format, rule, *patterns, share_global_scales)

    def select(self, model: torch.nn.Module, activations: str | None = None) -> dict[str, Form]:
        modules = dict(model.named_modules())
        for pattern in *self.include, *self.exclude:
            if not any(matches(path, pattern) for path in modules):
                raise ValueError(f"the pattern {pattern!r} matches no module of the model")
        sensitive = _sensitive(model)
        block = max(FORMATS[own].block for own in (self.format, activations) if own)
        chosen: dict[str, Form] = {}
        ragged, unknown = [], []
        for path, module in modules.items():
            if not self._wants(path, path in sensitive):
                continue
            if (form := form_of(module)) is None:
                if "expert" in path and any(weight.dim() == 3 for weight in module.parameters(recurse=False)):
                    unknown.append(path)
                continue
            shapes = [form.shape] if isinstance(form, LinearForm) else form.shapes.values()
            if any(k % block or not n * k for n, k in shapes):
                ragged.append(path)
            else:
                chosen[path] = form
        for paths, reason in (
            (ragged, f"their inputs are not whole blocks of {block}"),
            (unknown, "their kind is unknown"),
        ):
            if paths:
                warnings.warn(
                    f"fp4kit leaves layers unquantized, as {reason}: {some_of(paths)}", stacklevel=3
                )
        if not chosen:
            raise ValueError("the model has no layer that is left to quantize")
        return chosen

    def apply(
        self,
        layers: Mapping[str, Layer],
        forms: Mapping[str, Form],
        device: torch.device | None = None,
        observer: Observer | None = None,
    ) -> tuple[dict[str, Layer], Callable[[], None]]:
        """Layers that quantize their matrices when read, and a function that checks all of those first."""
        group_of = {
            matrix.name: self._group(path, matrix.name, forms[path])
            for path, layer in layers.items()
            for matrix in layer.matrices()
        }
        members = defaultdict(list)
        for layer in layers.values():
            for matrix in layer.matrices():
                members[group_of[matrix.name]].append(matrix)

        @functools.cache
        def largest(group: str) -> float:
            return max(map(_largest_magnitude, members.pop(group)))  # popped, so that they can be freed

        def quantizing(matrix: Matrix) -> Matrix:
            def read(rows: slice, columns: slice) -> FP4Tensor:
                amax, dense = largest(group_of[matrix.name]), matrix.read(rows, columns)
                dense = dense.to(device, torch.float32 if dense.dtype == torch.float64 else None)
                scale = reference.automatic_global_scale(dense.new_tensor([amax], dtype=torch.float32))
                q = quantize(
                    dense,
                    self.format,
                    rule=self.rule,
                    global_scale=scale if self.format == NVFP4.name else None,
                )
                if observer is not None:
                    observer(matrix.name, dense, q)
                return q

            return replace(matrix, format=self.format, read=read)

        def check() -> None:
            for group in list(members):
                largest(group)

        return {path: layer.map(quantizing) for path, layer in layers.items()}, check

    def _wants(self, path: str, is_sensitive: bool) -> bool:
        if any(matches(path, pattern) for pattern in self.exclude):
            return False
        if is_sensitive:  # only its own name includes it
            return any(f".{path}".endswith(f".{pattern}") for pattern in self.include)
        return any(matches(path, pattern) for pattern in self.include)

    def _group(self, path: str, name: str, form: Form) -> str:
        """Matrices of one group share a global scale."""
        parent, _, last = name.rpartition(".")
        if isinstance(form, ExpertsForm) and form.transposed:  # their checkpoints have one for a whole stack
            return f"{path}.{_FUSED_WITH.get(last, last)}"
        return f"{parent}.{_FUSED_WITH.get(last, last)}" if self.share_global_scales else name


def _patterns(argument: str, patterns: str | Iterable[str]) -> tuple[str, ...]:
    listed = (
        (patterns,) if isinstance(patterns, str) or not isinstance(patterns, Iterable) else tuple(patterns)
    )
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must be a string or several, got {type(pattern).__name__}")
    return listed


def matches(path: str, pattern: str) -> bool:
    """A pattern stands for whole names, anywhere in a path: "mlp.gate" is not "mlp.gate_proj"."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _sensitive(model: Any) -> set[str]:
    """Output layers, routers, adapters, and layers whose weight another module keeps."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    # While `from_pretrained` builds a model, its ties are only declared.
    declared = {name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair}
    found = set()
    for path, module in model.named_modules():
        parent, _, name = path.rpartition(".")
        holder = model.get_submodule(parent)
        is_head = module is head or name == "lm_head" or (name in _HEADS and hasattr(holder, "base_model"))
        is_router = (name in _ROUTERS and hasattr(holder, "experts")) or parent.endswith(".router")
        is_tied = owners[id(module._parameters.get("weight"))] > 1 or f"{path}.weight" in declared
        if is_head or is_router or is_tied or name in _ADAPTERS or (path and parent in found):
            found.add(path)
    return found


def _largest_magnitude(matrix: Matrix) -> float:
    dense = matrix.whole()
    if dense.is_meta:
        return 1.0
    largest = float(torch.stack(torch.aminmax(dense)).float().abs().max())
    if not math.isfinite(largest):
        raise ValueError(f"the weights of {matrix.name} hold NaN or Inf")
    return largest
