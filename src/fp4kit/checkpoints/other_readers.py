"""What vLLM, SGLang and transformers need of a checkpoint, and what is said when an output falls short."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..core.formats import MXFP4, NVFP4
from . import experts
from .dialects import compressed_tensors, gpt_oss, modelopt, quark
from .dialects.interface import is_head
from .errors import some_of
from .experts import Stack
from .fused_groups import fused_groups
from .matrix import Matrix

COMPRESSED_TENSORS, MODELOPT = compressed_tensors.DIALECT.name, modelopt.DIALECT.name
QUARK, GPT_OSS = quark.DIALECT.name, gpt_oss.DIALECT.name
# vLLM 0.36 misses the first one's stacks in ModelOpt's format, and the second one's dense output layer.
_NOT_FROM_MODELOPT = "llama4_text", "exaone_moe"
TOWER = re.compile(r"(^|[._])(vision|visual|image|audio|speech|perceiver|projector|connector|codec)([._]|$)")


class Architecture(NamedTuple):
    """What only the model's class can tell about a checkpoint. Matrices go by their stored names."""

    dense_linears: Collection[str] = ()  # by their names in the model, where tied ones count too
    dense_in_servers: Collection[str] = ()  # matrices whose layers servers build dense, whatever is stored
    misread: Collection[str] = ()  # matrices that transformers misreads in compressed-tensors, with no error
    transposed: Collection[str] = ()  # matrices whose dense weights are [K, N], as in GPT-2
    # ModelOpt's codes have the keys of dense weights, so transformers raises if it has a place for any.
    refuses_modelopt: bool = True
    left_out: Collection[str] = ()  # the keys that the model has no place for
    own_class: str | None = None  # the model's class, if it has code of its own that is not in the checkpoint


def default_dialect(items: Sequence[Matrix | Stack], model_type: str, architecture: Architecture) -> str:
    """One that vLLM loads, and that transformers either reads right or refuses, as far as there is one."""
    stacks = [item for item in items if isinstance(item, Stack)]
    formats = {(item.experts[0][0] if isinstance(item, Stack) else item).format for item in items}
    if model_type == gpt_oss.MODEL_TYPE and stacks:
        return MODELOPT if NVFP4.name in formats else GPT_OSS if len(stacks) == len(items) else QUARK
    # Servers take no MXFP4 from ModelOpt, and vLLM would transpose ModelOpt's codes in GPT-2.
    fits_modelopt = (
        MXFP4.name not in formats and not architecture.transposed and architecture.refuses_modelopt
    )
    wants_modelopt = model_type not in _NOT_FROM_MODELOPT and (stacks or architecture.misread)
    return MODELOPT if wants_modelopt and fits_modelopt else COMPRESSED_TENSORS


def dense_towers(dense: Iterable[str], quantized: Iterable[str]) -> list[str]:
    """The towers with no quantized layer. Servers rename their layers, so a config excludes them whole."""
    parents = (name.split(".")[:-1] for name in dense)
    towers = {next(filter(TOWER.search, parts), "") for parts in parents}
    quantized_parents = {part for name in quantized for part in name.split(".")}
    # A server may match a name that merely ends so. Other characters would be read as a pattern.
    return sorted(
        tower
        for tower in towers
        if tower.isidentifier() and not any(part.endswith(tower) for part in quantized_parents)
    )


def warn_of_layers(
    to: str,
    model_type: str,
    matrices: Sequence[Matrix],
    dense: Mapping[str, int],
    dense_experts: Collection[str],
    architecture: Architecture,
) -> None:
    """`dense` has the dense matrices' numbers of inputs."""

    def warn(reason: str, names: Collection[str]) -> None:
        if names:
            message = f"vLLM and SGLang may not load this checkpoint, as {reason}: {some_of(names)}"
            warnings.warn(message, stacklevel=3)

    warn("they build these layers dense", architecture.dense_in_servers)
    warn("they fuse these layers, which differ in format", _summarize_groups(_mixed_groups(matrices, dense)))
    if to == MODELOPT:
        warn("they take no MXFP4 in ModelOpt's format", [m.name for m in matrices if m.format == MXFP4.name])
    if to == QUARK:
        uncalibrated = [m.name for m in matrices if m.format == NVFP4.name and m.activation_scale is None]
        warn("Quark's NVFP4 needs calibrated activation scales", uncalibrated)
        heads = [m.name for m in matrices if is_head(m.name)]
        warn("they build the output layer dense in Quark's format", heads)
    if to != COMPRESSED_TENSORS:
        warn("they transpose these layers' codes in this format", architecture.transposed)
    if model_type == gpt_oss.MODEL_TYPE:
        formats = {m.name: m.format for m in matrices if m.is_fp4 and experts.parse(m.name)}
        if to not in (GPT_OSS, QUARK) or NVFP4.name in formats.values():
            warn("they take gpt-oss's experts only in MXFP4, in its own format or Quark's", formats)
    if to == GPT_OSS:
        warn("they expect all of gpt-oss's experts packed", dense_experts)


def warn_of_scales(matrices: Sequence[Matrix], global_scales: Mapping[str, float]) -> None:
    nvfp4 = {m.name: m for m in matrices if m.format == NVFP4.name}
    groups = fused_groups({name: m.shape[1] for name, m in nvfp4.items()})
    for what, scales in (
        ("global scales", global_scales),
        ("activation scales", {name: m.activation_scale for name, m in nvfp4.items()}),
    ):
        if differing := _summarize_groups(
            group for group in groups if len({scales[name] for name in group}) > 1
        ):
            warnings.warn(
                f"vLLM gives wrong results with this checkpoint, and SGLang refuses it, as they fuse layers "
                f"whose {what} differ: {'; '.join(differing)}",
                stacklevel=2,
            )


def warn_of_transformers(to: str, matrices: Sequence[Matrix], architecture: Architecture) -> None:
    """For a dialect that was asked for by name."""
    is_refused = to != COMPRESSED_TENSORS and (to != MODELOPT or architecture.refuses_modelopt)
    if architecture.misread and not is_refused:
        has_experts = any(m.format == NVFP4.name and experts.parse(m.name) for m in matrices)
        fault = "ignore the global scales of NVFP4 experts" if has_experts else "pass over these layers"
        warnings.warn(
            f"in the {to} format, transformers' own loaders {fault}, and give wrong results with no error: "
            f"{some_of(architecture.misread)}. Use load_model, or leave the format to the default",
            stacklevel=2,
        )


def _mixed_groups(matrices: Sequence[Matrix], dense: Mapping[str, int]) -> Iterator[list[str]]:
    formats = dict.fromkeys(dense, None) | {m.name: m.format for m in matrices}
    layers = defaultdict(list)
    for name in formats:
        if (expert := experts.parse(name)) is not None:
            layers[expert.layer].append(name)
    inputs = {**dense, **{m.name: m.shape[1] for m in matrices}}
    for group in fused_groups(inputs):
        if len({formats[name] for name in group}) > 1:
            yield group
    # All experts of a layer run in one kernel.
    yield from ([layer] for layer, names in layers.items() if len({formats[name] for name in names}) > 1)


def _summarize_groups(groups: Iterable[list[str]]) -> list[str]:
    """Names each kind of group once, as a model repeats it in every layer and expert."""
    kinds = defaultdict(list)
    for first, *others in groups:
        name = " + ".join([first, *(other.rpartition(".")[2] for other in others)])
        kinds[re.sub(r"\.\d+\.", ".", name)].append(name)
    return [names[0] + f" and {len(names) - 1} more like it" * (len(names) > 1) for names in kinds.values()]
