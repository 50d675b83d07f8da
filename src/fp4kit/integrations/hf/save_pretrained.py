"""Runs in place of the saving methods of transformers and sentence-transformers, if a model has FP4 layers.

transformers' hook, `get_state_dict_and_metadata`, is too narrow. It discards the caller's `state_dict`, and
its result goes through the renamings of dense weights. It can neither write a second config nor remove a
stale one, and the old shards are deleted before the new ones are written.
"""

import inspect
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Collection
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ...checkpoints import draft_layers, writer
from ...checkpoints.errors import some_of
from ...checkpoints.files import folder, model_card, output
from ...checkpoints.files.json_io import write_json
from ...checkpoints.files.shard_list import NAMED_WEIGHTS, weights_file
from ...checkpoints.files.shards import Shards
from ...checkpoints.reader import checkpoint_in, holds_fp4
from . import hub, saving

_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
# While sentence-transformers saves a model, the cards go here, since it writes its own card last.
_held_cards: ContextVar[list[str] | None] = ContextVar("held_cards", default=None)


def in_place_of(
    method: Callable[..., Any], saved: Any, layers: Collection[str], *args: Any, **kwargs: Any
) -> Any:
    """`layers` are the paths of the FP4 layers that the method would write, and may be none."""
    if not isinstance(saved, PreTrainedModel):
        return _save_sentence_transformer(method, saved, layers, *args, **kwargs)
    if not layers:
        if method.__name__ == "save_pretrained":
            _check_holds_no_fp4(Path(args[0] if args else kwargs["save_directory"]).expanduser())
        return method(saved, *args, **kwargs)
    return (_push_to_hub if method.__name__ == "push_to_hub" else _save_pretrained)(saved, *args, **kwargs)


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    token: str | bool | None = None,
    save_peft_format: bool = True,
    save_original_format: bool = True,
    distributed_checkpoint: bool = False,
    **hub_options: Any,
) -> None:
    if distributed_checkpoint or not save_original_format:
        option = "distributed_checkpoint=True" if distributed_checkpoint else "save_original_format=False"
        raise ValueError(f"a model with FP4 layers is saved only as a standard checkpoint, not with {option}")
    if push_to_hub and variant is not None:
        raise ValueError(
            f"a variant cannot be pushed, as its {folder.CONFIG} would not fit any other weights"
        )
    shard_bytes = _bytes(max_shard_size)
    saving.check_modules(model)  # Every rank of a sharded model must hear of it.
    if not model.should_save_on_this_rank(is_main_process):
        return
    target = Path(save_directory).expanduser()
    _check_folder(target, variant)
    contents = saving.checked_contents(model, state_dict)
    if variant is None:
        _check_nothing_is_lost(target, contents)
    stale = output.checkpoint_files(target, variant)
    with output.into_folder(target, stale) as staging:
        card = saving.write(model, contents, staging, None, shard_bytes)
        if (held := _held_cards.get()) is None:
            model_card.write(staging, model_card.merged(model_card.read(target), card))
        else:
            held.append(card)
        others = [file for file in target.glob("*.safetensors") if file.name not in stale]
        # Without an index, vLLM would take the folder's other files for shards.
        _name_shards(staging, variant, needs_index=bool(others))
        names = [file.name for file in staging.iterdir()]
    if push_to_hub:
        repo_id = hub_options.pop("repo_id", target.absolute().name)
        hub.upload(target, names, repo_id, token=token, tags=model.model_tags or (), **hub_options)


def _push_to_hub(
    model: Any,
    repo_id: str,
    *,
    max_shard_size: int | str | None = None,
    tags: list[str] | str | None = None,
    **options: Any,
) -> Any:
    """transformers' own method would replace our card, and leave the repository's old shards in place."""
    tags = [*(model.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
    with tempfile.TemporaryDirectory() as home:
        model.save_pretrained(home, max_shard_size=max_shard_size or "50GB")
        names = [file.relative_to(home).as_posix() for file in Path(home).rglob("*") if file.is_file()]
        return hub.upload(Path(home), names, repo_id, tags=tags, **options)


def _save_sentence_transformer(
    save: Callable[..., Any], saved: Any, layers: Collection[str], *args: Any, **kwargs: Any
) -> Any:
    """Lets the library save each module, once it is known that every FP4 layer can be written."""
    if _held_cards.get() is not None:
        return save(saved, *args, **kwargs)
    models = {
        f"{path}.{name}.".lstrip("."): child
        for path, module in saved.named_modules()
        if any(kind.__name__ == "Transformer" for kind in type(module).__mro__)
        for name, child in module.named_children()
        if isinstance(child, PreTrainedModel)
    }
    if strays := [path for path in layers if not path.startswith(tuple(models))]:
        raise ValueError(
            f"{type(saved).__name__}.{save.__name__} cannot write FP4 layers outside a Transformer module, "
            f"such as {some_of(strays)}; keep them dense with `exclude`, or save the model's state_dict()"
        )
    for prefix, model in models.items():
        if any(path.startswith(prefix) for path in layers):
            writer.check(saving.checked_contents(model), None)
    call = inspect.signature(save).bind(saved, *args, **kwargs)
    call.apply_defaults()
    cards: list[str] = []
    token = _held_cards.set(cards)
    try:
        result = save(saved, *args, **kwargs)
    finally:
        _held_cards.reset(token)
    if cards and call.arguments.get("create_model_card"):
        home = Path(call.arguments["path"])
        model_card.write(home, model_card.merged(model_card.read(home), cards[0]))
    return result


def _bytes(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([KMGT]B)\s*", size.upper()) if isinstance(size, str) else None
    count = int(float(match[1]) * _UNITS[match[2]]) if match else size
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"max_shard_size must be a positive int or a size such as '5GB', got {size!r}")
    return count


def _check_folder(target: Path, variant: str | None) -> None:
    if variant is not None:
        if not re.fullmatch(r"[\w.-]+", variant):
            raise ValueError(f"variant must be a plain name such as 'fp4', got {variant!r}")
        own = output.checkpoint_files(target, variant)
        if others := [file.name for file in target.glob("model*.safetensors") if file.name not in own]:
            raise FileExistsError(
                f"{target} holds other weights, such as {min(others)}, and one {folder.CONFIG} cannot "
                f"describe both those and the variant {variant!r}; choose another folder"
            )
    if folder.has(target, folder.ADAPTER_CONFIG):
        warnings.warn(f"{target} holds an adapter, which loading will apply to these weights", stacklevel=5)


def _check_nothing_is_lost(target: Path, contents: writer.Model) -> None:
    """Refuses to replace tensors that loading skips, which are draft layers and the scales of a KV cache."""
    if (old := checkpoint_in(target)) is None:
        return
    new_keys = [*contents.tensors, *(matrix.name for matrix in contents.matrices)]
    drafts = (
        () if draft_layers.find_keys(new_keys, old.config) else draft_layers.find_keys(old.shards, old.config)
    )
    if lost := sorted({*drafts, *old.unused}):
        raise FileExistsError(
            f"{target} holds tensors that the model did not load, and saving there would delete them: "
            f"{some_of(lost)}; choose another folder"
        )


def _check_holds_no_fp4(target: Path) -> None:
    """transformers would leave some of an FP4 checkpoint's files, and those would be loaded first."""
    if holds_fp4(target):
        raise FileExistsError(
            f"{target} holds an FP4 checkpoint, whose files would spoil the dense one; choose another folder"
        )


def _name_shards(staging: Path, variant: str | None, needs_index: bool) -> None:
    """Puts the variant into the shards' names, and into the config, so that every reader finds them."""
    if variant is None and not needs_index:
        return
    shards = Shards(staging, weights_file(staging, {}))

    def named(name: str) -> str:
        return name if variant is None else name.replace("model", f"model.{variant}", 1)

    (staging / folder.INDEX).unlink(missing_ok=True)
    for file in shards.files:
        file.rename(staging / named(file.name))
    weights = named(folder.INDEX if needs_index or len(shards.files) > 1 else folder.WEIGHTS)
    if weights.endswith(".json"):
        size = {"total_size": sum(info.bytes for info in shards.values())}
        places = {key: named(info.file.name) for key, info in shards.items()}
        write_json(staging / weights, {"metadata": size, "weight_map": places})
    if variant is not None:
        write_json(
            staging / folder.CONFIG, folder.read_json(staging, folder.CONFIG) | {NAMED_WEIGHTS: weights}
        )
