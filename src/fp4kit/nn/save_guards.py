"""Makes other libraries' `save_pretrained` refuse a model that has FP4 layers, before it writes anything.

They would store our buffers, and on loading give random values to the dense weights that they miss. The
methods are wrapped on their classes, and for a model without FP4 layers the wrapper only calls the method.
Nothing narrower protects as well. A guard on the quantized model would miss its parent or its pipeline. A
state dict hook never runs in `save_pretrained(state_dict=...)`, and otherwise runs only after huggingface_hub
has deleted the folder's old config.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

_guarded: weakref.WeakSet[type] = weakref.WeakSet()


@functools.cache
def guard_saving() -> None:
    """Installs the guards when the first FP4 module is made or unpickled. Later calls do nothing."""
    _watch_new_models()
    _guard_pipelines()
    for kind in _with_subclasses(torch.nn.Module):
        _guard_class(kind)


def _watch_new_models() -> None:
    """Guards a class that is defined or imported later, when one of its instances is given a child."""

    def on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if hasattr(type(parent), "save_pretrained") and type(parent) not in _guarded:
            _guard_class(type(parent))
            _guard_pipelines()

    torch.nn.modules.module.register_module_module_registration_hook(on_new_child)


def _guard_pipelines() -> None:
    """Guards diffusers' pipelines, which are not modules, and would first save their dense components."""
    if (diffusers := sys.modules.get("diffusers")) is None:
        return
    with contextlib.suppress(RuntimeError):  # If diffusers cannot import its pipelines, none exists.
        _guard_class(diffusers.DiffusionPipeline)
    for kind in _with_subclasses(diffusers.ConfigMixin):
        if hasattr(kind, "components"):
            _guard_class(kind)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _guard_class(kind: type) -> None:
    for owner in kind.__mro__:
        if owner in _guarded:
            continue
        _guarded.add(owner)
        library = _library(owner)
        names = ("save_pretrained", "save") if library == "sentence_transformers" else ("save_pretrained",)
        for name in names:
            if library != "peft" and inspect.isfunction(save := vars(owner).get(name)):
                setattr(owner, name, _guard_method(save, library))


def _guard_method(save: Callable[..., Any], library: str) -> Callable[..., Any]:
    @functools.wraps(save)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (path := next(_written_fp4_layers(self, library), None)) is not None:
            advice = (
                "use fp4kit.save_model(model, path)"
                if library == "transformers"
                else "save the model's state_dict() with safetensors.torch.save_file. To load that, build "
                "the model, call quantize_model on it in the same way, and then load_state_dict"
            )
            raise ValueError(
                f"{type(self).__name__}.{save.__name__} cannot write FP4 layers such as {path}, since "
                f"loading would give them random weights; {advice}"
            )
        return save(self, *args, **kwargs)

    return checked


def _written_fp4_layers(saved: Any, library: str) -> Iterator[str]:
    if not isinstance(saved, torch.nn.Module):
        # A pipeline holds its components as attributes.
        for name, component in getattr(saved, "__dict__", {}).items():
            if isinstance(component, torch.nn.Module):
                yield from (f"{name}.{path}" for path in _written_fp4_layers(component, library))
        return
    # Of a model that has an adapter, transformers and PEFT save only the adapter. That does not hold for a
    # part of the saved model, except in sentence-transformers, which asks each part to save itself.
    if _is_peft_model(saved) or (library == "transformers" and _has_adapter(saved)):
        return
    skipped: set[torch.nn.Module] = set()
    for path, module in saved.named_modules():
        if library == "sentence_transformers" and _has_adapter(module):
            skipped.update(module.modules())
        if "_weight_buffers" in vars(module) and module not in skipped:
            yield path


def _has_adapter(module: torch.nn.Module) -> bool:
    return _is_peft_model(module) or bool(vars(module).get("_hf_peft_config_loaded"))


def _is_peft_model(module: torch.nn.Module) -> bool:
    return any(_library(kind) == "peft" and "save_pretrained" in vars(kind) for kind in type(module).__mro__)


def _library(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
