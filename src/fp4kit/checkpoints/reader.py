"""Opens a checkpoint, and accounts for every tensor in it."""

import re
from pathlib import Path
from typing import Any

from . import dialects, stored_fp8
from .dialects import modelopt
from .errors import CheckpointError
from .experts import expert_name
from .folder import CONFIG, read_json
from .matrix import Matrix
from .shards import FLOATS, Shards
from .stored_fp4 import bias_reader, check_bias

# Calibration for what we do not quantize: an FP8 KV cache, or FP8 activations.
_UNUSED = re.compile(
    r"(attn|attention)\.([kvq]_(scale|zero_point)|prob_output_scale)$"
    r"|(_proj|\.w[123])[._]([kv]_scale|output_scale|input_scale|input_global_scale)$"
)
_PART_OF_A_WEIGHT = re.compile(r"weight_(scale|global_scale|per_tensor|zero_point|g_idx)|_proj_scales$")
_OTHER_SCHEME = re.compile(r"pre_quant_scale|svdquant|input_rotation|input_prescale|_quantizer\.")
_WEIGHT = re.compile(r"(weight|_proj)$")


class Checkpoint:
    """Reads the configs, the headers and the activation scales. The rest waits until a matrix is read.

    Attributes:
        config: config.json without its quantization_config; empty if there is none.
        matrices: the quantized ones, with a stack's experts apart.
        tensors: the keys of all else that belongs to the model.
        unused: the keys of calibration that we have no use for.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder, CONFIG) if (folder / CONFIG).exists() else {}
        self.producer: str | None = None
        self.declares_mxfp4_activations = False
        quantization = self._take_quantization_config()
        self.shards = Shards(folder)
        found = [m for dialect in dialects.ALL for own in dialect.find(self.shards) for m in own.matrices()]
        self.matrices: dict[str, Matrix] = {}
        for matrix in *found, *stored_fp8.find(self.shards, quantization):
            if (other := self.matrices.setdefault(matrix.name, matrix)) is not matrix:
                raise self.shards.fault(matrix.keys[0], f"and {other.keys[0]} both hold {matrix.name}")
        claimed = {key for matrix in self.matrices.values() for key in matrix.keys}
        self.tensors: list[str] = []
        self.unused: list[str] = []
        for key in self.shards:
            if key not in claimed:
                (self.unused if self._is_unused(key) else self.tensors).append(key)

    def dense_matrix(self, key: str, transposed: bool = False, expert: int | None = None) -> Matrix:
        """One of `tensors`, or one expert of it, seen as [N, K]."""
        shards, index, name = self.shards, () if expert is None else (expert,), key.removesuffix(".weight")
        *stack, n, k = shards[key].shape
        n, k = (k, n) if transposed else (n, k)
        bias = f"{key}_bias" if name == key else f"{name}.bias"
        check_bias(shards, bias, (*stack, n))
        return Matrix(
            name if expert is None else expert_name(name, expert),
            (n, k),
            None,
            lambda rows, columns: (
                shards.read(key, *index, columns, rows).T
                if transposed
                else shards.read(key, *index, rows, columns)
            ),
            bias_reader(shards, bias, *index),
            keys=(key, bias) if bias in shards else (key,),
        )

    def _take_quantization_config(self) -> dict[str, Any]:
        """Refuses any scheme that we do not implement, in either file."""
        holders = [own for own in (self.config, self.config.get("text_config")) if isinstance(own, dict)]
        configs = [(CONFIG, holder.pop("quantization_config", None)) for holder in holders]
        if (self.folder / modelopt.CONFIG).exists():
            configs.append((modelopt.CONFIG, read_json(self.folder, modelopt.CONFIG)))
        configs = [(name, config) for name, config in configs if config is not None]
        for name, config in configs:
            if not isinstance(config, dict):
                raise CheckpointError(f"{self.folder / name}: quantization_config must be a JSON object")
            method = config.get("quant_method") or "modelopt"  # whose older releases wrote none
            if method == "fp8":  # a model that was FP8 before some of it became FP4
                continue
            if not isinstance(method, str) or (dialect := dialects.BY_METHOD.get(method)) is None:
                raise CheckpointError(f"{self.folder / name}: quant_method {method!r} is not implemented")
            if (obstacle := dialect.obstacle(config)) is not None:
                raise CheckpointError(f"{self.folder / name}: {obstacle}{self._example_of_other_scheme()}")
            self.producer = self.producer or dialect.name
            self.declares_mxfp4_activations |= dialect.declares_mxfp4_activations(config)
        return {str(number): config for number, (_, config) in enumerate(configs)}

    def _example_of_other_scheme(self) -> str:
        example = next(filter(_OTHER_SCHEME.search, Shards(self.folder)), None)
        return "" if example is None else f" (it needs {example})"

    def _is_unused(self, key: str) -> bool:
        """Raises for a tensor without which the model would be wrong."""
        shards, (module, _, last) = self.shards, key.rpartition(".")
        matrix = self.matrices.get(module)
        if _UNUSED.search(key) or (matrix and last in ("input_scale", "output_scale")):
            return True
        if matrix and last == "weight_shape" and shards.read(key).tolist() == list(matrix.shape):
            return True
        if matrix and last.endswith("zero_point") and not shards.read(key).float().any():
            return True
        if matrix or _OTHER_SCHEME.search(key):
            raise shards.fault(key, "belongs to a scheme that is not implemented, such as AWQ or rotations")
        if _WEIGHT.search(key) and shards[key].dtype not in FLOATS:
            raise shards.fault(key, f"is {shards[key]}, a kind of weight that is not implemented")
        if _PART_OF_A_WEIGHT.search(key):
            raise shards.fault(key, "belongs to no FP4 or FP8 weight: that is missing, or was never packed")
        return False
