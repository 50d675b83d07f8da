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
