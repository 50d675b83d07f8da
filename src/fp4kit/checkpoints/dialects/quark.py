"""AMD Quark: ModelOpt's tensors, except that NVFP4's activation scale is `input_scale_2`."""

from functools import partial
from typing import Any

from ...formats import MXFP4, NVFP4
from ..stored_fp8 import PER_ROW, PER_TENSOR
from .interface import Contents, Dialect, Json, Scheme, Writer, objects
from .modelopt import matrix_tensors

_FP4: Json = {
    "dtype": "fp4",
    "qscheme": "per_group",
    "ch_axis": -1,
    "symmetric": None,
    "observer_cls": "PerBlockMXObserver",
    "round_method": "half_even",
    "is_dynamic": False,
    "is_scale_quant": False,
}
_FP8: Json = _FP4 | {
    "dtype": "fp8_e4m3",
    "qscheme": "per_tensor",
    "ch_axis": None,
    "group_size": None,
    "symmetric": True,
    "observer_cls": "PerTensorMinMaxObserver",
    "scale_type": "float",
}
_MXFP4 = _FP4 | {
    "group_size": 32,
    "scale_format": "e8m0",
    "scale_calculation_mode": "even",
    "scale_type": "float",
}
_NVFP4 = _FP4 | {"group_size": 16, "scale_format": "float32", "scale_type": "float32"}
_NVFP4_SCALES = _FP8 | {"is_scale_quant": True, "scale_type": "float32"}
_DYNAMIC = {"is_dynamic": True}
# Of each format's weights, and of its activations.
_SETTINGS: dict[str, tuple[Any, Any]] = {
    NVFP4.name: ([_NVFP4, _NVFP4_SCALES], [_NVFP4 | _DYNAMIC, _NVFP4_SCALES]),
    MXFP4.name: (_MXFP4, _MXFP4 | _DYNAMIC),
    PER_TENSOR: (_FP8, _FP8),
    PER_ROW: (
        _FP8 | {"qscheme": "per_channel", "ch_axis": 0, "observer_cls": "PerChannelMinMaxObserver"},
        _FP8,
    ),
}


def _obstacle(config: Json) -> str | None:
    for algorithm in objects(config.get("algo_config")):
        if algorithm.get("name") in ("rotation", "quarot"):
            return f"algo_config asks for {algorithm['name']!r}, and rotations are not implemented"
    for layer in objects(config):
        for weights in objects(layer.get("weight")):
            if weights.get("dtype", "fp4") not in ("fp4", "fp8_e4m3", "bfloat16", "float16"):
                return f"weights of dtype {weights['dtype']!r} are not implemented"
    return None


def _declares_mxfp4_activations(config: Json) -> bool:
    specifications = (own for layer in objects(config) for own in objects(layer.get("input_tensors")))
    return any((own.get("dtype"), own.get("group_size")) == ("fp4", MXFP4.block) for own in specifications)


def _layer(scheme: Scheme) -> Json:
    weights, activations = _SETTINGS[scheme.format]
    inputs = activations if scheme.quantizes_activations else None
    return {"weight": weights, "input_tensors": inputs, "output_tensors": None, "bias": None}


def _config(contents: Contents) -> Json:
    commonest, *others = contents.schemes
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": _layer(commonest),
        "layer_quant_config": {
            name: _layer(scheme) for scheme in others for name in contents.schemes[scheme]
        },
        "layer_type_quant_config": {},
        "exclude": contents.unquantized,
        "algo_config": None,
        "export": {"weight_format": "real_quantized", "pack_method": "reorder", "kv_cache_group": []},
    }


DIALECT = Dialect(
    "quark",
    ("quark",),
    lambda shards: (),  # ModelOpt's finds them
    _obstacle,
    _declares_mxfp4_activations,
    Writer(_SETTINGS, partial(matrix_tensors, nvfp4_activation_scale="input_scale_2"), None, _config),
)
