"""Models whose code comes with their checkpoint, as named by the config's `auto_map`."""

import inspect
import shutil
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import custom_object_save, get_relative_import_files

from ..checkpoints import folder
from ..checkpoints.documents import Json

_CAUSAL = "AutoModelForCausalLM"


def class_of_checkpoint(settings: Json) -> str | None:
    """The model's class, if only the checkpoint's own code has it, so that transformers' would differ."""
    match settings:
        case {"architectures": [str(name), *_], "auto_map": dict(classes)} if not hasattr(transformers, name):
            return name if any(str(own).endswith(f".{name}") for own in classes.values()) else None
    return None


def auto_class(config: Any) -> Any:
    """The one of transformers' that leads to the class from which the checkpoint was saved."""
    name = (config.architectures or [None])[0]
    autos = [auto for auto, own in config.auto_map.items() if str(own).endswith(f".{name}")]
    usable = [auto for auto in autos if auto.startswith("AutoModel") and hasattr(transformers, auto)]
    return getattr(transformers, usable[0] if usable and _CAUSAL not in usable else _CAUSAL)


def unsaved_class(model: Any) -> str | None:
    """The name of a class from the user's program, if transformers' own would compute something else."""
    kind = type(model)
    is_saved = kind._auto_class is not None and kind.__module__ != "__main__"
    builtin: Any = next(own for own in kind.__mro__ if own.__module__.startswith("transformers."))
    return None if is_saved or kind.forward is builtin.forward else kind.__name__


def save(model: Any, config: Json, draft: Path) -> Json:
    """Copies the code of the model, its config and their other classes. Returns the config that names it."""
    classes = dict(config.get("auto_map") or {})
    own = [part for part in (model, model.config) if getattr(part, "_auto_class", None) is not None]
    homes = [Path(inspect.getfile(type(part))).parent for part in own]
    for auto, reference in list(classes.items()):
        if not isinstance(reference, str) or "--" in reference:  # The code of another repository stays there.
            continue
        name = f"{reference.rpartition('.')[0]}.py"
        if (file := _source_file(name, homes, Path(model.name_or_path))) is None:
            del classes[auto]
            continue
        for needed in file, *map(Path, get_relative_import_files(file)):
            shutil.copyfile(needed, draft / needed.name)
    holder = {"auto_map": classes}
    for part in own:
        custom_object_save(part, draft, holder)
    return {name: value for name, value in config.items() if name != "auto_map"} | (holder if classes else {})


def _source_file(name: str, homes: list[Path], source: Path) -> Path | None:
    """Among the code that was imported; or else, if none was, in the folder that the model came from."""
    if Path(name).name != name:
        return None
    for home in *homes, *[source] * (source != Path()):
        if (home / name).is_file() and folder.real_name(home, home / name) is not None:
            return home / name
    return None
