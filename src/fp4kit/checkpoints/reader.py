"""Opens a checkpoint, and accounts for every tensor in it."""

import math
import re
from dataclasses import replace
from pathlib import Path

import torch

from . import configs, dialects, experts, fp8_scales
from .dialects import inkling
from .errors import CheckpointError, check_limit
from .files import limits
from .files.folder import CONFIG
from .files.notes import read_notes
from .files.shard_list import NAMED_WEIGHTS, weights_file
from .files.shards import FLOATS, Shards
from .matrix import UNKNOWN_METHOD, Matrix
from .side_tensors import bias_reader
from .stored import StoredWeight

_PART_OF_A_WEIGHT = re.compile(
    r"weight_(scale|global_scale|per_tensor|zero_point|g_idx)|_proj_scales$|_qdata$"
)
_OTHER_SCHEME = re.compile(r"pre_quant_scale|svdquant|input_rotation|input_prescale|_quantizer\.")
_WEIGHT = re.compile(r"(weight|_proj)$")
# Without this part, the name of a tensor in one of Quark's quantizers is the usual one.
_QUANTIZER = re.compile(r"_quantizer\.([01]\.)?(?=scale$|zero_point$)")


class Checkpoint:
    """Reads the configs, the headers and the activation scales. The rest waits until a matrix is read.

    Attributes:
        config: config.json without its quantization_config and its choice of weights; empty if there is none.
        weights: the name of the weights' file, or of their index.
        declared: what the configs say of quantization.
        notes: what fp4kit recorded, if it wrote the checkpoint.
        matrices: the quantized ones, with a stack's experts apart.
        tensors: the keys of all else that belongs to the model.
        unused: the keys that are named like the scales of a KV cache or of FP8 activations.
        redundant: the keys that say nothing new of a matrix: its shape, and zero points of zero.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = configs.read_config(folder)
        self.weights = weights_file(folder, self.config)
        self.config.pop(NAMED_WEIGHTS, None)
        self.shards = Shards(folder, self.weights)
        self.notes = read_notes(self.shards)
        other_schemes = (
            key for key in filter(_OTHER_SCHEME.search, self.shards) if not fp8_scales.is_unused(key)
        )
        self.declared = configs.take_declared(self.config, self.shards, next(other_schemes, None))
        self._by_module: dict[str, Matrix] = {}
        matrices = []
        for stored in self._find_weights():
            matrices += (own := list(stored.matrices(self.declared)))
            self._by_module[stored.name] = own[0]
        if self.notes.methods != UNKNOWN_METHOD:
            matrices = [replace(m, methods=self.notes.methods) if m.is_fp4 else m for m in matrices]
        self.matrices = {matrix.name: matrix for matrix in matrices}
        self._holders = _holders(matrices)
        claimed = {key for matrix in matrices for key in matrix.keys}
        self.tensors: list[str] = []
        self.unused: list[str] = []
        self.redundant: list[str] = []
        for key in self.shards:
            if key not in claimed:
                self._classify(key).append(key)

    @property
    def has_fp4(self) -> bool:
        return any(matrix.is_fp4 for matrix in self.matrices.values())

    def owner(self, key: str) -> Matrix | None:
        """Returns the quantized matrix that a tensor is named after, or the first one of such a stack."""
        module, _, last = _QUANTIZER.sub("_", key).rpartition(".")
        if module in self._by_module:
            return self._by_module[module]
        projection, suffix, _ = last.partition("_proj")
        names = [experts.expert_first(module), *[f"{module}.0.{projection}{suffix}"] * bool(suffix)]
        places = (place for name in names for place in experts.places(name))
        return next((self._holders[place] for place in places if place in self._holders), None)

    def is_input_scale(self, key: str) -> bool:
        """Returns whether one of `unused` is for the inputs of a quantized matrix."""
        return "input_" in _QUANTIZER.sub("_", key).rpartition(".")[2] and self.owner(key) is not None

    def dense_matrix(self, key: str, transposed: bool = False, expert: int | None = None) -> Matrix:
        """Wraps one of `tensors`, or one expert of it, as a matrix of [N, K]."""
        shards = self.shards
        index = () if expert is None else (expert,)
        name = key.removesuffix(".weight")
        *stack, n, k = shards[key].shape
        check_limit(f"{shards[key].file}: {key}", max(stack, default=1), "experts", limits.EXPERTS)
        n, k = (k, n) if transposed else (n, k)
        bias = f"{key}_bias" if name == key else f"{name}.bias"
        return Matrix(
            experts.expert_first(name) if expert is None else experts.expert_name(name, expert),
            (n, k),
            None,
            lambda rows, columns: (
                shards.read(key, *index, columns, rows).T
                if transposed
                else shards.read(key, *index, rows, columns)
            ),
            bias_reader(shards, bias, (*stack, n), *index),
            keys=(key, bias) if bias in shards else (key,),
            file=shards[key].file,
            bias_key=bias,
        )

    def _find_weights(self) -> list[StoredWeight]:
        """Asks each dialect for its weights, and names the producer if no config has."""
        declared = self.declared
        inkling.check_names(self.shards, declared.model_type)
        found: dict[str, StoredWeight] = {}
        for dialect in dialects.ALL:
            own = {stored.codes: stored for stored in dialect.find(self.shards) if stored.codes not in found}
            found |= own
            if own and not dialect.methods:
                declared.producer = declared.producer or dialect.name
            if own and dialect.model_types is not None and declared.model_type not in dialect.model_types:
                raise CheckpointError(
                    f"{self.folder / CONFIG}: {declared.model_type} is not among the architectures that are "
                    f"read from {dialect.name}, which renames, transposes or rescales the tensors of others"
                )
        if found:
            configs.check_layout_in_headers(self.shards)
        count = sum(math.prod(stored.stack) for stored in found.values())
        check_limit(self.folder, count, "quantized matrices", limits.MATRICES)
        return list(found.values())

    def _classify(self, key: str) -> list[str]:
        """Returns the list that a tensor belongs in, or raises if ignoring it would make the model wrong."""
        shards = self.shards
        stored = self.shards[key]
        last = _QUANTIZER.sub("_", key).rpartition(".")[2]
        owner = self.owner(key)
        is_unused = fp8_scales.is_unused(key) or (owner and last in ("input_scale", "output_scale"))
        if (owner or is_unused) and last.endswith("zero_point") and _is_zero(shards.read(key)):
            return self.redundant
        if is_unused:
            return self.unused
        is_shape = last == "weight_shape" and stored.size == 2
        if owner and is_shape and shards.read(key).tolist() == [*owner.shape]:
            return self.redundant
        if _OTHER_SCHEME.search(key):
            raise shards.fault(key, "belongs to a scheme that is not implemented, such as AWQ or rotations")
        if owner:
            raise shards.fault(key, f"has no place beside {owner.keys[0]} in any scheme that is implemented")
        if stored.dtype == "F4" or (_WEIGHT.search(key) and stored.dtype not in FLOATS):
            raise shards.fault(key, f"is {stored}, a kind of weight that is not implemented")
        if _PART_OF_A_WEIGHT.search(key):
            raise shards.fault(key, "belongs to no FP4 or FP8 weight: that is missing, or was never packed")
        return self.tensors


def _is_zero(tensor: torch.Tensor) -> bool:
    return not (tensor if tensor.is_complex() else tensor.float()).any()


def _holders(matrices: list[Matrix]) -> dict[str | experts.ExpertName, Matrix]:
    """Maps each layer or expert projection to its matrix. It refuses two, as a writer would keep only one."""
    holders: dict[str | experts.ExpertName, Matrix] = {}
    for matrix in matrices:
        places = experts.places(matrix.name)
        if len(places) > 1:
            experts.check_halves(matrix)
        for place in places:
            if isinstance(place, experts.ExpertName) and place.expert >= limits.EXPERTS:
                raise matrix.fault(f"is past the limit of {limits.EXPERTS:,} experts")
            if (other := holders.setdefault(place, matrix)) is not matrix:
                raise matrix.fault(f"and {other.keys[0]} both hold {matrix.name}")
    return holders


def checkpoint_in(folder: Path) -> Checkpoint | None:
    """Opens the checkpoint in a folder that is about to be written. A damaged one counts as none."""
    try:
        return Checkpoint(folder)
    except (CheckpointError, FileNotFoundError, NotADirectoryError):
        return None


def holds_fp4(folder: Path) -> bool:
    return (checkpoint := checkpoint_in(folder)) is not None and checkpoint.has_fp4
