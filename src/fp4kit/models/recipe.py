"""The options of `quantize_model`, and the layers that they select."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from ..checkpoints.dialects import gpt_oss
from ..checkpoints.errors import some_of
from ..checkpoints.fused_groups import fused_groups
from ..core.checks import check_name
from ..core.extras import own_release
from ..core.formats import FORMATS, MXFP4, NVFP4
from ..core.validation import check_activations
from . import exclusions
from .export import fp4_modules
from .matching import LayerSpec, LinearSpec, layer_spec


@dataclass(frozen=True)
class Recipe:
    """The validated options of `quantize_model`."""

    format: str
    rule: str | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    activations: str | None
    activation_rule: str | None
    share_global_scales: bool
    is_default_format: bool

    @staticmethod
    def of(
        format: str | None = None,
        rule: str | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        activations: str | None = None,
        activation_rule: str | None = None,
        share_global_scales: bool = True,
    ) -> "Recipe":
        name = NVFP4.name if format is None else format
        check_name("format", name, FORMATS)
        if rule is not None:
            check_name(f"rule for {name}", rule, FORMATS[name].rules)
        check_activations(activations, activation_rule)
        included = _patterns("include", "*" if include is None else include)
        excluded = _patterns("exclude", exclude or ())
        return Recipe(
            name, rule, included, excluded, activations, activation_rule, share_global_scales, format is None
        )

    @property
    def weight_rule(self) -> str:
        """A model is quantized once and used for long, so it defaults to the slower rule with less error."""
        return self.rule or "mse"

    @property
    def rounding(self) -> frozenset[str]:
        """The `methods` of a matrix that is rounded."""
        return frozenset({f'rounding with the rule "{self.weight_rule}" ({own_release()})'})

    def for_model(self, model: torch.nn.Module) -> "Recipe":
        """Defaults gpt-oss to MXFP4, the only format that servers take, unless an option needs NVFP4."""
        kinds = {owner.config.model_type for _, owner in exclusions.transformers_models(model)}
        suits_mxfp4 = self.rule in (None, *MXFP4.rules) and self.activations != NVFP4.name
        if self.is_default_format and gpt_oss.MODEL_TYPE in kinds and suits_mxfp4:
            return replace(self, format=MXFP4.name)
        return self

    def select(self, model: torch.nn.Module, unservable: Collection[str] = ()) -> dict[str, LayerSpec]:
        """Returns the specs of the layers to quantize, by path.

        `unservable` names further layers that stay dense by default, since servers could not load them.
        """
        modules = dict(model.named_modules())
        for pattern in *self.include, *self.exclude:
            if not any(matches(path, pattern) for path in modules):
                raise ValueError(f"the pattern {pattern!r} matches no module of the model")
        specs = {path: spec for path, module in modules.items() if (spec := layer_spec(module))}
        kept = self._kept_by_default(model, specs, {*exclusions.dense_in_servers(model), *unservable})
        block = max(FORMATS[name].block for name in (self.format, self.activations) if name in FORMATS)
        chosen: dict[str, LayerSpec] = {}
        ragged = []
        unknown = []
        for path, module in modules.items():
            if path in kept or not self._is_requested(path):
                continue
            if (spec := specs.get(path)) is None:
                if "expert" in path and any(w.dim() == 3 for w in module.parameters(recurse=False)):
                    unknown.append(path)
                continue
            shapes = [spec.shape] if isinstance(spec, LinearSpec) else spec.shapes.values()
            if any(k % block or not n * k for n, k in shapes):
                ragged.append(path)
            else:
                chosen[path] = spec
        warn_unquantized(ragged, f"their inputs are not whole blocks of {block}")
        warn_unquantized(unknown, "their kind is unknown")
        chosen = self.completed(model, chosen)
        self._warn_of_ties(model, chosen)
        return chosen

    def completed(self, model: torch.nn.Module, chosen: Mapping[str, LayerSpec]) -> dict[str, LayerSpec]:
        """Drops each layer that servers fuse with one that stays dense.

        Raises if a pattern selects nothing.
        """
        done = fp4_modules(model)
        linears = {
            path: module.in_features
            for path, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and path not in done
        }
        # If the caller's own patterns split a group, that is their choice, and saving warns of it.
        broken: list[str] = []
        for group in fused_groups(linears) if any(exclusions.transformers_models(model)) else ():
            if any(path not in chosen and self._is_requested(path) for path in group):
                broken += (path for path in group if path in chosen)
        warn_unquantized(broken, "servers fuse them with a layer that stays dense")
        result = {path: spec for path, spec in chosen.items() if path not in broken}
        for pattern in self.include:
            if pattern != "*" and not any(matches(path, pattern) for path in (*result, *done)):
                raise ValueError(
                    f"the pattern {pattern!r} quantizes nothing. Only linear layers and experts can be FP4, "
                    "in whole blocks; an output layer, a router or a tied layer needs its own name"
                )
        if not result:
            raise ValueError("the model has no layer that is left to quantize")
        return result

    def _warn_of_ties(self, model: torch.nn.Module, chosen: Mapping[str, LayerSpec]) -> None:
        """Warns of layers whose dense weights must stay for another module, such as an embedding."""
        groups = ({name.removesuffix(".weight") for name in own} for own in exclusions.tied_weights(model))
        copied = {path for group in groups if group - chosen.keys() for path in group & chosen.keys()}
        if shapes := [spec.shape for path in copied if isinstance(spec := chosen[path], LinearSpec)]:
            added = sum(n * (k // 2 + k // FORMATS[self.format].block) for n, k in shapes)
            warnings.warn(
                f"quantizing {some_of(sorted(copied))} makes the model and its checkpoint larger, by "
                f"{added:,} bytes. Its weights are tied to another module, such as the embedding, which "
                "keeps them dense",
                stacklevel=4,
            )

    def _is_requested(self, path: str) -> bool:
        return _matches_any(path, self.include) and not _matches_any(path, self.exclude)

    def _kept_by_default(self, model: torch.nn.Module, specs: Collection[str], servers: set[str]) -> set[str]:
        sensitive = exclusions.sensitive(model)
        usual = [
            path for path in (*specs, *fp4_modules(model)) if path not in servers and path not in sensitive
        ]
        # A pattern such as "*" or "mlp", which matches some ordinary layers, does not ask for those that
        # servers build dense.
        aimed = [
            pattern
            for pattern in self.include
            if pattern != "*" and not any(matches(path, pattern) for path in usual)
        ]
        named = {
            path for path in sensitive if any(f".{path}".endswith(f".{pattern}") for pattern in self.include)
        }
        return (sensitive | {path for path in servers if not _matches_any(path, aimed)}) - named


def warn_unquantized(paths: Collection[str], reason: str) -> None:
    if paths:
        warnings.warn(f"fp4kit leaves layers unquantized, as {reason}: {some_of(paths)}", stacklevel=4)


def _patterns(argument: str, patterns: str | Iterable[str]) -> tuple[str, ...]:
    is_single = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    listed: tuple[Any, ...] = (patterns,) if is_single else tuple(patterns)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must be a string or several, got {type(pattern).__name__}")
    return listed


def _matches_any(path: str, patterns: Iterable[str]) -> bool:
    return any(matches(path, pattern) for pattern in patterns)


def matches(path: str, pattern: str) -> bool:
    """A pattern stands for whole names, anywhere in a path: "mlp.gate" is not "mlp.gate_proj"."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")
