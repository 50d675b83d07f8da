"""Loads and saves models whose code comes with their checkpoint, as named by the config's `auto_map`."""

import inspect
import shutil
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import custom_object_save, get_relative_import_files

from ...checkpoints.files import folder
from ...checkpoints.files.json_io import Json
from ...models.export import fp4_modules

_CAUSAL = "AutoModelForCausalLM"


def class_of_checkpoint(settings: Json) -> str | None:
    """Returns the name of the model's class if only the checkpoint's own code defines it."""
    match settings:
        case {"architectures": [str(name), *_], "auto_map": dict(classes)} if not hasattr(transformers, name):
            return (
                name if any(str(reference).endswith(f".{name}") for reference in classes.values()) else None
            )
    return None


def auto_class(config: Any) -> Any:
    """Returns the Auto class that resolves to the class from which the checkpoint was saved."""
    name = (config.architectures or [None])[0]
    autos = [auto for auto, reference in config.auto_map.items() if str(reference).endswith(f".{name}")]
    usable = [auto for auto in autos if auto.startswith("AutoModel") and hasattr(transformers, auto)]
    return getattr(transformers, usable[0] if usable and _CAUSAL not in usable else _CAUSAL)


def class_to_load(model: Any) -> Any:
    """Returns the model's own class if its code is saved, or else its nearest base in transformers."""
    kind = type(model)
    if kind._auto_class is not None and kind.__module__ != "__main__":
        return kind
    return next(base for base in kind.__mro__ if base.__module__.startswith("transformers."))


def computes_alike(model: Any, rebuilt: Any) -> bool:
    """Returns whether a user's subclass has the same `forward` and modules as its base class."""
    quantized = tuple(f"{path}." for path in fp4_modules(model))

    def classes(root: Any) -> dict[str, str]:
        modules = root.named_modules()
        return {
            path: type(module).__name__
            for path, module in modules
            if path and not f"{path}.".startswith(quantized)
        }

    return type(model).forward is type(rebuilt).forward and classes(model) == classes(rebuilt)


def save(model: Any, config: Json, staging: Path) -> Json:
    """Copies the code of the model, its config and their other classes. Returns the config that names it."""
    classes = dict(config.get("auto_map") or {})
    parts = [part for part in (model, model.config) if getattr(part, "_auto_class", None) is not None]
    homes = [Path(inspect.getfile(type(part))).parent for part in parts]
    if model.name_or_path:  # The source folder also has the classes that were never imported.
        homes.append(Path(model.name_or_path))
    for auto, reference in list(classes.items()):
        if not isinstance(reference, str) or "--" in reference:  # The code of another repository stays there.
            continue
        name = f"{reference.rpartition('.')[0]}.py"
        if not (files := _source_files(name, homes)):
            del classes[auto]
        for file in files:
            shutil.copyfile(file, staging / file.name)
    holder = {"auto_map": classes}
    for part in parts:
        custom_object_save(part, staging, holder)
    return {name: value for name, value in config.items() if name != "auto_map"} | (holder if classes else {})


def _source_files(name: str, homes: list[Path]) -> list[Path]:
    """Returns a module's file and those that it imports, from the first folder that contains them all."""
    for home in homes:
        if Path(name).name == name and (file := home / name).is_file() and folder.real_name(home, file):
            imported = list(map(Path, get_relative_import_files(file)))
            if all(folder.real_name(home, module) for module in imported):
                return [file, *imported]
    return []
