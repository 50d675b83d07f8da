"""Each producer's conventions. To add one, write its module and list it here."""

from collections.abc import Sequence

from ...formats import MXFP4
from ..experts import Stack
from ..matrix import Matrix
from . import compressed_tensors, gpt_oss, modelopt, quark, torchao
from .interface import Dialect

ALL: tuple[Dialect, ...] = (
    compressed_tensors.DIALECT,
    modelopt.DIALECT,
    quark.DIALECT,
    gpt_oss.DIALECT,
    torchao.DIALECT,
)
BY_METHOD = {method: dialect for dialect in ALL for method in dialect.methods}
WRITABLE = {dialect.name: dialect for dialect in ALL if dialect.writer is not None}
# Beside config.json, with the quant_method that each stands for.
CONFIG_FILES = {name: dialect.methods[0] for dialect in ALL for name in dialect.config_files}
UNNAMED_METHOD = modelopt.DIALECT.methods[0]  # its older releases wrote no quant_method


def default_for(items: Sequence[Matrix | Stack], model_type: str) -> str:
    """compressed-tensors, which most readers take, unless the experts are stacks, which it lacks."""
    stacks = [item for item in items if isinstance(item, Stack)]
    if not stacks:
        return compressed_tensors.DIALECT.name
    only_mxfp4 = len(stacks) == len(items) and all(s.experts[0][0].format == MXFP4.name for s in stacks)
    return (gpt_oss.DIALECT if only_mxfp4 and model_type == gpt_oss.MODEL_TYPE else modelopt.DIALECT).name
