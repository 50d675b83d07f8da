"""The options of `quantize_model`, and the layers that they select."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from ..arguments import check_name
from ..checkpoints.errors import some_of
from ..formats import FORMATS
from .forms import Form, LinearForm, form_of

_HEADS = "score", "classifier", "qa_outputs"  # of transformers' other tasks
_ADAPTERS = "lora_A", "lora_B"
_ROUTERS = "gate", "router", "shared_expert_gate"


@dataclass(frozen=True)
class Recipe:
    format: str
    rule: str | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    activations: str | None
    share_global_scales: bool

    @staticmethod
    def of(
        format: str,
        rule: str | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        activations: str | None = None,
        share_global_scales: bool = False,
    ) -> "Recipe":
        check_name("format", format, FORMATS)
        if rule is not None:
            check_name(f"rule for {format}", rule, FORMATS[format].rules)
        if activations is not None:
            check_name("activations", activations, FORMATS)
        patterns = (
            _patterns("include", "*" if include is None else include),
            _patterns("exclude", exclude or ()),
        )
        return Recipe(format, rule, *patterns, activations, share_global_scales)

    def select(self, model: torch.nn.Module) -> dict[str, Form]:
        modules = dict(model.named_modules())
        for pattern in *self.include, *self.exclude:
            if not any(matches(path, pattern) for path in modules):
                raise ValueError(f"the pattern {pattern!r} matches no module of the model")
        sensitive = _sensitive(model)
        block = max(FORMATS[own].block for own in (self.format, self.activations) if own)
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
        warn_unquantized(ragged, f"their inputs are not whole blocks of {block}")
        warn_unquantized(unknown, "their kind is unknown")
        if not chosen:
            raise ValueError("the model has no layer that is left to quantize")
        return chosen

    def _wants(self, path: str, is_sensitive: bool) -> bool:
        if any(matches(path, pattern) for pattern in self.exclude):
            return False
        if is_sensitive:  # only its own name includes it
            return any(f".{path}".endswith(f".{pattern}") for pattern in self.include)
        return any(matches(path, pattern) for pattern in self.include)


def warn_unquantized(paths: Collection[str], reason: str) -> None:
    if paths:
        warnings.warn(f"fp4kit leaves layers unquantized, as {reason}: {some_of(paths)}", stacklevel=4)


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
