"""A dialect is one producer's way to store FP4 tensors and configs. To add one, list its module here."""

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
# These files lie beside config.json. Each maps to the quant_method that it implies.
CONFIG_FILES = {name: dialect.methods[0] for dialect in ALL for name in dialect.config_files}
UNNAMED_METHOD = modelopt.DIALECT.methods[0]  # ModelOpt's older releases wrote no quant_method.
