"""gpt-oss's own format: stacks of MXFP4 experts as `_blocks` and `_scales`. Nothing else can be quantized."""

from collections.abc import Iterator

from ...core.formats import MXFP4
from ..experts import Stack
from ..files.json_io import Json
from ..files.shards import Shards
from ..stored_fp4 import StoredFP4
from .interface import TOWER_GLOB, Contents, Dialect, Tensors, Writer, named

MODEL_TYPE = "gpt_oss"


def _find(shards: Shards) -> Iterator[StoredFP4]:
    for prefix, key in named(shards, "_proj_blocks"):
        name = f"{prefix}_proj"
        yield StoredFP4(shards, name, key, f"{name}_scales", bias=f"{name}_bias", blocked=True)


def _stack_tensors(stack: Stack) -> Tensors:
    codes, scales, _ = stack.read()
    return {
        f"{stack.name}_blocks": codes.unflatten(-1, (-1, MXFP4.block // 2)),
        f"{stack.name}_scales": scales,
        **stack.biases(),
    }


def _config(contents: Contents) -> Json:
    return {"quant_method": "mxfp4", "modules_to_not_convert": contents.excluded(TOWER_GLOB)}


DIALECT = Dialect(
    "gpt-oss",
    ("mxfp4",),
    _find,
    writer=Writer((MXFP4.name,), None, _stack_tensors, _config, only_experts_of=(MODEL_TYPE,)),
)
