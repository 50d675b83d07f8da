"""Each producer's conventions. To add one, write its module and list it here."""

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
