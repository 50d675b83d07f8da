"""compressed-tensors: `weight_packed`, `weight_scale`, and two global scales that divide."""

from collections.abc import Iterator, Sequence

from ...formats import FORMATS, MXFP4, NVFP4
from .. import experts
from ..documents import Json, objects
from ..matrix import Matrix
from ..shards import Shards
from ..stored_fp4 import StoredFP4
from ..stored_fp8 import BLOCK, PER_BLOCK, PER_ROW, PER_TENSOR, FP8Matrix
from .interface import Contents, Dialect, Scheme, Tensors, Writer, named, scalar, stored_scales

# The name of each format, then its weights' settings, and those in which its activations differ.
_SETTINGS: dict[str, tuple[str, Json, Json]] = {
    NVFP4.name: (
        "nvfp4-pack-quantized",
        {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
        {"dynamic": "local"},
    ),
    MXFP4.name: (
        "mxfp4-pack-quantized",
        {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
        {"dynamic": True},
    ),
    PER_TENSOR: ("float-quantized", {"strategy": "tensor"}, {}),
    PER_ROW: ("float-quantized", {"strategy": "channel"}, {"strategy": "tensor"}),
    PER_BLOCK: (
        "float-quantized",
        {"strategy": "block", "block_structure": BLOCK},
        {"strategy": "tensor", "block_structure": None},
    ),
}


def _find(shards: Shards) -> Iterator[StoredFP4]:
    for name, key in named(shards, ".weight_packed"):
        keys = f"{name}.weight_scale", f"{name}.weight_global_scale", f"{name}.input_global_scale"
        yield StoredFP4(shards, name, key, *keys, f"{name}.bias", divides=True)


def _obstacle(config: Json) -> str | None:
    if config.get("transform_config"):
        return "transform_config asks for rotations, which are not implemented"
    for group in objects(config.get("config_groups")):
        if isinstance(weights := group.get("weights"), dict) and weights.get("type", "float") != "float":
            return f"weights of type {weights['type']!r} are not implemented"
    return None


def _declares_mxfp4_activations(config: Json) -> bool:
    return any(
        isinstance(own := group.get("input_activations"), dict)
        and (own.get("num_bits"), own.get("group_size")) == (4, MXFP4.block)
        for group in objects(config.get("config_groups"))
    )


def _matrix_tensors(matrix: Matrix) -> Tensors:
    calibrated = matrix.activation_scale
    if isinstance(matrix, FP8Matrix):
        values, scales = matrix.stored()
        tensors = {"weight": values, "weight_scale": scales.view(1) if scales.numel() == 1 else scales}
        tensors |= {} if calibrated is None else {"input_scale": scalar(calibrated).view(1)}
    else:
        q = matrix.whole()
        tensors = {"weight_packed": q.codes, "weight_scale": stored_scales(q.scales, q.format)}
        for key, scale in ("weight_global_scale", q.global_scale), ("input_global_scale", calibrated):
            if scale is not None:
                tensors[key] = scalar(float(scale)).reciprocal().view(1)
                if tensors[key].isinf():
                    raise matrix.fault(f"would get a {key} of 1 / {float(scale):g}, which overflows")
    return {f"{matrix.name}.{key}": tensor for key, tensor in tensors.items()}


def _group(scheme: Scheme, targets: list[str]) -> Json:
    format, settings, of_activations = _SETTINGS[scheme.format]
    bits = 4 if scheme.format in FORMATS else 8
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "dynamic": False, **settings}
    return {
        "format": format,
        "targets": targets,
        "weights": weights,
        "input_activations": weights | of_activations if scheme.quantizes_activations else None,
        "output_activations": None,
    }


def _config(contents: Contents) -> Json:
    """A module's name takes precedence over its class."""
    groups = {
        f"group_{number}": _group(scheme, names if number else ["Linear"])
        for number, (scheme, names) in enumerate(contents.schemes.items())
    }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": contents.unquantized,
        "kv_cache_scheme": None,
    }


def _caveat(matrices: Sequence[Matrix]) -> str | None:
    if not any(matrix.format == NVFP4.name and experts.parse(matrix.name) for matrix in matrices):
        return None
    return (
        "without fp4kit, transformers 5.17 to 5.27 ignore the global scales of NVFP4 experts and give wrong "
        "results; load this checkpoint with fp4kit.load_model"
    )


DIALECT = Dialect(
    "compressed-tensors",
    ("compressed-tensors",),
    _find,
    _obstacle,
    _declares_mxfp4_activations,
    Writer(_SETTINGS, _matrix_tensors, None, _config, caveat=_caveat),
)
