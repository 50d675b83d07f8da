"""Translates between a checkpoint's names and a model's, with transformers' own rules."""

from collections.abc import Collection
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

# What these do to an expert's weights, its name and its shape tell us too.
_STACKING = "MergeModulelist", "Concatenate", "Transpose"


class ModelNames:
    """Finds the parameter of a dense model that a stored tensor is for."""

    def __init__(self, model: Any) -> None:
        self._renamings, self._converters = _split(get_model_conversion_mapping(model))
        self._prefix, self._state = model.base_model_prefix, model.state_dict()
        self._operations = {
            pattern: converter.operations
            for converter in self._converters
            for pattern in converter.source_patterns
        }

    def parameter(self, key: str) -> str | None:
        """None unless it is loaded as it is."""
        name, pattern = self._rename(key, self._renamings, self._converters)
        if name not in self._state and key in self._state:
            return key
        return name if pattern is None and name in self._state else None

    def experts(self, key: str, layer: str) -> str | None:
        """The module that holds this expert's weights, or this stack, with those of the others."""
        name, pattern = self._rename(key, self._renamings, self._converters)
        if pattern is not None and not all(map(_is_stacking, self._operations[pattern])):
            return None
        if name not in self._state:
            name, _ = self._rename(f"{layer}.down_proj", self._renamings, [])
        return name.rpartition(".")[0] if name in self._state else None

    def _rename(self, key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(key, renamings, converters, self._prefix, self._state)


class StoredNames:
    """The names that `save_pretrained` would give a model's layers."""

    def __init__(self, model: Any, linear_layers: Collection[str]) -> None:
        conversions = getattr(model, "_weight_conversions", None)
        if conversions is None:
            usual = get_model_conversion_mapping(model, add_legacy=False)
            conversions = [conversion for conversion in usual if not isinstance(conversion, PrefixChange)]
        self._renamings, converters = _split(
            [conversion.reverse_transform() for conversion in conversions[::-1]]
        )
        # Packed layers cannot be cut or joined as dense ones would be. The model's own names load too.
        self.are_the_models = any(
            rename_source_key(f"{path}.weight", [], converters)[1] for path in linear_layers
        )
        self._numbered = any(".w1." in pattern for own in converters for pattern in own.target_patterns)

    def module(self, path: str) -> str:
        if self.are_the_models:
            return path
        return rename_source_key(f"{path}.weight", self._renamings, [])[0].removesuffix(".weight")

    def expert(self, path: str) -> str:
        """Of one of its projections."""
        expert, _, projection = path.rpartition(".")
        if self._numbered and not self.are_the_models:
            projection = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[projection]
        return self.module(f"{expert}.{projection}")


class Hiding(WeightRenaming):
    """Gives the tensors that we load ourselves one name, which the model is told to ignore."""

    NAME = "loaded_by_fp4kit"

    def __init__(self, keys: Collection[str]) -> None:
        super().__init__(self.NAME, self.NAME)
        self._keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.NAME if source_key in self._keys else source_key, None


def _is_stacking(operation: Any) -> bool:
    return type(operation).__name__ in _STACKING and getattr(operation, "check_dims", True)


def _split(conversions: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    return renamings, [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
